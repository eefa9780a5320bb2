"""`proctor doctor`: diagnoses which features this machine supports."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from proctor.errors import UnsupportedTaskError, UsageError
from proctor.options import Options, SandboxKind
from proctor.runner.run import Observer, run, run_coroutine
from proctor.sandbox.docker import compose
from proctor.sandbox.docker.backend import DockerBackend
from proctor.sandbox.docker.engine import DockerEngine

PROBE_SUITE = """
id: doctor
cases:
  - {id: probe, prompt: Ping., tools: {ping: {response: pong}}, expected: {must_call: [ping], answer: pong}}
"""
HARBOR_PROBE_FILES = {
    "task/task.toml": 'version = "1.0"\n',
    "task/instruction.md": "Write /solved, and leave a process running.\n",
    "task/solution/solve.sh": "touch /solved\nsleep 600 >/dev/null 2>&1 &\n",
    "task/tests/test.sh": "[ -e /built ] && [ -e /solved ]\necho $((! $?)) >/logs/verifier/reward.txt\n",
}
"""The running process makes the verifier start in a second container, which engines differ in."""
MIN_FREE_DISK_BYTES = 5 * 1024**3


class Diagnosis(NamedTuple):
    is_ok: bool
    component: str
    detail: str
    """What the component supports, or how to fix it."""


class _MessageCollector(Observer):
    def __init__(self) -> None:
        self.messages: list[str] = []

    def note(self, message: str) -> None:
        self.messages.append(message)


def run_diagnostics() -> Iterator[Diagnosis]:
    """Yield a diagnosis of each component, starting with the sandboxes."""
    docker_diagnoses = _diagnose_docker()
    yield next(docker_diagnoses)
    yield _diagnose_sandbox("bubblewrap", "runs tasks that need no image or network of their own")
    yield from docker_diagnoses
    yield from _diagnose_docker_limits()
    yield _diagnose_compose()
    yield _diagnose_provider("OPENAI")
    yield _diagnose_provider("ANTHROPIC")
    yield _diagnose_ray()
    yield _diagnose_disk_space()


def _diagnose_sandbox(kind: SandboxKind, capability: str) -> Diagnosis:
    """Run one real trial in a sandbox of `kind`. On success, the detail starts with `capability`."""
    options = Options(agent_cmd="tool ping", sandbox=kind)
    return _run_probe(kind, capability, {"suite.yaml": PROBE_SUITE}, options)


def _diagnose_docker() -> Iterator[Diagnosis]:
    """Yield whether a declarative task and a Harbor task both pass, and then whether a heredoc builds."""
    diagnosis = _diagnose_sandbox("docker", "runs declarative and Harbor tasks")
    if not diagnosis.is_ok:
        yield diagnosis
        return
    base_image = run_coroutine(_get_default_image_name())

    def run_harbor_probe(component: str, capability: str, instruction: str) -> Diagnosis:
        dockerfile = {"task/environment/Dockerfile": f"FROM {base_image}\n{instruction}\n"}
        options = Options(agent="oracle", sandbox="docker")
        return _run_probe(component, capability, HARBOR_PROBE_FILES | dockerfile, options)

    harbor_diagnosis = run_harbor_probe("docker", "", "RUN touch /built")
    if not harbor_diagnosis.is_ok:
        yield harbor_diagnosis._replace(detail=f"a Harbor task does not pass: {harbor_diagnosis.detail}")
        return
    yield diagnosis
    yield run_harbor_probe("buildkit", "builds heredocs", "RUN <<EOF\ntouch /built\nEOF")


async def _get_default_image_name() -> str:
    backend = DockerBackend(None, {}, lambda _: None)
    try:
        return str((await backend.images.get_default_image())["RepoTags"][0])
    finally:
        await backend.close()


def _run_probe(component: str, capability: str, files: dict[str, str], options: Options) -> Diagnosis:
    """Run the one task in `files`, which maps relative paths to contents."""
    collector = _MessageCollector()
    with tempfile.TemporaryDirectory() as directory:
        task_directory = Path(directory, "tasks")
        for relative_path, content in files.items():
            (task_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
            (task_directory / relative_path).write_text(content)
        try:
            [result] = run(task_directory, replace(options, out=Path(directory, "run")), collector).results
        except UsageError as error:
            return Diagnosis(False, component, str(error))
    notes = collector.messages[-1:] if component == options.sandbox else []
    detail = "; ".join(result.why).replace(f"{task_directory}/task/environment/", "")
    return Diagnosis(result.status == "passed", component, detail or ". ".join([capability, *notes]))


def _diagnose_docker_limits() -> Iterator[Diagnosis]:
    """Yield a failure for each resource that the Docker engine cannot limit."""
    try:
        engine_info = DockerEngine().api.info()
    except UsageError:  # The sandbox diagnosis has already reported this.
        return
    for key, resource in ("MemoryLimit", "memory"), ("PidsLimit", "processes"):
        if not engine_info.get(key):
            detail = f"the engine cannot limit {resource}; enable that cgroup controller"
            yield Diagnosis(False, "docker", detail)


def _diagnose_compose() -> Diagnosis:
    try:
        return Diagnosis(True, "compose", " ".join(compose.find_compose_command()))
    except UnsupportedTaskError:
        return Diagnosis(False, "compose", "for tasks with sidecar services, install Docker Compose 2")


def _diagnose_provider(variable_prefix: str) -> Diagnosis:
    """Report which of a model provider's environment variables are set. No request is sent."""
    provider = variable_prefix.lower()
    key_variable = f"{variable_prefix}_API_KEY"
    url_variable = f"{variable_prefix}_BASE_URL"
    set_variables = [name for name in (key_variable, url_variable) if os.environ.get(name)]
    if set_variables:
        return Diagnosis(True, provider, f"{' and '.join(set_variables)} set; not tested")
    remedy = f"for this provider's models, set {key_variable}, or {url_variable} for a compatible server"
    return Diagnosis(False, provider, remedy)


def _diagnose_ray() -> Diagnosis:
    if find_spec("ray"):
        return Diagnosis(True, "ray", "installed")
    return Diagnosis(False, "ray", "for --ray, in Proctor's clone: pip install -c constraints.txt '.[ray]'")


def _diagnose_disk_space() -> Diagnosis:
    free_bytes = shutil.disk_usage(".").free
    detail = f"{free_bytes / 1024**3:.0f} GB free here; `proctor clean --cache` frees more"
    return Diagnosis(free_bytes > MIN_FREE_DISK_BYTES, "disk", detail)
