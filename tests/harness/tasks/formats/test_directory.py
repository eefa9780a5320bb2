"""Loading a task directory in Proctor's native format."""

import shutil

import pytest

from proctor.tasks.loader import load


@pytest.fixture
def task_directory(write_file):
    write_file("my suite/t/verifier/expected.yaml", "answer: x")
    return write_file("my suite/t/task.md", "Do it.").parent


def test_task_directory_loads_all_files_and_front_matter(write_file, task_directory, monkeypatch):
    text = """
        ---
        tags: [a]
        allow_unlisted_calls: true
        agent: {timeout_sec: 5}
        verifier: {timeout_sec: 7, pytest_plugins: [ctrf]}
        environment: {workdir: /srv, cpus: 2, env: {PORT: 80}}
        artifacts: [log.txt, {source: out.csv, expected: verifier/out.csv}]
        ---
        One
        ---
        Two
    """
    path = write_file("my suite/t/task.md", text)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    write_file("my suite/tools.yaml", "find: {response: 1}")
    write_file("my suite/t/mocks.yaml", "tools: ../tools.yaml\nstate: {n: 1}")
    write_file("my suite/t/oracle/calls.yaml", "calls: [{tool: find}]\nanswer: 42")
    for name in (
        "verifier/out.csv",
        "verifier/test_a.py",
        "verifier/requirements.txt",
        "environment/requirements.txt",
    ):
        write_file(f"my suite/t/{name}", "")
    write_file("my suite/t/environment/data.json", {"cases": [{"prompt": "x"}]})
    [task] = load([task_directory.parent.parent])
    assert (task.key, task.source, task.prompt) == ("my suite/t", task_directory, "One\n---\nTwo")
    assert (task.tools["find"].response, task.state, task.oracle.answer) == (1, {"n": 1}, "42")
    assert task.expected.answer == ["x"] and task.expected.allow_unlisted_calls
    assert (task.agent.timeout_sec, task.verifier.timeout_sec, task.verifier.user) == (5, 7, "root")
    assert task.verifier.requirements == task_directory / "verifier/requirements.txt"
    environment = task.environment
    assert (environment.files, environment.context) == (task_directory / "environment", None)
    assert environment.requirements == task_directory / "environment/requirements.txt"
    assert (environment.workdir, environment.cpus, environment.env) == ("/srv", 2, {"PORT": "80"})
    assert [artifact.expected for artifact in task.artifacts] == [None, task_directory / "verifier/out.csv"]
    monkeypatch.chdir(task_directory)
    assert [(reloaded.key, reloaded.digest) for reloaded in load([".", "task.md"])] == [
        (task.key, task.digest)
    ]


def test_dockerfile_verifier_script_and_oracle_script_are_detected(write_file, task_directory):
    for name in (
        "environment/Dockerfile",
        "environment/requirements.txt",
        "verifier/test.sh",
        "oracle/solve.sh",
    ):
        write_file(f"my suite/t/{name}", "")
    (task_directory / "verifier/expected.yaml").unlink()
    [task] = load([task_directory])
    environment = task.environment
    assert (environment.context, environment.files, environment.requirements) == (
        task_directory / "environment",
        None,
        None,
    )
    assert (task.verifier.folder, task.oracle.folder, task.expected) == (
        task_directory / "verifier",
        task_directory / "oracle",
        None,
    )


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        (
            "task.md",
            "---\ntags: []\nagent:\n  timeout: 1\n---\nHi",
            "task.md:4: agent: unknown key 'timeout'",
        ),
        ("task.md", "---\ntags: []\nHi", "is not terminated"),
        ("task.md", "---\n---\n", "has no prompt"),
        ("task.md", "---\nartifacts: [{source: a, expected: b}]\n---\nHi", "task.md:2: 'b' does not exist"),
        ("verifier/expected.yaml", "# later", "has no check"),
        ("verifier/expected.yaml", "answer: x\nmust_cal: [a]", "expected.yaml:2: unknown key 'must_cal'"),
        ("verifier/expected.yml", "answer: y", "keep one"),
        ("mocks.yaml", "find: {response: 1}", "mocks.yaml:1: unknown key 'find'; use one of: tools, state"),
        ("environment", "", "must be a directory"),
    ],
)
def test_invalid_task_directory_is_rejected(
    write_file, get_load_error, task_directory, name, text, expected_message
):
    write_file(f"my suite/t/{name}", text)
    assert expected_message in get_load_error(task_directory)


def test_task_directory_without_task_md_is_reported(get_load_error, task_directory):
    (task_directory / "task.md").rename(task_directory / "prompt.md")
    assert "no task.md" in get_load_error(task_directory.parent)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("environment", "../../host"),
        ("environment", "../neighbour"),
        ("environment", "."),
        ("environment", "verifier"),
        ("environment/Dockerfile", "../../../host/a.yaml"),
        ("environment/requirements.txt", "../verifier/expected.yaml"),
        ("verifier/requirements.txt", "../../../host/a.yaml"),
        ("mocks.yaml", "../../host/a.yaml"),
        ("task.md", "../../host/a.yaml"),
    ],
)
def test_symlink_to_host_or_verifier_files_is_rejected(
    write_file, get_load_error, task_directory, name, target
):
    write_file("host/a.yaml", "state: {key: secret}")
    write_file("my suite/neighbour/a.txt", "secret")
    write_file("my suite/t/verifier/test.sh", "")
    (link := task_directory / name).parent.mkdir(exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(target)
    message = get_load_error(task_directory)
    assert name.split("/")[-1] in message and "secret" not in message


def test_digest_depends_on_directory_contents_but_not_location(write_file, task_directory, tmp_path):
    names = ["environment/a", "verifier/test.sh", "verifier/data", "oracle/solve.sh"]
    digests = {load([write_file(f"my suite/t/{name}", name).parents[1]])[0].digest for name in names}
    assert len(digests) == len(names)
    assert (
        load([shutil.copytree(task_directory, tmp_path / "other/name")])[0].digest
        == load([task_directory])[0].digest
    )


def test_front_matter_sets_verifier_sees_and_may_change(write_file, tmp_path):
    write_file("t/task.md", "---\nverifier: {sees: filesystem, may_change: [/usr/bin/*]}\n---\nDo it.")
    write_file("t/verifier/test.sh", "true")
    [task] = load([tmp_path / "t"])
    assert (task.verifier.sees, task.verifier.may_change) == ("filesystem", ["/usr/bin/*"])
