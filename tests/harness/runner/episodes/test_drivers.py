"""Episodes of tasks that need a sandbox."""

import asyncio
import gc
import subprocess
import sys

import pytest

import proctor
from proctor import AsyncEpisode, Episode, Options
from proctor.runner.episodes.resources import registry
from tests.support.harbor_tasks import build_reward_script

FILE_TASK = {
    "copy/task.md": "Copy in.txt to out.txt.",
    "copy/environment/in.txt": "data",
    "copy/verifier/test.sh": build_reward_script("grep -q data out.txt"),
}
ABANDONING_SCRIPT = """
import sys, proctor
episode = proctor.Episode(sys.argv[1], proctor.Options(sandbox="docker"))
print(episode.call_tool("shell", {"command": "cat /etc/hostname"}).text.strip())
"""


@pytest.fixture
def file_task(write_files):
    return proctor.load(write_files(FILE_TASK) / "copy")[0]


def test_verifier_grades_files_that_shell_wrote(file_task, sandbox):
    async def run_episode(command):
        async with AsyncEpisode(file_task, Options(sandbox=sandbox)) as episode:
            assert [tool["name"] for tool in episode.tools] == ["shell"]
            assert (await episode.call_tool("shell", "{")).is_error
            tool_result = await episode.call_tool("shell", {"command": command})
            result = await episode.grade()
        return tool_result.text, tool_result.is_error, result.reward, result.sandbox

    async def run_episodes():
        return await asyncio.gather(run_episode("tee out.txt <in.txt"), run_episode("exit 3"))

    assert asyncio.run(run_episodes()) == [
        ("data", False, 1, sandbox),
        ("The command exited with 3.", True, 0, sandbox),
    ]


def test_unavailable_sandbox_gives_no_reward(file_task):
    episode = Episode(file_task, Options(sandbox="none"))
    assert episode.is_done and episode.call_tool("shell", {"command": "true"}).is_error
    result = episode.grade()
    assert (result.status, result.reward) == ("skipped", None)


def test_sandbox_that_fails_to_start_gives_no_reward(write_files, docker):
    path = write_files(FILE_TASK | {"copy/environment/Dockerfile": "NOT AN INSTRUCTION"}) / "copy"
    episode = Episode(path, Options(sandbox=docker))
    assert episode.is_done and episode.messages[-1]["content"].startswith("Copy")
    assert episode.call_tool("shell", {"command": "true"}).error.type == "Ended"
    result = episode.grade()
    assert (result.status, result.reward) == ("error", None)


def test_sandbox_that_is_removed_gives_no_reward(file_task, docker):
    episode = Episode(file_task, Options(sandbox=docker))
    container_id = episode.call_tool("shell", {"command": "cat /etc/hostname"}).text.strip()
    subprocess.run(["docker", "rm", "-f", container_id], check=True, capture_output=True)
    assert episode.call_tool("shell", {"command": "true"}).is_error
    result = episode.grade()
    assert (result.status, result.reward, result.retries) == ("error", None, 0)


def test_message_advances_to_next_step(write_files, base_image, docker):
    files = {
        "t/task.toml": '[[steps]]\nname = "one"\n[[steps]]\nname = "two"\n',
        "t/environment/Dockerfile": f"FROM {base_image}\n",
    }
    for name in "one", "two":
        files[f"t/steps/{name}/instruction.md"] = f"Create {name}."
        files[f"t/steps/{name}/tests/test.sh"] = build_reward_script(f"[ -f /app/{name} ]")
    path = write_files(files) / "t"
    complete, partial = Episode(path, Options(sandbox=docker)), Episode(path, Options(sandbox=docker))
    for episode in complete, partial:
        episode.call_tool("shell", {"command": "touch /app/one"})
    assert complete.send_message("Done.") == "Create two."
    complete.call_tool("shell", {"command": "touch /app/two"})
    assert complete.send_message("Done.") is None
    assert [complete.grade("Done.").reward, partial.grade("Done.").reward] == [1, 0.5]


def test_closing_or_dropping_episode_ends_its_trial(file_task, any_sandbox):
    with Episode(file_task, Options(sandbox=any_sandbox)) as episode:
        assert len(registry.trial_tasks) == 1
    assert not registry.trial_tasks
    with pytest.raises(proctor.UsageError, match="closed"):
        episode.grade()
    episode = Episode(file_task, Options(sandbox=any_sandbox))
    trial_tasks = set(registry.trial_tasks)
    del episode
    gc.collect()
    ended_tasks, _ = asyncio.run_coroutine_threadsafe(
        asyncio.wait(trial_tasks, timeout=30), registry.get_loop()
    ).result()
    assert ended_tasks == trial_tasks


def test_exit_removes_container_of_open_episode(file_task, docker):
    process = subprocess.run(
        [sys.executable, "-c", ABANDONING_SCRIPT, file_task.source], capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (0, "")
    inspection = subprocess.run(["docker", "inspect", process.stdout.strip()], capture_output=True, text=True)
    assert "no such object" in inspection.stderr.lower()
