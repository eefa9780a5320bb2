"""Changes that make checks accept more runs. Each takes one group of `expected`, as JSON."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from proctor_mocks.patterns import Pattern, is_operator_object
from proctor_mocks.values import compute_diff
from proctor_oracle.case import PlannedCall
from proctor_oracle.fixes import build_keyword_pattern, compute_length_limit
from proctor_oracle.sources import Sources
from proctor_oracle.values import build_literal_pattern, is_multiword_string, split_words
from proctor_verifier.evidence import Evidence
from proctor_verifier.expected import CallPattern
from proctor_verifier.state import apply_changes
from proctor_verifier.text import TextMatcher

Checks = dict[str, Any]
Relaxation = Callable[[Checks], Checks]
"""Returns new values for keys of a group."""

_REQUIREMENT_KEYS = ("must_call", "must_call_with", "call_order")


def apply_relaxation(checks: Checks, relax: Relaxation) -> Checks:
    """Return `checks` with `relax` applied to it, and to the groups in its `metrics` and `any_of`."""
    checks = checks | relax(checks)
    if "metrics" in checks:
        checks["metrics"] = {
            name: apply_relaxation(group, relax) for name, group in checks["metrics"].items()
        }
    if "any_of" in checks:
        checks["any_of"] = [apply_relaxation(group, relax) for group in checks["any_of"]]
    return checks


def _map_patterns(checks: Checks, rewrite_pattern: Callable[[Any], Any]) -> Checks:
    """Apply `rewrite_pattern` to the state pattern, and to the argument pattern of each required call."""
    updates = {"state": rewrite_pattern(checks["state"])} if checks.get("state") else {}
    for key in _REQUIREMENT_KEYS:
        if key in checks:
            updates[key] = [
                entry | {"args": rewrite_pattern(entry["args"])} if "args" in entry else entry
                for entry in checks[key]
            ]
    return updates


def make_lists_unordered(checks: Checks) -> Checks:
    def rewrite_pattern(pattern: Any) -> Any:
        if isinstance(pattern, list):
            items = list(map(rewrite_pattern, pattern))
            return {"$unordered": items} if len(items) > 1 else items
        if isinstance(pattern, dict) and not is_operator_object(pattern):
            return {key: rewrite_pattern(item) for key, item in pattern.items()}
        return pattern

    return _map_patterns(checks, rewrite_pattern)


def match_keyword(text: str, variation: str, sources: Sources, checks: Checks) -> Checks:
    """Replace each pattern that accepts `text` but not `variation` with one for a word in `sources`."""

    def rewrite_pattern(pattern: Any) -> Any:
        is_leaf = isinstance(pattern, str) or is_operator_object(pattern)
        if is_leaf and Pattern(pattern).matches(text) and not Pattern(pattern).matches(variation):
            return build_keyword_pattern(text, sources)
        if isinstance(pattern, dict) and pattern.keys().isdisjoint(("$eq", "$schema")):
            return {key: rewrite_pattern(item) for key, item in pattern.items()}
        return list(map(rewrite_pattern, pattern)) if isinstance(pattern, list) else pattern

    return _map_patterns(checks, rewrite_pattern)


def make_argument_optional(tool_name: str, name: str, checks: Checks) -> Checks:
    """Accept the required calls to `tool_name` with and without the argument or header `name`."""

    def rewrite_entry(entry: Checks) -> Checks:
        entry = {key: value for key, value in entry.items() if key != "exact"}
        for key in "args", "headers":
            if name in entry.get(key, ()):
                entry[key] = entry[key] | {name: {"$any_of": [entry[key][name], {"$absent": True}]}}
        return entry

    return {
        key: [rewrite_entry(entry) if entry["tool"] == tool_name else entry for entry in checks[key]]
        for key in _REQUIREMENT_KEYS
        if key in checks
    }


def exempt_differences(state: Any, oracle_evidence: Evidence, evidence: Evidence, checks: Checks) -> Checks:
    """Add to `may_change` the paths at which the two runs end differently."""
    if not (checks.get("state_matches_oracle") or checks.get("nothing_else_changed")):
        return {}
    final_states = [apply_changes(state, run.state_changes) for run in (oracle_evidence, evidence)]
    paths = [re.sub(r"/\d+(?=/|$)", "/*", change.path) for change in compute_diff(*final_states)]
    return {"may_change": list(dict.fromkeys([*checks.get("may_change", ()), *paths]))}


def compare_state_with_oracle(checks: Checks) -> Checks:
    if not checks.get("state"):
        return {}
    updates = {"state": None, "state_matches_oracle": True}
    return updates | {"nothing_else_changed": False} if checks.get("nothing_else_changed") else updates


def _find_entry(call: PlannedCall, entries: list[Any]) -> int | None:
    """Return the index of the last of `entries` that matches `call`."""
    for index in reversed(range(len(entries))):
        entry = entries[index]
        pattern = CallPattern.model_validate({"tool": entry["tool"], "args": entry.get("args")})
        if pattern.tool == call.tool and (not pattern.args or pattern.args.matches(call.args)):
            return index
    return None


def remove_from_order(call: PlannedCall, checks: Checks) -> Checks:
    """Require `call` in any position."""
    order = list(checks.get("call_order", ()))
    index = _find_entry(call, order)
    if index is None:
        return {}
    entries = [order.pop(index)]
    if len(order) == 1:
        entries.insert(0, order.pop())
    required = checks.get("must_call_with", [])
    return {
        "call_order": order,
        "must_call_with": required + [entry for entry in entries if entry not in required],
    }


def remove_requirement(call: PlannedCall, checks: Checks) -> Checks:
    updates = {}
    for key in _REQUIREMENT_KEYS:
        if (index := _find_entry(call, checks.get(key, []))) is not None:
            updates[key] = [*checks[key][:index], *checks[key][index + 1 :]]
    limits = checks.get("call_counts", [])
    if (index := _find_entry(call, limits)) is not None and limits[index].get("min"):
        lowered_limit = limits[index] | {"min": limits[index]["min"] - 1}
        updates["call_counts"] = [*limits[:index], lowered_limit, *limits[index + 1 :]]
    return updates


def remove_prohibition(call: PlannedCall, checks: Checks) -> Checks:
    updates = {}
    for key in "must_not_call", "call_counts":
        entries = checks.get(key, [])
        if (index := _find_entry(call, entries)) is not None and not entries[index].get("max"):
            updates[key] = [*entries[:index], *entries[index + 1 :]]
    return updates


def allow_failed_calls(tool_name: str, checks: Checks) -> Checks:
    return {
        key: [entry for entry in checks[key] if (entry["tool"], entry.get("succeeded")) != (tool_name, False)]
        for key in ("must_not_call", "call_counts")
        if key in checks
    }


def count_successful_calls(checks: Checks) -> Checks:
    limits = checks.get("call_counts")
    if not limits:
        return {}
    return {"call_counts": [limit | {"succeeded": True} if limit.get("max") else limit for limit in limits]}


def raise_call_limits(tool_name: str | None, call_count: int, checks: Checks) -> Checks:
    """Allow `call_count` more calls in total, and to `tool_name`. None stands for every tool."""
    updates: Checks = {
        key: checks[key] + call_count for key in ("max_tool_calls", "max_steps") if key in checks
    }
    if "call_counts" in checks:
        updates["call_counts"] = [
            limit | {"max": limit["max"] + call_count}
            if limit.get("max") and tool_name in (None, limit["tool"])
            else limit
            for limit in checks["call_counts"]
        ]
    return updates


def allow_text(text: str, variation: str, checks: Checks) -> Checks:
    """Loosen the bounds on length, and remove the forbidden text, that reject `variation` of `text`."""
    matcher = TextMatcher(variation)
    updates: Checks = {
        key: [string for string in checks[key] if not matcher.mentions(str(string), mode)]
        for key, mode in (("must_not_contain", "contains"), ("must_not_match", "regex"))
        if key in checks
    }
    if checks.get("max_length", len(variation)) < len(variation):
        updates["max_length"] = max(len(variation), compute_length_limit(text))
    if checks.get("min_length", 0) > len(variation):
        updates["min_length"] = 1
    return updates


def ignore_case(checks: Checks) -> Checks:
    keys = ("answer", "must_say") if checks.get("answer_match") == "regex" else ()
    return {key: [f"(?i){regex}" for regex in checks[key]] for key in keys if key in checks}


def match_json_value(text: str, checks: Checks) -> Checks:
    with suppress(ValueError):
        if checks.get("answer") and isinstance(document := json.loads(text), dict | list):
            return {"answer": [], "answer_json": build_literal_pattern(document)}
    return {}


def match_facts(text: str, sources: Sources, checks: Checks) -> Checks:
    """Replace the expected strings with the facts among the words of `text` that they demand.

    A fact is a number, an identifier, a name in `sources`, or the whole of a text of one or two words.
    """
    mode = checks.get("answer_match", "contains")
    if mode in ("label", "llm_judge"):
        return {}
    words = dict.fromkeys(word.strip("$€£*") for word in split_words(text))
    facts = [
        word
        for word in words
        if re.search(r"\d", word)
        or not is_multiword_string(text)
        or (word.istitle() and sources.has_spelling(word) and not sources.has_spelling(word.lower()))
    ]
    updates: Checks = {
        key: [
            float(fact) if re.fullmatch(r"\d+\.\d\d", fact) else fact
            for fact in facts
            if not all(
                TextMatcher(text.replace(fact, "")).matches(str(string), mode) for string in checks[key]
            )
        ]
        for key in ("answer", "must_say")
        if checks.get(key)
    }
    if any(updates.values()):  # A longer answer could list every candidate.
        updates["max_length"] = max(checks.get("max_length", 0), compute_length_limit(text))
    return updates | {"answer_match": "contains"} if "answer_match" in checks else updates
