"""The inheritance of settings from a suite to its cases, which task directories also use."""

from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel

from proctor.tasks.formats.context import DATA_FILE_SUFFIXES, LoadContext
from proctor.tasks.formats.expected_block import EXPECTED_SETTING_NAMES, join_paragraphs, parse_expected
from proctor.tasks.formats.schema import (
    ArtifactEntry,
    MocksFile,
    ScriptedTurn,
    Settings,
    UserEntry,
)
from proctor.tasks.formats.tool_sources import ToolLoader
from proctor.tasks.model import Artifact, Environment, UserSettings
from proctor.tasks.parsing.document import Document
from proctor_verifier.expected import Expected

ModelT = TypeVar("ModelT", bound=BaseModel)

_SETTING_NAMES = set(Settings.model_fields)


@dataclass(frozen=True)
class SettingsLayer:
    """The effective settings of a suite, a case or a task directory. Each `apply_` method returns a copy."""

    context: LoadContext
    base_directory: Path
    """The directory that file references are relative to."""
    suite_directory: Path
    task_fields: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for `Task`."""
    expected_defaults: dict[str, Any] = field(default_factory=dict)
    """Default values for the keys of the task's `expected`."""
    user_node: Document | None = None
    """The effective `user` setting, which `complete_task_fields` converts."""

    def apply_settings(self, node: Document, settings: Settings) -> Self:
        """Merge the fields that are explicitly set in `settings`, which was parsed from `node`."""
        task_fields = dict(self.task_fields)
        expected_defaults = dict(self.expected_defaults)
        user_node = self.user_node
        explicit_names = settings.model_fields_set.intersection(_SETTING_NAMES)
        for name in explicit_names:
            value = getattr(settings, name)
            if name == "judge_guidance":
                expected_defaults[name] = join_paragraphs(expected_defaults.get(name), value)
            elif name in EXPECTED_SETTING_NAMES:
                expected_defaults[name] = value
            elif name == "user":
                task_fields |= {"user": None, "user_tools": {}}
                user_node = node[name] if value else None
                if value:
                    task_fields["user_tools"] = self._create_tool_loader().merge_sources(
                        node[name], value.tools, {}
                    )
            elif name == "artifacts" and value:
                task_fields[name] = [
                    self._build_artifact(node[name][index], entry) for index, entry in enumerate(value)
                ]
            else:
                task_fields[name] = _merge_setting(name, task_fields.get(name), value)
        overrides_only_attempts = "attempts" in explicit_names and "required_passes" not in explicit_names
        if overrides_only_attempts and task_fields.get("required_passes"):
            # A case with fewer attempts than its suite's `required_passes` must pass all of them.
            task_fields["required_passes"] = min(task_fields["required_passes"], settings.attempts)
        return replace(
            self, task_fields=task_fields, expected_defaults=expected_defaults, user_node=user_node
        )

    def apply_mocks(self, node: Document, mocks: MocksFile) -> Self:
        """Replace the state and merge the tools with those of `mocks`, which was parsed from `node`."""
        task_fields = dict(self.task_fields)
        if isinstance(mocks.state, str):
            task_fields["state"] = self._read_data_file(node["state"], mocks.state).value
        elif isinstance(mocks.state, list) and any(map(_is_data_file_name, mocks.state)):
            task_fields["state"] = reduce(
                _overlay_state, filter(None, map(self._read_state_entry, node["state"])), {}
            )
        elif "state" in mocks.model_fields_set:
            task_fields["state"] = mocks.state
        if mocks.state_overlay and (overlay := self._read_state_entry(node["state_overlay"])):
            task_fields["state"] = _overlay_state(task_fields.get("state"), overlay)
        if mocks.tools:
            task_fields["tools"] = self._create_tool_loader().merge_sources(
                node, mocks.tools, task_fields.get("tools", {})
            )
        return replace(self, task_fields=task_fields)

    def parse_expected(self, node: Document) -> Expected:
        """Validate the `expected` block at `node`, with `expected_defaults` for the keys that it omits."""
        return parse_expected(node, self.expected_defaults)

    def _create_tool_loader(self) -> ToolLoader:
        return ToolLoader(self.context, self.base_directory, self.suite_directory)

    def _read_data_file(self, node: Document, name: str) -> Document:
        return self.context.read_data_file(node, name, self.base_directory, self.suite_directory)

    def _read_state_entry(self, node: Document) -> dict[str, Any]:
        """Return the mapping that the entry `node` of a `state` list has inline, or in a file."""
        value = self._read_data_file(node, node.value).value if isinstance(node.value, str) else node.value
        if not isinstance(value, dict):
            raise node.build_error(
                "a `state` list that names a file overlays its entries, so each must be a mapping "
                "or a file with one; put a literal list under a key. "
                f"This entry has type {type(value).__name__}"
            )
        return value

    def _build_artifact(self, node: Document, entry: str | ArtifactEntry) -> Artifact:
        if isinstance(entry, str):
            return Artifact(source=entry)
        expected_path = None
        if entry.expected:
            expected_path = self.context.resolve_path(
                node, entry.expected, self.base_directory, self.suite_directory
            )
        return Artifact(source=entry.source, expected=expected_path)


def complete_task_fields(fields: dict[str, Any], layer: SettingsLayer) -> dict[str, Any]:
    """Return `fields` with the simulated user of `layer`, and with an empty state for Python tools."""
    tools = [*fields.get("tools", {}).values(), *fields.get("user_tools", {}).values()]
    if fields.get("state") is None and any(tool.python for tool in tools):
        fields["state"] = {}
    if layer.user_node is None:
        return fields
    settings = layer.user_node.validate(UserEntry)
    turns = [ScriptedTurn(say=reply) if isinstance(reply, str) else reply for reply in settings.replies]
    nodes = list(layer.user_node["replies"]) if turns else []
    if turns and not fields["prompt"].strip():
        opening, opening_node = turns.pop(0), nodes.pop(0)
        if opening.calls or opening.expected is not None:
            raise opening_node.build_error(
                "this reply opens the conversation, so it has only `say`; add a `prompt`"
            )
        fields["prompt"] = opening.say
    fields["user"] = UserSettings(
        replies=[turn.say for turn in turns],
        persona=settings.persona,
        calls={str(number): turn.calls for number, turn in enumerate(turns, 1) if turn.calls},
    )
    turn_checks = {}
    for number, (turn, node) in enumerate(zip(turns, nodes, strict=True), 1):
        if "expected" in turn.model_fields_set:
            turn_checks[number] = _parse_turn_checks(node["expected"], number)
    if turn_checks:
        fields["expected"] = (fields.get("expected") or Expected()).model_copy(update={"turns": turn_checks})
    return fields


def _parse_turn_checks(node: Document, number: int) -> Expected:
    checks = parse_expected(node, defaults={})
    if checks.has_judge_checks or checks.list_file_paths() or checks.needs_oracle_run:
        raise node.build_error(
            f"turn {number}: a turn can check calls, `state` and the agent's message; "
            "move judge checks, `files` and `state_matches_oracle` to the task's `expected`"
        )
    return node.validate(Expected, {"turns": {number: checks}}).turns[number]


def _overlay_state(base: Any, overlay: Any) -> Any:
    """Merge mappings by key, at every level. Any other `overlay`, or an empty mapping, replaces `base`."""
    if not (isinstance(base, dict) and isinstance(overlay, dict) and overlay):
        return overlay
    return base | {key: _overlay_state(base.get(key), value) for key, value in overlay.items()}


def _is_data_file_name(value: Any) -> bool:
    return isinstance(value, str) and value.lower().endswith(DATA_FILE_SUFFIXES)


def _merge_setting(name: str, inherited: Any, override: Any) -> Any:
    """Return the effective value of the setting `name`. By default, `override` replaces `inherited`."""
    if name == "environment":
        return _merge_models(inherited or Environment(), override)
    if not inherited:
        return override
    if name == "agent":
        return _merge_models(inherited, override)
    if name == "tags":
        return list(dict.fromkeys(inherited + override))
    if name in ("context", "metadata"):
        return inherited | override
    return override


def _merge_models(base: ModelT, override: BaseModel) -> ModelT:
    """Return `base` with the explicitly set fields of `override`. Their `env` mappings are merged."""
    updates = override.model_dump(exclude_unset=True)
    return base.model_copy(update=updates | {"env": vars(base)["env"] | updates.get("env", {})})
