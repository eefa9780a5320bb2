"""Loads a BenchFlow task: Harbor's settings as the front matter of task.md, with verifier/ and oracle/."""

import re
from pathlib import Path
from typing import Any

from proctor.tasks.formats.context import LoadContext
from proctor.tasks.formats.directory import TaskDirectory, read_front_matter
from proctor.tasks.formats.harbor import HarborLoader
from proctor.tasks.formats.harbor_sandbox import SandboxDefaults
from proctor.tasks.formats.harbor_schema import BenchFlowConfig, BenchFlowSandboxTable, VerifierTable
from proctor.tasks.model import AGENT_USER, Verifier
from proctor.tasks.parsing.document import Document, read_text

BENCHFLOW_KEYS = {"schema_version", "version", "sandbox", "benchflow", "profile", "profiles"}
"""The front matter keys that distinguish BenchFlow's task.md from Proctor's."""

_HEADING_REGEX = r"##[ \t]+(prompt|user-persona|(?:role|scene):[\w.-]+)[ \t]*$"
_INFORMATIONAL_KEYS = {
    "document_version",
    "compat",
    "compatibility",
    "evidence",
    "provenance",
    "traceability",
}
"""The keys under `benchflow` that do not affect how the task runs."""
_CTRF_FLAG_PATTERN = re.compile(r"^[^#\n]*(?<![\w-])--ctrf(?![\w-])", re.MULTILINE)


def load_benchflow(path: Path, front_matter: Document, body: str, context: LoadContext) -> None:
    """Add the task in the directory `path`, whose task.md has `front_matter` and `body`, to `context`."""
    # An entry such as `verifier: verifier/` only repeats the default directory name.
    raw_config = {
        key: value for key, value in front_matter.value.items() if value not in (key, f"{key}/", None)
    }
    config = front_matter.validate(BenchFlowConfig, raw_config)
    for key, legacy_key in (("sandbox", "environment"), ("oracle", "solution")):
        if key in raw_config and legacy_key in raw_config:
            raise front_matter[legacy_key].build_error(
                f"`{legacy_key}` is the old name of `{key}`; keep one of the two"
            )
    BenchFlowLoader(
        TaskDirectory(path, context), front_matter, _copy_to_harbor_keys(config), body
    ).load_task()


def _copy_to_harbor_keys(config: BenchFlowConfig) -> BenchFlowConfig:
    """Return `config` with each setting that BenchFlow renamed also stored under Harbor's key."""
    verifier = config.verifier
    verifier_updates = {
        "user": verifier.user or "root",
        "environment_mode": verifier.sandbox_mode or verifier.environment_mode,
        "environment": _resolve_docker_image(verifier.sandbox) if verifier.sandbox else verifier.environment,
    }
    updates = {
        "environment": _resolve_docker_image(config.sandbox or config.environment, config.image),
        "solution": config.oracle or config.solution,
        "verifier": verifier.model_copy(update=verifier_updates),
    }
    return config.model_copy(update=updates)


def _resolve_docker_image(
    table: BenchFlowSandboxTable, default_image: str | None = None
) -> BenchFlowSandboxTable:
    return table.model_copy(update={"docker_image": table.docker_image or table.image or default_image})


class BenchFlowLoader(HarborLoader):
    """Converts a `BenchFlowConfig` and the body of task.md to a `Task`."""

    format_name = "benchflow"
    default_agent_user = AGENT_USER
    sandbox_defaults = SandboxDefaults(
        fields={"cpus": 1, "memory_mb": 2048, "storage_mb": 10240, "spare_workdir": "/root"},
        enables_skills=False,
        uploads_environment_files=False,
    )

    def __init__(
        self, directory: TaskDirectory, front_matter: Document, config: BenchFlowConfig, body: str
    ) -> None:
        super().__init__(directory, front_matter, config)
        self._body = body
        if directory.find_path("verifier/test.sh") or not directory.find_path("tests/test.sh"):
            self.tests_directory_name = "verifier"
        if directory.find_path("oracle"):
            self.solution_directory_name = "oracle"
        self.skip_reasons.add_unsupported_keys(
            config, ("agents", "scenes", "user"), "a trial has one agent and one prompt"
        )
        self.skip_reasons.add_unsupported_keys(
            config, ("profile", "profiles"), "write the profile's settings inline"
        )
        self.skip_reasons.add_unsupported_keys(
            config, ("steps", "reward"), "a task.md has one verifier, which writes the reward"
        )
        for key in sorted(set(config.benchflow) - _INFORMATIONAL_KEYS):
            self.skip_reasons.add_unsupported(f"benchflow.{key}", "it requires BenchFlow's runner")
        self.config = config.model_copy(update={"steps": None})

    def read_prompt(self, prefix: str) -> str:
        """Return `agent.prompt_prefix` and the `## prompt` section, or else the body before any section."""
        preamble, *headings_and_bodies = re.split(f"(?im)^{_HEADING_REGEX}", self._body)
        headings = [heading.lower() for heading in headings_and_bodies[::2]]
        sections = dict(zip(headings, headings_and_bodies[1::2], strict=True))
        if len(sections) < len(headings):
            duplicate = next(heading for heading in headings if headings.count(heading) > 1)
            raise self.document.build_error(f"the heading `## {duplicate}` occurs twice; keep one")
        # A backslash before a heading escapes it.
        prompt = re.sub(rf"(?im)^\\(?={_HEADING_REGEX})", "", sections.get("prompt", preamble)).strip()
        prompt_prefix = self.config.agent.prompt_prefix
        return f"{prompt_prefix.strip()}\n\n{prompt}" if prompt_prefix and prompt else prompt

    def read_verifier_defaults(self) -> dict[str, Any]:
        """Read verifier.md, if it exists, and record a skip reason unless its strategy runs test.sh."""
        name = f"{self.tests_directory_name}/verifier.md"
        if not self.directory.find_path(name):
            return {}
        front_matter, _ = read_front_matter(self.directory, name)
        node = front_matter.find_nearest("verifier")
        strategies = _get_mapping(node, "strategies")
        if not strategies:
            raise node.build_error("`verifier.strategies` is missing; add a strategy with `type: script`")
        strategy_name = str(node.value.get("default_strategy") or next(iter(strategies)))
        strategy = _get_mapping(node["strategies"], strategy_name)
        if strategy.get("type") != "script":
            self.skip_reasons.add_unsupported(
                f"verifier.md: type = {strategy.get('type')}", "only a `script` strategy is run"
            )
        elif not re.fullmatch(r"(\./|bash (\./)?)test\.sh", str(strategy.get("command")).strip()):
            self.skip_reasons.add_unsupported(
                "verifier.md: command", "only ./test.sh is run; call the command from it"
            )
        if _get_mapping(node.find_nearest("outputs"), "aggregate_policy"):
            self.skip_reasons.add_unsupported(
                "verifier.md: aggregate_policy", "the script must write a single reward"
            )
        return {"workdir": f"/{self.tests_directory_name}"}

    def build_verifier(self, table: VerifierTable, prefix: str) -> Verifier | None:
        """Also enable the `ctrf` pytest plugin if test.sh passes `--ctrf`."""
        script_path = self.directory.find_path(f"{self.tests_directory_name}/test.sh")
        if (
            script_path
            and _CTRF_FLAG_PATTERN.search(read_text(script_path))
            and "ctrf" not in table.pytest_plugins
        ):
            table = table.model_copy(update={"pytest_plugins": [*table.pytest_plugins, "ctrf"]})
        return super().build_verifier(table, prefix)


def _get_mapping(node: Document, key: str) -> dict[str, Any]:
    """Return the value of `key` in `node` if it is a mapping, and otherwise an empty mapping."""
    value = node.value.get(key) if isinstance(node.value, dict) else None
    return value if isinstance(value, dict) else {}
