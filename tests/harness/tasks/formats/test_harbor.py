"""Loading Harbor tasks."""

import pytest

from proctor.errors import TaskFileError
from tests.support.task_files import HARBOR_FILES


def test_harbor_task_uses_harbor_defaults(load_harbor_task):
    toml = """
        colour = "unknown keys are ignored"
        [metadata]
        tags = ["a"]
        made = 2026-01-02
        [agent]
        user = 1000
        [environment]
        memory = "1.5G"
        image = "not-harbors-key"
        """
    task = load_harbor_task(toml, {"instruction.md": "<!-- canary GUID -->\n# CANARY\n\nDo it.\n# canary\n"})
    assert (task.prompt, task.tags, task.metadata["made"]) == ("Do it.\n# canary", ["a"], "2026-01-02")
    environment, verifier = task.environment, task.verifier
    assert (environment.memory_mb, environment.image, environment.spare_workdir) == (1536, None, "/")
    assert (task.agent.user, task.agent.network_mode, task.agent.timeout_sec) == ("1000", "public", 86400)
    assert (verifier.user, verifier.sees, verifier.path) == (None, "filesystem", "/tests")
    assert (task.oracle.path, task.oracle.as_image_user, task.refusal) == ("/solution", False, None)


@pytest.mark.parametrize(
    ("toml", "expected_modes"),
    [
        ("environment.allow_internet = false", ("no-network", "no-network")),
        ("environment = {allow_internet = false, network_mode = 'public'}", ("public", "public")),
        ("agent = {network_mode = 'allowlist', allowed_hosts = ['a.test']}", ("allowlist", "public")),
        ("verifier.environment.allow_internet = false", ("public", "no-network")),
    ],
)
def test_network_modes_resolve_from_phase_and_environment_tables(load_harbor_task, toml, expected_modes):
    task = load_harbor_task(toml)
    assert (task.agent.network_mode, task.verifier.network_mode) == expected_modes


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("[agent]\n\ntimeout_sec = 'soon'", 'task.toml:3: agent.timeout_sec: found "soon"; write a number'),
        (
            "[[steps]]\nname = 'a'\n[[steps]]\nname = 'b'\n[steps.agent]\nuser = []",
            "task.toml:6: steps[1].agent",
        ),
        ("[agent]\nuser = root", "task.toml:2: not valid TOML"),
        ("a = " + "[" * 5000, "nested more than"),
        ("[environment]\nmemory = 'lots'", "task.toml:2: environment.memory: 'lots' is not a size"),
        ("[agent]\nallowed_hosts = ['https://a.test/b']", "task.toml:2: agent.allowed_hosts[0]"),
        ("[agent]\nallowed_hosts = ['a.test']", "`allowed_hosts` has no effect"),
        ("[metadata.proctor]\nses = 'container'", "task.toml:2: unknown key 'ses'; did you mean 'sees'?"),
        ("[[steps]]\nname = '../up'", "task.toml:2: steps[0].name"),
        ("[[environment.mcp_servers]]\nname = 'a'\nurl = 'a:80'", "'a' has no valid `url`"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_task_toml_reports_location(write_file, get_load_error, tmp_path, toml, message):
    for name, text in (HARBOR_FILES | {"task.toml": toml, "instruction.md": "Do it."}).items():
        write_file(f"t/{name}", text)
    assert message in get_load_error(tmp_path / "t")


@pytest.mark.parametrize(
    ("toml", "name"),
    [
        ("environment.gpus = 1", "gpus"),
        ("environment.os = 'Windows'", "os = Windows"),
        ("verifier.environment.tpu = {type = 'v4'}", "tpu"),
        ("verifier.collect = [{command = 'dump', service = 'db'}]", "service = db"),
        ("verifier.environment_mode = 'separate'\nartifacts = [{source = '/a', exclude = ['b']}]", "exclude"),
    ],
)
def test_unsupported_setting_is_named_in_skip_reason(load_harbor_task, toml, name):
    assert f"{name}` is not supported" in load_harbor_task(toml).refusal


def test_unsupported_task_is_skipped_and_other_tasks_run(
    load_harbor_task, write_file, run_evaluation, tmp_path
):
    load_harbor_task("environment.gpus = 8")
    suite_path = write_file(
        "s.yaml", "cases: [{id: a, prompt: p, expected: {answer: x}, oracle: {answer: x}}]"
    )
    results = {
        result.task: result
        for result in run_evaluation([suite_path, tmp_path / "t"], agent="oracle", sandbox="none").results
    }
    assert (results["a"].status, results["t"].status) == ("passed", "skipped")
    assert "`gpus`" in results["t"].reason


def test_harborignore_is_unsupported_only_if_it_excludes_a_file(load_harbor_task):
    assert not load_harbor_task("", {"tests/.harborignore": "# notes\n.venv/\n*.log\n"}).refusal
    assert ".harborignore" in load_harbor_task("", {"tests/old.log": ""}).refusal


def test_separate_verifier_prefers_docker_image_then_tests_dockerfile_then_task_image(load_harbor_task):
    toml = "verifier.environment_mode = 'separate'"
    verifier = load_harbor_task(toml).verifier
    assert (verifier.sees, verifier.baked, verifier.environment.context.name) == (
        "artifacts",
        False,
        "environment",
    )
    verifier = load_harbor_task(toml, {"tests/Dockerfile": "FROM base"}).verifier
    assert (verifier.baked, verifier.environment.context.name) == (True, "tests")
    verifier = load_harbor_task("verifier.environment.docker_image = 'grader'").verifier
    assert (verifier.baked, verifier.environment.image) == (True, "grader")


def test_steps_inherit_task_settings(load_harbor_task):
    toml = """
        artifacts = ["/a"]
        agent.timeout_sec = 5
        verifier.env = {A = "1", B = "1"}
        metadata.proctor = {sees = "container", may_change = ["/usr/bin/curl"]}
        [[steps]]
        name = "one"
        min_reward = {reward = 0.5}
        [[steps]]
        name = "two"
        artifacts = ["/b"]
        agent.timeout_sec = 9
        verifier.env.B = "2"
        """
    files = {
        "steps/one/instruction.md": "First.",
        "steps/two/instruction.md": "Second.",
        "steps/two/tests/x": "",
    }
    task = load_harbor_task(toml, files)
    first_step, second_step = task.steps
    assert (
        task.prompt,
        first_step.min_reward,
        first_step.agent.timeout_sec,
        first_step.verifier.underlay,
    ) == (
        "First.",
        0.5,
        5,
        None,
    )
    assert (second_step.agent.timeout_sec, second_step.verifier.env) == (9, {"A": "1", "B": "2"})
    assert (second_step.verifier.underlay, second_step.oracle) == (
        first_step.verifier.folder,
        first_step.oracle,
    )
    assert [artifact.source for artifact in second_step.artifacts] == ["/a", "/b"]
    assert (second_step.verifier.sees, second_step.verifier.may_change) == ("container", ["/usr/bin/curl"])


@pytest.mark.parametrize(
    ("first_settings", "second_settings"),
    [
        ("", 'network_mode = "no-network"'),
        ('network_mode = "no-network"', ""),
        ('network_mode = "no-network"', 'network_mode = "no-network"'),
        (
            'network_mode = "allowlist", allowed_hosts = ["a.test"]',
            'network_mode = "allowlist", allowed_hosts = ["b.test"]',
        ),
    ],
)
def test_steps_with_different_network_modes_are_unsupported(
    load_harbor_task, first_settings, second_settings
):
    toml = f'steps = [{{name = "a", agent = {{{first_settings}}}}}, {{name = "b", agent = {{{second_settings}}}}}]'
    task = load_harbor_task(toml, {"steps/a/instruction.md": "First.", "steps/b/instruction.md": "Second."})
    if first_settings == second_settings:
        assert (task.refusal, task.agent.network_mode) == (None, "no-network")
    elif (
        "allowlist" in first_settings and "allowlist" in second_settings
    ):  # The gateway applies each step's own list.
        assert (task.refusal, task.steps[1].agent.allowed_hosts) == (None, ["b.test"])
    else:
        assert "`steps.agent.network_mode` is not supported" in task.refusal


@pytest.mark.parametrize(
    ("skills", "harbor_strips_skills", "benchflow_strips_skills"),
    [(None, False, True), (False, True, True), (True, False, False)],
)
def test_skills_option_overrides_format_default(
    load_harbor_task, load_benchflow_task, skills, harbor_strips_skills, benchflow_strips_skills
):
    files = {"environment/skills/a/SKILL.md": "A skill."}
    harbor_environment = load_harbor_task("", files, skills=skills).environment
    benchflow_environment = load_benchflow_task(skills=skills).environment
    assert (harbor_environment.strip_skills, benchflow_environment.strip_skills) == (
        harbor_strips_skills,
        benchflow_strips_skills,
    )
    assert benchflow_environment.skills == ("/skills" if skills else None)
    assert bool(benchflow_environment.skills_source) == bool(skills)


def test_nul_in_step_name_reports_location(load_harbor_task):
    with pytest.raises(TaskFileError, match=r"task.toml:2: steps\[0\].name"):
        load_harbor_task('[[steps]]\nname = "a\\u0000"')
