"""Formats numbers, rates and run states for the terminal and Markdown reports."""

from collections.abc import Mapping
from datetime import datetime

from proctor.results.causes import FailureGroup
from proctor.results.metrics import OTHER_LABEL, ConfusionMatrix
from proctor.results.outcomes import Rates
from proctor.results.schema import STATUSES, RunRecord, Status
from proctor.results.statistics import Interval
from proctor.results.summary import AgentSummary, Summary
from proctor.utils.phrases import format_count

VERDICT_BY_EXIT_CODE = {0: "Passed", 1: "Failed", 3: "Not fully graded"}
PARTIAL_RUN_NOTICE = "A filter or a shard excluded some tasks; these results do not cover them."
SUSPECT_TASKS_LABEL = "Suspect, because every agent fails in the same way"
MAX_MATRIX_LABELS = 12
RATE_HEADERS = ("Passed", "Pass rate", "95% interval", "Of all", "Cost", "p50", "p95")


def format_percent(fraction: float | None) -> str:
    """Format `fraction` as a percentage, never rounding up to 100% or down to 0%."""
    if fraction is None:
        return "-"
    if fraction in (0, 1):
        return f"{fraction:.0%}"
    return f"{min(max(fraction, 0.001), 0.999):.1%}"


def format_interval(interval: Interval | None) -> str:
    return " to ".join(map(format_percent, interval)) if interval else "-"


def format_cost(cost_usd: float | None) -> str:
    if cost_usd is None:
        return "-"
    return f"${cost_usd:,.2f}" if cost_usd >= 1 else f"${cost_usd:.4f}"


def format_duration(duration_ms: float | None) -> str:
    if duration_ms is None:
        return "-"
    if duration_ms < 999.5:
        return f"{duration_ms:.0f}ms"
    if duration_ms < 120_000:
        return f"{duration_ms / 1000:.1f}s"
    return f"{duration_ms / 60_000:,.1f}min"


def format_timestamp(timestamp: datetime) -> str:
    """Format `timestamp` in the local time zone, to the minute."""
    return f"{timestamp.astimezone():%Y-%m-%d %H:%M}"


def format_single_line(text: str, max_chars: int = 300) -> str:
    """Collapse the whitespace of `text` to single spaces, and truncate it to `max_chars`."""
    line = " ".join(text[: 4 * max_chars].split())
    return line if len(line) <= max_chars else f"{line[: max_chars - 3]}..."


def format_status_counts(counts: Mapping[Status, int]) -> str:
    """Format the nonzero `counts`, as in "3 passed, 1 failed"."""
    return ", ".join(f"{counts[status]:,} {status}" for status in STATUSES if counts.get(status))


def describe_incomplete_run(record: RunRecord) -> str | None:
    """Return the phrase that completes "The run ...", or None if the run finished normally."""
    if record.stopped == "interrupted":
        return "was interrupted"
    if record.stopped:
        return record.stopped
    return None if record.finished_at else "has not finished"


def list_agent_notices(agent: AgentSummary) -> list[str]:
    """Return the facts that every summary states beside the rates of `agent`, as sentences."""
    notices = []
    if confirmations := [trial for outcome in agent.outcomes for trial in outcome.confirmations]:
        cost_usd = sum(trial.cost_usd or 0 for trial in confirmations)
        cost_label = f" ({format_cost(cost_usd)})" if cost_usd else ""
        cleared_count = sum(flip.is_cleared for flip in agent.flips)
        notices.append(
            f"{format_count(len(confirmations), 'extra attempt')}{cost_label} cleared {cleared_count:,} of "
            f"{format_count(len(agent.flips), 'flipped task')} as noise. The rates exclude extra attempts."
        )
    if agent.tolerated_failures:
        notices.append(f"The gate tolerates {format_count(len(agent.tolerated_failures), 'failed task')}.")
    if check_count := agent.rates.checks_not_run:
        notices.append(
            f"{format_count(check_count, 'optional judge check')} did not run; pass --judge-model."
        )
    if error_count := agent.rates.resumed_errors:
        notices.append(f"--resume replaced {format_count(error_count, 'earlier error')}.")
    return notices


def format_rate_cells(rates: Rates) -> list[str]:
    """Return one table cell for each of `RATE_HEADERS`."""
    return [
        f"{rates.counts['passed']:,}/{rates.graded:,}",
        format_percent(rates.pass_rate),
        format_interval(rates.interval),
        f"{format_percent(rates.pass_rate_of_all)} of {rates.tasks:,}",
        _format_total_cost(rates),
        format_duration(rates.latency_p50_ms),
        format_duration(rates.latency_p95_ms),
    ]


def _format_total_cost(rates: Rates) -> str:
    """Format the total cost, with "?" for the cost of any unpriced trials."""
    if not rates.unpriced_trials:
        return format_cost(rates.cost_usd)
    return "?" if rates.cost_usd is None else f"{format_cost(rates.cost_usd)}+?"


def list_metric_tables(agent: AgentSummary) -> list[list[list[str]]]:
    """Return the table of the metrics of `agent` and each confusion matrix, with their header rows."""
    tables = []
    if agent.rates.metrics:
        rows = [["Metric", "Mean", "95% interval", "Tasks"]]
        for suite, rates in agent.by_suite.items():
            for name, rate in rates.metrics.items():
                mean = format_percent(rate.mean) if rate.interval else f"{rate.mean:,.4g}"
                label = f"{suite}: {name}" if len(agent.by_suite) > 1 else name
                rows.append([label, mean, format_interval(rate.interval), f"{rate.tasks:,}"])
        tables.append(rows)
    for suite, matrix in agent.confusion_matrices.items():
        tables.append(_format_confusion_rows(suite, matrix))
    return [table for table in tables if len(table) > 1]


def _format_confusion_rows(suite: str, matrix: ConfusionMatrix) -> list[list[str]]:
    """Return the whole `matrix` or, if it has too many labels for a table, its most frequent errors."""
    if len(matrix.labels) > MAX_MATRIX_LABELS:
        errors = [
            (count, expected, stated)
            for expected, row in matrix.counts.items()
            for stated, count in row.items()
            if stated != expected
        ]
        errors.sort(key=lambda error: -error[0])
        rows = [[expected, stated, f"{count:,}"] for count, expected, stated in errors[:MAX_MATRIX_LABELS]]
        return [[f"{suite}: expected", "Answered", "Trials"], *rows]
    columns = [*matrix.labels, OTHER_LABEL]
    rows = [
        [label, *(f"{row.get(column, 0):,}" for column in columns)] for label, row in matrix.counts.items()
    ]
    return [[f"{suite}: expected / answered", *columns], *rows]


def format_pass_at_k_rows(rates: Rates) -> list[list[str]]:
    """Return the pass@k table with its header row, or no rows if each task had one trial."""
    estimates = rates.at_k
    if len(estimates) < 2:
        return []
    rows = [
        ["k", *(str(estimate.k) for estimate in estimates)],
        ["pass@k", *(format_percent(estimate.pass_at) for estimate in estimates)],
        ["pass^k", *(format_percent(estimate.pass_all) for estimate in estimates)],
    ]
    if estimates[0].tasks != estimates[-1].tasks:
        rows.append(["tasks", *(f"{estimate.tasks:,}" for estimate in estimates)])
    return rows


def has_shared_cause(summary: Summary) -> bool:
    """Return whether the groups of failures add to the list of tasks: a cause spans tasks or agents."""
    return bool(summary.suspect_tasks) or any(len(group.task_keys) > 1 for group in summary.failure_groups)


def describe_failure_group(group: FailureGroup) -> str:
    return f"{format_count(len(group.trials), 'trial')} of {format_count(len(group.task_keys), 'task')}"
