"""Groups the trials that did not pass by cause, and finds the tasks that every agent fails in the same way.

A failed trial's cause is its first failed check. Checks are ordered from calls to state to answer, so the
later ones usually follow from it.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from proctor.results.outcomes import TaskOutcome
from proctor.results.schema import Status, TrialResult
from proctor_mocks.values import parse_json_pointer
from proctor_verifier.evidence import Check, Difference, summarize_items

_MAX_TEMPLATE_CHARS = 120
_TEMPLATE_BY_KIND = {
    "missing": "missing {}",
    "wrong": "wrong {}",
    "unexpected": "unexpected {}",
    "not_called": "missing call to {}",
    "call_failed": "the call failed with {}",
    "too_early": "{} was called too early",
    "test_failed": "{} failed",
}
# The number of a repeated name, a test's parameters, and an expected string, which is particular to one task.
_NAME_SUFFIX_PATTERN = r"(?s) #\d+$|\[.*\]$|(?<=\banswer): .*|(?<=\bmust_say): .*"
_VARIABLE_TEXT_PATTERN = r"""(?<!\w)(?:"[^"]*"|'[^']*')|[\w./-]*[\d/](?:[\w./-]*\w)?"""


class Cause(NamedTuple):
    status: Status
    source: str
    """The name of the check, or "agent" or "error" if no check is at fault."""
    difference: str
    """Empty if the check has no typed difference."""

    def __str__(self) -> str:
        return f"{self.source}: {self.difference}" if self.difference else self.source


@dataclass(frozen=True)
class FailureGroup:
    cause: Cause
    trials: list[TrialResult]

    @property
    def task_keys(self) -> list[str]:
        return list(dict.fromkeys(f"{trial.suite}/{trial.task}" for trial in self.trials))

    @property
    def trial_count_by_agent(self) -> dict[str, int]:
        return Counter(trial.agent for trial in self.trials)

    @property
    def example(self) -> str:
        """The message of the first trial."""
        return get_failure_message(self.trials[0])


def group_failures(outcomes: Iterable[TaskOutcome]) -> list[FailureGroup]:
    """Put each failed or errored trial of `outcomes` in one group. The largest group is first."""
    trials_by_key: dict[Cause | str, list[TrialResult]] = defaultdict(list)
    for outcome in outcomes:
        for trial in outcome.trials:
            if trial.status == "failed":
                trials_by_key[find_cause(trial)].append(trial)
            elif trial.status == "error":
                trials_by_key[trial.error_origin or find_cause(trial)].append(trial)
    groups = [FailureGroup(find_cause(trials[0]), trials) for trials in trials_by_key.values()]
    return sorted(groups, key=lambda group: (-len(group.trials), group.cause))


def find_suspect_tasks(outcomes_by_agent: Sequence[Sequence[TaskOutcome]]) -> list[str]:
    """Return the tasks on which all graded trials, of two or more agents, have the same failures."""
    if len(outcomes_by_agent) < 2:
        return []
    task_keys = []
    for outcomes in zip(*outcomes_by_agent, strict=True):
        if any(outcome.passes or not outcome.graded for outcome in outcomes):
            continue
        signatures = {
            (
                find_cause(trial),
                *((check.name, *check.differences) for check in trial.checks if not check.passed),
            )
            for outcome in outcomes
            for trial in outcome.trials + outcome.confirmations
            if trial.reward is not None
        }
        if len(signatures) == 1:
            task_keys.append(outcomes[0].task.key)
    return task_keys


def find_cause(trial: TrialResult) -> Cause:
    """Return why `trial` did not pass, without the values that are particular to it."""
    check = _find_failed_check(trial)
    if trial.reason or not check:
        source = "error" if trial.status == "error" else "agent"
        return Cause(trial.status, source, _mask_variable_text(trial.reason or ""))
    descriptions = dict.fromkeys(map(_describe_difference, check.differences))
    difference = summarize_items(sorted(descriptions)) or _infer_difference(check)
    return Cause(trial.status, re.sub(_NAME_SUFFIX_PATTERN, "", check.name), difference)


def get_failure_message(trial: TrialResult) -> str:
    """Return the message behind the cause of `trial`, with its values."""
    check = _find_failed_check(trial)
    return trial.reason or (check.detail if check else "")


def _find_failed_check(trial: TrialResult) -> Check | None:
    return next((check for check in trial.checks if not check.passed), None)


def _describe_difference(difference: Difference) -> str:
    subject = difference.subject
    if difference.kind == "test_failed":
        subject = re.sub(_NAME_SUFFIX_PATTERN, "", subject)
    elif subject.startswith("/"):
        subject = _generalize_pointer(subject)
    return _TEMPLATE_BY_KIND[difference.kind].format(subject or "value")


def _generalize_pointer(pointer: str) -> str:
    """Replace the keys that may identify a record with "*": /orders/W1/status becomes orders.*.status."""
    first_key, *keys = parse_json_pointer(pointer)
    segments = ["*" if first_key.isdecimal() else first_key]
    for index, key in enumerate(keys, 1):
        is_field = index == len(keys) and re.fullmatch(r"[^\W\d]+", key)
        segments.append(key if is_field else "*")
    return ".".join(segments)


def _infer_difference(check: Check) -> str:
    """Describe a check with no `differences`, such as one from before version 0.3.0, by its other fields."""
    key, _, subject = re.sub(_NAME_SUFFIX_PATTERN, "", check.name).partition(": ")
    if key in ("must_call", "must_call_with"):
        return "no call matches" if check.calls else _describe_difference(Difference("not_called", subject))
    if check.actual is None:
        return ""
    if key == "no_unexpected_writes":
        return _describe_difference(Difference("unexpected", check.actual.partition(" ")[0]))
    if key == "file" and check.actual == "no file":
        return "missing"
    if not check.actual.strip():
        return "empty"
    return "wrong content" if key in ("answer", "answer_json", "file") else ""


def _mask_variable_text(message: str) -> str:
    """Return the first line of `message`, with each quoted string, path, number and id replaced by "…"."""
    first_line = message[: 4 * _MAX_TEMPLATE_CHARS].partition("\n")[0]
    return re.sub(_VARIABLE_TEXT_PATTERN, "…", first_line)[:_MAX_TEMPLATE_CHARS]
