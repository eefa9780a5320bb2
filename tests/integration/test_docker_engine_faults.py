"""Docker engine faults and cleanup, on a private engine that cannot read the task or run directories."""

import asyncio
import json
import os
import signal
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from docker.errors import APIError

import proctor
from proctor.agents.base import Agent, AgentResult
from proctor.runner.run import run_tasks
from proctor.sandbox.docker import health, orphans
from proctor.sandbox.docker.orphans import RUN_LABEL
from tests.support.isolated_hosts import (
    PROCTOR_COMMAND,
    IsolatedDockerEngine,
    IsolatedHost,
    list_trials_in_progress,
    load_trials,
    run_in_background,
    skip_unless_root,
    wait_for_exit,
    wait_until,
)
from tests.support.script_tasks import (
    ERROR,
    EXPECT_DONE_FILES,
    FAILED,
    HONEST_SCRIPT,
    PASSED,
    RUN_PROMPT_COMMAND,
    SCRIPT_VERIFIER_FILES,
    assert_outcomes,
    build_mock_files,
    get_trials_by_task,
)

pytestmark = pytest.mark.xdist_group("engine")

PING_TASK_FILES = EXPECT_DONE_FILES | build_mock_files(ping={"response": 1})
NOBODY_ID = 65534
OTHER_MACHINE_LABELS = {RUN_LABEL: "0/1/another-machine"}


@pytest.fixture(scope="module")
def module_engine(tmp_path_factory):
    skip_unless_root("dockerd")
    # The path of a Unix socket must be short, so this is not under tmp_path.
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="engine-") as directory:
        os.chmod(directory, 0o755)
        tmpfs_paths = "/run", f"{directory}/data", f"{directory}/exec", tmp_path_factory.getbasetemp()
        setup_script = "; ".join(f"mkdir -p {path}; mount -t tmpfs none {path}" for path in tmpfs_paths)
        with IsolatedHost(setup_script) as host:
            yield IsolatedDockerEngine(host, Path(directory))


@pytest.fixture
def engine(module_engine, isolated_cache, monkeypatch):
    """The private engine, selected by DOCKER_HOST. Its containers are removed after the test."""
    monkeypatch.setenv("DOCKER_HOST", module_engine.address)
    yield module_engine
    while containers := module_engine.list_containers():
        with suppress(APIError):  # Its removal is already in progress.
            module_engine.api.remove_container(containers[0], force=True)


@pytest.fixture
def run_cli_as_nobody(tmp_path):
    """run_cli_as_nobody(*arguments, expected_exit_code) runs the CLI as `nobody`, and returns its home.

    In a private mount namespace, bind mounts expose Python and the project below root-only directories.
    """
    home = tmp_path / "home"
    home.mkdir()
    os.chown(home, NOBODY_ID, NOBODY_ID)
    project_root = Path(proctor.__path__[0], "../..")
    required_paths = [Path(path).resolve() for path in (sys.base_prefix, sys.prefix, project_root, tmp_path)]
    inaccessible_parents = {
        parent for path in required_paths for parent in path.parents if not parent.stat().st_mode & 0o001
    }
    tmp_path.chmod(0o755)
    paths_by_descriptor = dict(enumerate(required_paths, start=3))
    commands = [f"exec {descriptor}< {path}" for descriptor, path in paths_by_descriptor.items()]
    for parent in sorted(inaccessible_parents):
        commands.append(f"mkdir -p {parent}; mount -t tmpfs -o mode=755 none {parent}")
    for descriptor, path in paths_by_descriptor.items():
        commands.append(f"mkdir -p {path}; mount -c --bind /proc/self/fd/{descriptor} {path}")
    commands.append(f'cd {home}; exec setpriv --reuid={NOBODY_ID} --regid={NOBODY_ID} --clear-groups "$@"')
    wrapper = ["unshare", "--mount", "sh", "-ec", "; ".join(commands), "sh"]

    def run_cli_as_nobody(*arguments, expected_exit_code):
        env = {name: os.environ[name] for name in ("PATH", "DOCKER_HOST", "PROCTOR_PULL")}
        env["HOME"] = str(home)
        with run_in_background(*wrapper, *PROCTOR_COMMAND, *arguments, env=env) as process:
            wait_for_exit(process, expected_exit_code)
        return home

    return run_cli_as_nobody


@pytest.fixture
def limit_free_space(engine, run_scripts):
    """limit_free_space(megabytes=N) or (inodes=N) shrinks the engine's disk until only that much is free."""

    def limit_free_space(megabytes=None, inodes=None):
        status = os.statvfs(engine.data_directory)
        if megabytes:
            used_bytes = (status.f_blocks - status.f_bfree) * status.f_frsize
            engine.remount_data_directory(f"size={used_bytes + megabytes * 2**20}")
        else:
            used_inodes = status.f_files - status.f_ffree
            engine.remount_data_directory(f"nr_inodes={used_inodes + inodes}")

    run_scripts("docker", {"warm-up": "echo done"})  # Creates the default image and the runtime volume.
    original = os.statvfs(engine.data_directory)
    yield limit_free_space
    engine.remount_data_directory(
        f"size={original.f_blocks * original.f_frsize},nr_inodes={original.f_files}"
    )


def start_docker_run(suite, run_directory):
    options = ["--agent-cmd", RUN_PROMPT_COMMAND, "--sandbox", "docker", "--out", run_directory]
    return run_in_background(*PROCTOR_COMMAND, "run", suite, *options)


async def run_agent_in_docker(agent, suite, run_directory, **options):
    """Run `agent` on the tasks in `suite`, and return the trials by task name."""
    run_options = proctor.Options(sandbox="docker", out=run_directory, **options)
    return get_trials_by_task(await run_tasks(proctor.load([suite]), [agent], run_options))


def assert_passed_after_one_retry(trials):
    [trial] = trials.values()
    assert (trial.result.status, trial.result.retries) == ("passed", 1), trial.failure_reasons


def test_concurrent_runs_populate_an_empty_engine_without_retries(engine, write_script_tasks, tmp_path):
    files = SCRIPT_VERIFIER_FILES | {"environment/seed.txt": "seed"}
    suite = write_script_tasks(dict.fromkeys("ab", HONEST_SCRIPT), files)
    with (
        start_docker_run(suite, tmp_path / "first") as first_run,
        start_docker_run(suite, tmp_path / "second") as second_run,
    ):
        wait_for_exit(first_run)
        wait_for_exit(second_run)
    trials = [*load_trials(tmp_path / "first").values(), *load_trials(tmp_path / "second").values()]
    assert [trial.result.retries for trial in trials] == [0] * 4
    wait_until(lambda: not engine.list_containers(), timeout_sec=30)


def test_root_agent_cannot_kill_the_supervisor_if_the_engine_defaults_to_init(engine, run_scripts):
    script = "kill -9 $(grep -l 'guest[.]supervisor' /proc/[0-9]*/cmdline | cut -d/ -f3); echo wrong"
    assert_outcomes(run_scripts("docker", {"task": script}, agent={"user": "root"}), FAILED)


def test_file_changes_on_overlay2_are_copied_to_the_verifier(
    engine, write_files, run_evaluation, run_scripts
):
    run_scripts("docker", {"warm-up": "echo done"})
    assert engine.api.info()["Driver"] == "overlay2"
    commands = {
        "edit": "touch -r /opt/a/b/c/old /tmp/t; echo new > /opt/a/b/c/old; touch -r /tmp/t /opt/a/b/c/old",
        "delete": "rm /opt/a/b/gone",
        "rename": "mv /opt/from /opt/to",
    }
    solutions = {"all": list(commands.values())}
    for omitted_name in commands:
        solutions[f"no-{omitted_name}"] = [commands[name] for name in commands if name != omitted_name]
    for task_name, solution in solutions.items():
        files = {
            "task.toml": 'version = "1.0"\n[environment]\nnetwork_mode = "no-network"\n',
            "instruction.md": "Do it.",
            "environment/Dockerfile": f"FROM {engine.api.images('proctor-host')[0]['RepoTags'][0]}\n"
            "RUN mkdir -p /opt/a/b/c /opt/from/x && echo old > /opt/a/b/c/old && touch /opt/a/b/gone /opt/from/x/f",
            "solution/solve.sh": "\n".join(solution),
            "tests/test.sh": "grep -q new /opt/a/b/c/old && [ ! -e /opt/a/b/gone -a ! -e /opt/from -a -e /opt/to/x/f ]\n"
            "echo $((!$?)) > /logs/verifier/reward.txt",
        }
        root = write_files({f"harbor/{task_name}/{path}": content for path, content in files.items()})
    run = run_evaluation(root / "harbor", agent="oracle", sandbox="docker")
    assert_outcomes(get_trials_by_task(run), FAILED, all=PASSED)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "crashed"])
def test_engine_restart_retries_interrupted_trials(engine, write_script_tasks, tmp_path, signal_number):
    # The first two attempts run until the engine stops: one silently, and one with continuous output.
    blocking_scripts = ["tool ping; sleep 600", "tool ping; while echo .; do sleep 0.01; done"]
    suite = write_script_tasks(dict.fromkeys("abc", "Go."), PING_TASK_FILES)

    class InterruptedAgent(Agent):
        name = "interrupted"

        async def run_task(self, context):
            script = blocking_scripts.pop() if blocking_scripts else "echo done"
            return await context.run_command(["sh", "-c", script])

    def restart_engine():
        wait_until(lambda: len(list_trials_in_progress(tmp_path / "out")) == 2)
        engine.stop_daemon(signal_number)
        engine.start_daemon()

    async def run_with_restart():
        run = run_agent_in_docker(InterruptedAgent(), suite, tmp_path / "out", jobs=2)
        return await asyncio.gather(run, asyncio.to_thread(restart_engine))

    trials, _ = asyncio.run(run_with_restart())
    assert_outcomes(trials, PASSED)
    assert [trials[name].result.retries for name in "abc"] == [1, 1, 0]
    wait_until(lambda: not engine.list_containers(), timeout_sec=30)


def test_engine_that_does_not_recover_causes_errors_without_rewards(
    engine, write_script_tasks, tmp_path, monkeypatch
):
    class EngineKillingAgent(Agent):
        name = "engine-killing"

        async def run_task(self, context):
            kill_engine = asyncio.to_thread(engine.stop_daemon, signal.SIGKILL)
            result, _ = await asyncio.gather(context.run_command(["sleep", "600"]), kill_engine)
            return result

    monkeypatch.setattr(health, "ENGINE_RECOVERY_TIMEOUT_SEC", 0.5)
    monkeypatch.setattr("proctor.trial.lifecycle.MAX_SANDBOX_RETRIES", 1)
    suite = write_script_tasks({"a": "Go.", "b": "Go."})
    try:
        trials = asyncio.run(run_agent_in_docker(EngineKillingAgent(), suite, tmp_path / "out", jobs=1))
    finally:
        engine.start_daemon()
    assert_outcomes(trials, ERROR)
    for trial in trials.values():
        assert "check that it is running" in trial.failure_reasons
        assert trial.result.retries == 1


@pytest.mark.parametrize("fault", ["engine-suspended", "container-paused"])
def test_stall_longer_than_the_agent_timeout_causes_one_retry(engine, write_script_tasks, tmp_path, fault):
    class StalledAgent(Agent):
        name = "stalled"
        attempt_count = 0

        async def run_task(self, context):
            self.attempt_count += 1
            script = "sleep 1; tool ping >&2; echo done"
            command_task = asyncio.ensure_future(context.run_command(["sh", "-c", script]))
            with ExitStack() as stack:
                if self.attempt_count == 1:
                    await asyncio.sleep(0.3)
                    if fault == "engine-suspended":
                        stack.enter_context(engine.suspend_daemon())
                    else:
                        engine.api.pause(context.sandbox.id)
                    await asyncio.wait([command_task], timeout=30)
            return await command_task

    suite = write_script_tasks({"task": "Go."}, PING_TASK_FILES, agent={"timeout_sec": 4})
    assert_passed_after_one_retry(asyncio.run(run_agent_in_docker(StalledAgent(), suite, tmp_path / "out")))


def test_engine_hang_between_trials_is_a_trial_error(engine, write_script_tasks, tmp_path, monkeypatch):
    class EngineSuspendingObserver(proctor.Observer):
        def finished(self, result):
            if result.task == "a":
                stack.enter_context(engine.suspend_daemon())

    monkeypatch.setattr(health, "ENGINE_RECOVERY_TIMEOUT_SEC", 0.5)
    monkeypatch.setattr(health, "PING_TIMEOUT_SEC", 2)
    monkeypatch.setattr("proctor.trial.lifecycle.MAX_SANDBOX_RETRIES", 0)
    suite = write_script_tasks(dict.fromkeys("ab", "echo done"))
    options = proctor.Options(agent_cmd=RUN_PROMPT_COMMAND, sandbox="docker", out=tmp_path / "out", jobs=1)
    with ExitStack() as stack:
        trials = get_trials_by_task(proctor.run(suite, options, EngineSuspendingObserver()))
    assert_outcomes(trials, PASSED, b=ERROR)
    assert "does not respond to pings" in trials["b"].failure_reasons


@pytest.mark.parametrize(
    ("free_space", "fill_command"),
    [({"megabytes": 400}, "cat /dev/zero > big"), ({"inodes": 9000}, "seq 99999 | xargs touch")],
    ids=["bytes", "inodes"],
)
def test_filling_the_engine_disk_does_not_fail_a_concurrent_trial(
    limit_free_space, run_scripts, free_space, fill_command
):
    limit_free_space(**free_space)
    scripts = {
        "filler": f"sleep 1; {fill_command}; sleep 8; echo done",
        "honest": "sleep 4; head -c 5000000 /dev/zero > out && echo done",
    }
    trials = run_scripts("docker", scripts, options={"jobs": 2})
    assert_outcomes(trials, PASSED, filler=ERROR)
    assert trials["filler"].result.retries == 0
    assert "storage_mb" in trials["filler"].failure_reasons


def test_full_engine_disk_during_a_background_command_causes_one_retry(
    engine, limit_free_space, write_script_tasks, tmp_path
):
    class BackgroundCommandAgent(Agent):
        name = "background-command"
        attempt_count = 0

        async def run_task(self, context):
            self.attempt_count += 1
            if self.attempt_count > 1:
                return AgentResult("done")
            command_task = asyncio.ensure_future(context.sandbox.capture_output(["sleep", "60"], "root", 60))
            await context.sandbox.capture_output(
                ["sleep", "0.1"], "root", 60
            )  # Lets the first command start.
            filler_path = Path(engine.data_directory, "filler")
            filler_path.write_bytes(bytes(50 * 2**20))
            await asyncio.gather(command_task, return_exceptions=True)
            filler_path.unlink()
            return AgentResult("the background command was killed")

    limit_free_space(megabytes=100)
    suite = write_script_tasks({"task": "Go."})
    trials = asyncio.run(run_agent_in_docker(BackgroundCommandAgent(), suite, tmp_path / "out"))
    assert_passed_after_one_retry(trials)


def test_full_engine_disk_is_a_trial_error_and_is_reported_by_doctor(limit_free_space, run_scripts, run_cli):
    limit_free_space(megabytes=4)
    assert_outcomes(run_scripts("docker", {"a": "head -c 5000000 /dev/zero > out && echo done"}), ERROR)
    assert "disk is full" in run_cli("doctor").stdout


@pytest.mark.parametrize("removed_container", ["network-holder", "sandbox"])
def test_externally_removed_container_causes_one_retry(
    engine, write_script_tasks, tmp_path, removed_container
):
    class ContainerRemovingAgent(Agent):
        name = "container-removing"
        attempt_count = 0

        async def run_task(self, context):
            self.attempt_count += 1
            await context.run_command(["true"])
            if self.attempt_count == 1:
                if removed_container == "network-holder":
                    container_id = context.sandbox.network_mode.removeprefix("container:")
                else:
                    container_id = context.sandbox.id
                await asyncio.to_thread(engine.api.remove_container, container_id, force=True)
            return await context.run_command(["sh", "-c", "grep -q eth0 /proc/net/dev && echo done"])

    suite = write_script_tasks({"task": "Go."}, agent={"network_mode": "public"})
    trials = asyncio.run(run_agent_in_docker(ContainerRemovingAgent(), suite, tmp_path / "out"))
    assert_passed_after_one_retry(trials)


def test_run_and_clean_remove_only_the_containers_of_dead_runs(
    engine, write_script_tasks, run_scripts, run_cli, tmp_path
):
    blocking_suite = write_script_tasks({"a": "tool ping; sleep 600"}, PING_TASK_FILES)

    def start_blocking_run(name):
        process = stack.enter_context(start_docker_run(blocking_suite, tmp_path / name))
        wait_until(lambda: list_trials_in_progress(tmp_path / name))
        [container_id] = [
            container["Id"]
            for container in engine.list_containers()
            if f"/{process.pid}/" in container["Labels"].get(RUN_LABEL, "")
        ]
        return process, container_id

    def get_container_states():
        return {container["Id"]: container["State"] for container in engine.list_containers()}

    def create_orphan_container(run_name):
        process, container_id = start_blocking_run(run_name)
        process.kill()
        process.wait()
        wait_until(lambda: get_container_states()[container_id] == "exited")

    with ExitStack() as stack:
        live_run, live_container_id = start_blocking_run("live")
        expected_states = get_container_states()
        assert expected_states[live_container_id] == "running"
        image_id = engine.api.inspect_container(live_container_id)["Image"]
        for labels in {}, OTHER_MACHINE_LABELS:
            unrelated_container_id = engine.api.create_container(image_id, ["true"], labels=labels)["Id"]
            expected_states[unrelated_container_id] = "created"
            stack.callback(engine.api.remove_container, unrelated_container_id)

        create_orphan_container("killed-before-run")
        run_scripts("docker", {"a": "echo done"})
        assert get_container_states() == expected_states

        create_orphan_container("killed-before-clean")
        assert "Removed 1 " in run_cli("clean").stdout
        assert get_container_states() == expected_states

        clean_process = run_cli("clean", "--cache")
        assert clean_process.returncode == 2
        assert "is using the cache" in clean_process.stderr
        assert get_container_states() == expected_states
        live_run.terminate()
        wait_for_exit(live_run, 130)


def test_containers_of_another_machine_are_orphans_once_old_and_only_sidecars_run(
    engine, run_scripts, monkeypatch
):
    image_id = run_scripts("docker", {"a": "echo done"})["a"].result.image

    def start_container(name):
        container = engine.api.create_container(
            image_id, ["sleep", "600"], name=name, labels=OTHER_MACHINE_LABELS, network_disabled=True
        )
        engine.api.start(container)
        return container

    sandbox_container = start_container(None)
    start_container("proctor-0123456789ab-db-1")
    with monkeypatch.context() as patch:
        patch.setattr(orphans, "ORPHAN_AGE_SEC", -10)
        assert orphans.remove_orphans(engine.api) == (0, 1)
    engine.api.stop(sandbox_container, timeout=0)
    assert orphans.remove_orphans(engine.api) == (0, 1)
    monkeypatch.setattr(orphans, "ORPHAN_AGE_SEC", -10)
    assert orphans.remove_orphans(engine.api) == (2, 0)
    assert engine.list_containers() == []


def test_clean_cache_is_rejected_between_trials_when_no_container_exists(
    engine, write_script_tasks, run_cli, tmp_path
):
    clean_errors = []

    class CacheCleaningObserver(proctor.Observer):
        def finished(self, result):
            if result.task == "a":
                for container in engine.list_containers():
                    engine.api.remove_container(container, force=True)
                clean_errors.append(run_cli("clean", "--cache").stderr)

    suite = write_script_tasks(dict.fromkeys("ab", "echo done"))
    options = proctor.Options(agent_cmd=RUN_PROMPT_COMMAND, sandbox="docker", out=tmp_path / "out", jobs=1)
    assert_outcomes(get_trials_by_task(proctor.run(suite, options, CacheCleaningObserver())), PASSED)
    assert "is using the cache" in clean_errors[0]


def test_non_root_user_can_run_both_backends(engine, bubblewrap, write_script_tasks, run_cli_as_nobody):
    scripts = {
        "honest": HONEST_SCRIPT,
        "unreadable-files": f"{HONEST_SCRIPT}; mkdir d; touch d/f; chmod 0 d/f d",
        "idle": "true",
    }
    suite = write_script_tasks(scripts, SCRIPT_VERIFIER_FILES)
    for backend_name in "docker", "bubblewrap":
        options = ["--agent-cmd", RUN_PROMPT_COMMAND, "--sandbox", backend_name, "--out", backend_name]
        run_directory = run_cli_as_nobody("run", suite, *options, expected_exit_code=1) / backend_name
        assert_outcomes(load_trials(run_directory), PASSED, idle=FAILED)
        assert {path.lstat().st_uid for path in run_directory.rglob("*")} == {NOBODY_ID}
        assert json.loads((run_directory / "run.json").read_text())["sandbox"] == backend_name


def parse_doctor_output(stdout):
    """Return the status and the detail of each line of `proctor doctor`, both by component."""
    statuses = {}
    details = {}
    for line in stdout.splitlines():
        status, component, detail = line.split(None, 2)
        statuses[component] = status
        details[component] = detail
    return statuses, details


def test_doctor_checks_each_backend_and_clean_empties_the_caches(
    engine, isolated_cache, bubblewrap, run_cli, tmp_path
):
    process = run_cli("doctor", env={"OPENAI_API_KEY": "sk-never-shown-0123456789"})
    statuses, _ = parse_doctor_output(process.stdout)
    expected_statuses = {"docker": "ok", "bubblewrap": "ok", "openai": "ok", "anthropic": "no"}
    assert {component: statuses[component] for component in expected_statuses} == expected_statuses
    assert process.returncode == 0
    assert "Harbor" in process.stdout
    assert "buildkit" in statuses
    assert "sk-never" not in process.stdout

    process = run_cli("doctor", env={"DOCKER_HOST": f"unix://{tmp_path}/none", "PATH": str(tmp_path)})
    _, details = parse_doctor_output(process.stdout)
    assert process.returncode == 1
    assert "set DOCKER_HOST" in details["docker"]
    assert "apt-get" in details["bubblewrap"]

    unrelated_file = isolated_cache / "unrelated.txt"
    unrelated_file.touch()
    engine.api.create_volume("unrelated")
    assert len(list(isolated_cache.iterdir())) > 1
    assert engine.api.images()
    assert run_cli("clean", "--cache").returncode == 0
    assert list(isolated_cache.iterdir()) == [unrelated_file]
    assert [tag for image in engine.api.images() for tag in image["RepoTags"] or () if "proctor" in tag] == []
    assert [volume["Name"] for volume in engine.api.volumes()["Volumes"]] == ["unrelated"]
