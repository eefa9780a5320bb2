"""Provides a verifier's tests, its evidence files and its environment variables."""

import json
from collections.abc import Mapping

from pydantic_core import to_json

from proctor.guest.files import is_within
from proctor.sandbox.base import Sandbox, extend_search_paths
from proctor.sandbox.bundle import FileEntry, FileItem, make_file_item, read_host_files
from proctor.tasks.model import Verifier
from proctor.tracing import TrialTrace
from proctor.trial.context import TrialStep
from proctor.trial.outputs import ANSWER_PATH
from proctor.trial.provisioning import (
    LOG_DIRECTORIES,
)
from proctor.trial.verification.placement import VerifierSandbox, list_private_directories
from proctor_verifier.evidence import Evidence
from proctor_verifier.state import apply_changes


async def install_tests(sandbox: Sandbox, verifier: Verifier, user: str) -> None:
    """Empty the verifier's private directories, and upload its files with `user` as their owner."""
    private_directories = list_private_directories(verifier)
    recreated_directories = private_directories
    if verifier.sees != "work":  # The image may already have tests at `verifier.path`.
        recreated_directories = private_directories[1:]
    # Harbor's tests, at /tests, must be readable by the other users that they run commands as.
    mode = 0o700 if verifier.path == "/verifier" else 0o755
    owners = {sandbox.image.workdir: "root", **dict.fromkeys(private_directories, user)}
    await sandbox.prepare_directories(owners, dict.fromkeys(recreated_directories, mode))
    items: list[FileItem] = [(FileEntry(verifier.path, "dir", mode), ())]
    if verifier.path != "/tests" and verifier.sees != "work":
        items.append((FileEntry("/tests", "link", target=verifier.path), ()))
    if not verifier.baked:
        for directory in (verifier.underlay, verifier.folder):
            if directory and directory.is_dir():
                # The first item is the directory itself, whose mode is set above.
                items += list(read_host_files(directory, verifier.path))[1:]
    await sandbox.upload_files(items, user)


async def upload_evidence(
    step: TrialStep, sandbox: Sandbox, evidence: Evidence, trace: TrialTrace | None, env: Mapping[str, str]
) -> None:
    """Upload the prompt, answer, calls, state and trace, and the configuration of `as-agent`."""
    task = step.task
    assert task.verifier
    peer = sandbox.process_peer
    agent_config = {
        "peer": peer and {"shares_directories": bool(peer.directories)},
        "user": task.agent.user or sandbox.image.user,
        "roots": _list_agent_roots(step, sandbox),
        "hidden": list_private_directories(task.verifier),
        "env": env,
    }
    await sandbox.upload_files(
        [
            make_file_item("/instruction.md", task.prompt),
            make_file_item(ANSWER_PATH, evidence.answer),
            make_file_item("/logs/calls.json", to_json(evidence.calls)),
            make_file_item(
                "/run/verifier/state.json", to_json(apply_changes(task.state, evidence.state_changes))
            ),
            (FileEntry("/logs/trace.jsonl"), trace.iter_host_lines() if trace else ()),
            make_file_item("/run/verifier/agent.json", json.dumps(agent_config)),
        ]
    )


def build_verifier_env(
    step: TrialStep, prepared: VerifierSandbox, base_env: Mapping[str, str]
) -> dict[str, str]:
    """Return `base_env`, changed so that no program, module, plugin or option comes from the agent."""
    verifier = step.task.verifier
    assert verifier
    env = {**base_env, **prepared.env}
    pytest_options = [env.get("PYTEST_ADDOPTS", ""), *(f"-p {plugin}" for plugin in verifier.pytest_plugins)]
    if verifier.sees == "work":
        agent_roots = _list_agent_roots(step, prepared.sandbox)
        trusted_directories = [
            directory
            for directory in base_env["PATH"].split(":")
            if directory.startswith("/") and not is_within(directory, agent_roots)
        ]
        env |= {"HOME": "/run/verifier", "PATH": ":".join(trusted_directories), "PYTHONNOUSERSITE": "1"}
        env["PROCTOR_AGENT_SITE"] = ":".join(prepared.user_site_directories)
        pytest_options.append(f"-c {_find_pytest_config(verifier)}")
        pytest_options.append(f"--rootdir={verifier.path} --confcutdir={verifier.path} -p no:cacheprovider")
    if not verifier.autoload_plugins:
        env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    env |= {
        "PROCTOR_AGENT_FILES": ":".join([*map(str, prepared.ctime_range), f"{verifier.path}/", "/.proctor/"]),
        "PROCTOR_MAY_CHANGE": "\n".join(verifier.may_change),
        "PYTEST_ADDOPTS": " ".join(pytest_options).strip(),
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    return extend_search_paths(env | verifier.env, PYTHONPATH="/.proctor/guest/grading", prepend=True)


def _list_agent_roots(step: TrialStep, sandbox: Sandbox) -> list[str]:
    """Return the paths that hold the agent's files: working directory, declared artifacts and logs."""
    return [sandbox.image.workdir, *step.resolve_artifact_paths(sandbox.image), *LOG_DIRECTORIES]


def _find_pytest_config(verifier: Verifier) -> str:
    """Return the sandbox path of the verifier's own pytest configuration, or /dev/null if it has none."""
    for name in ("pytest.ini", "pyproject.toml"):
        if (verifier.folder / name).exists():
            return f"{verifier.path}/{name}"
    return "/dev/null"
