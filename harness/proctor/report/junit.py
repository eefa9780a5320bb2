"""Renders a run as JUnit XML."""

from collections import defaultdict
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from proctor.report.formatting import format_single_line
from proctor.report.reviews import format_reviews
from proctor.results.outcomes import Rates, TaskOutcome
from proctor.results.reviews import ReviewLog, TrialReviews
from proctor.results.store import Run
from proctor.results.summary import AgentSummary
from proctor.results.thresholds import EXIT_CODE_UNGRADED
from proctor.utils.escaping import escape_for_terminal

_TAG_BY_STATUS = {"failed": "failure", "error": "error", "cancelled": "error", "skipped": "skipped"}
_TASK_RATE_THRESHOLDS = ("pass_rate", "max_score_drop", "max_error_rate")
_MAX_LISTED_TRIALS = 10
_MAX_DETAIL_CHARS = 10_000


def render_junit(run: Run) -> str:
    """Return JUnit XML with a `testsuite` for each agent and suite, and a `testcase` for each task."""
    root = Element("testsuites", name="proctor")
    timestamp = f"{run.record.started_at:%Y-%m-%dT%H:%M:%S}"
    for agent in run.summary.agents:
        name_prefix = f"{agent.name}." if len(run.summary.agents) > 1 else ""
        for suite, test_cases in _build_test_cases_by_suite(agent, name_prefix, run.review_log).items():
            suite_name = escape_for_terminal(name_prefix + suite)
            test_suite = SubElement(root, "testsuite", name=suite_name, timestamp=timestamp)
            if suite in agent.by_suite:
                _add_properties(test_suite, agent.by_suite[suite])
            test_suite.extend(test_cases)
            _set_totals(test_suite)
            test_suite.set("skipped", _count_descendants(test_suite, "skipped"))
    _set_totals(root)
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, "unicode")}\n'


def _build_test_cases_by_suite(
    agent: AgentSummary, name_prefix: str, review_log: ReviewLog
) -> dict[str, list[Element]]:
    """Build a `testcase` for each task, and for each threshold violation that no failed task represents."""
    test_cases_by_suite = defaultdict(list)
    for outcome in agent.outcomes:
        class_name = escape_for_terminal(name_prefix + outcome.task.suite)
        is_tolerated = outcome.task.key in agent.tolerated_failures
        test_case = _build_task_test_case(outcome, class_name, is_tolerated)
        _add_reviews(test_case, review_log.list_reviewed_trials(outcome.trials))
        test_cases_by_suite[outcome.task.suite].append(test_case)
    for violation in agent.breaches:
        test_cases = test_cases_by_suite[violation.suite]
        tag = "error" if violation.exit_code == EXIT_CODE_UNGRADED else "failure"
        # CI services count a skipped test as passed, and a failed task explains only some violations.
        is_represented = any(test_case.find(tag) is not None for test_case in test_cases)
        if not (is_represented and (violation.tasks or violation.threshold in _TASK_RATE_THRESHOLDS)):
            class_name = escape_for_terminal(name_prefix + violation.suite)
            test_case = Element("testcase", name=violation.threshold, classname=class_name)
            SubElement(test_case, tag, message=escape_for_terminal(violation.detail), type="threshold")
            test_cases.append(test_case)
    return test_cases_by_suite


def _build_task_test_case(outcome: TaskOutcome, class_name: str, is_tolerated: bool) -> Element:
    """A failure that `is_tolerated` by the gate is `skipped`, so that the CI service does not fail on it."""
    duration_sec = sum(trial.duration_ms for trial in outcome.trials) / 1000
    name = escape_for_terminal(outcome.task.id)
    test_case = Element("testcase", name=name, classname=class_name, time=f"{duration_sec:.3f}")
    if tag := _TAG_BY_STATUS.get(outcome.status):
        message = escape_for_terminal(format_single_line("; ".join(outcome.why)))
        if is_tolerated:
            tag, message = "skipped", f"failed, which the gate tolerates: {message}"
        trial_details = [
            "\n".join([f"attempt {trial.attempt} {trial.status}", *trial.why])
            for trial in outcome.trials[:_MAX_LISTED_TRIALS]
        ]
        status_element = SubElement(test_case, tag, message=message)
        status_element.text = escape_for_terminal("\n\n".join(trial_details)[:_MAX_DETAIL_CHARS])
    return test_case


def _add_reviews(test_case: Element, trials: list[TrialReviews]) -> None:
    """Add the reviews of `trials` as the output of `test_case`, which leaves its status unchanged."""
    lines = [
        f"attempt {trial.result.attempt} reviewed by {format_single_line(review, _MAX_DETAIL_CHARS)}"
        for trial in trials
        for review in format_reviews(trial)
    ]
    if lines:
        SubElement(test_case, "system-out").text = escape_for_terminal("\n".join(lines)[:_MAX_DETAIL_CHARS])


def _add_properties(test_suite: Element, rates: Rates) -> None:
    """Add the counts that no test case shows, unless all are 0."""
    counts = {"checks_not_run": rates.checks_not_run, "resumed_errors": rates.resumed_errors}
    if any(counts.values()):
        properties = SubElement(test_suite, "properties")
        for name, count in counts.items():
            SubElement(properties, "property", name=name, value=str(count))


def _set_totals(element: Element) -> None:
    """Set the `tests`, `failures`, `errors` and `time` attributes of `element` from its test cases."""
    element.set("tests", _count_descendants(element, "testcase"))
    element.set("failures", _count_descendants(element, "failure"))
    element.set("errors", _count_descendants(element, "error"))
    duration_sec = sum(float(test_case.get("time", 0)) for test_case in element.iter("testcase"))
    element.set("time", f"{duration_sec:.3f}")


def _count_descendants(element: Element, tag: str) -> str:
    """Return the number of `tag` elements below `element`, as an attribute value."""
    return str(len(list(element.iter(tag))))
