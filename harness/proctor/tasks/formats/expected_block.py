"""Parses an `expected` block, and merges it with the checks that it inherits."""

from collections.abc import Iterator
from typing import Any

from proctor.tasks.parsing.document import Document
from proctor_verifier.expected import Expected

EXPECTED_SETTING_NAMES = {"labels", "judge_guidance", "allow_unlisted_calls", "allow_extra_writes"}
"""The settings that are fields of `Expected`, not of `Task`."""
_NULLABLE_CHECK_KEYS = {*Expected.model_fields, "text", "json"} - EXPECTED_SETTING_NAMES - {"may_change"}
_STRING_VALUED_KEYS = ("answer", "labels", "must_say", "must_not_contain", "text", "expected")


def parse_expected(node: Document, defaults: dict[str, Any]) -> Expected:
    """Validate the `expected` block at `node`, with `defaults` for the keys that it omits."""
    if not isinstance(node.value, dict):
        return node.validate(Expected)
    node.raise_if_value_omitted()
    _reject_null_checks(node, defaults)
    value = defaults | restore_literals(node)
    if isinstance(inherited := defaults.get("metrics"), dict):
        value["metrics"] = _merge_metrics(inherited, value["metrics"])
    value = {key: check for key, check in value.items() if check is not None or key not in defaults}
    if "labels" not in node.value and value.get("answer_match") != "label":
        value.pop("labels", None)
    if isinstance(guidance := node.value.get("judge_guidance"), str):
        value["judge_guidance"] = join_paragraphs(defaults.get("judge_guidance"), guidance)
    return node.validate(Expected, value)


def restore_literals(node: Document) -> dict[str, Any]:
    """Return the checks at `node`, with source text in place of each number or boolean under a string key.

    For example, `answer: 1.10` expects "1.10", which the parsed number 1.1 does not preserve.
    """
    checks = dict(node.value)
    for key, value in checks.items():
        if key in _STRING_VALUED_KEYS and not isinstance(value, str):
            checks[key] = node[key].get_literal_value()
        elif key in ("files", "judge") and isinstance(value, list):
            checks[key] = [
                restore_literals(item) if isinstance(item.value, dict) else item.value for item in node[key]
            ]
        elif key in ("metrics", "any_of") and isinstance(value, dict | list):
            checks[key] = value.copy()
    for check_key, key, group in _iter_subgroup_nodes(node):
        checks[check_key][key] = restore_literals(group)
    return checks


def reject_omitted_checks(node: Document) -> None:
    """Raise if the suite, case or front matter at `node` has a check or a threshold with no value."""
    for key in "expected", "checks", "thresholds", "expected_substring", "min_length", "max_length":
        if key in node.value:
            node[key].raise_if_value_omitted()


def join_paragraphs(*paragraphs: str | None) -> str | None:
    return "\n\n".join(filter(None, paragraphs)) or None


def _reject_null_checks(node: Document, inherited_checks: dict[str, Any]) -> None:
    """Raise if a check at `node` is null, unless that removes one of `inherited_checks`."""
    for key, value in node.value.items():
        if value is None and key in _NULLABLE_CHECK_KEYS and key not in inherited_checks:
            raise node[key].build_error(
                f"`{key}` is null, so it would check nothing; set a value, or remove it"
            )
        if key == "files" and isinstance(value, list):
            for item in node[key]:
                if isinstance(item.value, dict):
                    _reject_null_checks(item, {})
    for _, _, group in _iter_subgroup_nodes(node):
        _reject_null_checks(group, {})


def _iter_subgroup_nodes(node: Document) -> Iterator[tuple[str, Any, Document]]:
    """Yield the check's key, the name or index, and the node of each group in the checks at `node`."""
    for check_key in "metrics", "any_of":
        groups = node.value.get(check_key)
        if isinstance(groups, dict | list):
            for key in groups if isinstance(groups, dict) else range(len(groups)):
                if isinstance(groups[key], dict):
                    yield check_key, key, node[check_key][key]


def _merge_metrics(inherited: dict[str, Any], overrides: Any) -> Any:
    """Merge a suite's metrics with a case's by name. A null removes the suite's metric."""
    if not isinstance(overrides, dict):
        return {} if overrides is None else overrides
    merged = inherited | overrides
    return {name: checks for name, checks in merged.items() if checks is not None or name not in inherited}
