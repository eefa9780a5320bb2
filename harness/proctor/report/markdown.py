"""Renders a run as Markdown, sized for a pull request comment."""

import re
from collections.abc import Iterator, Sequence

from proctor.report.formatting import (
    PARTIAL_RUN_NOTICE,
    RATE_HEADERS,
    SUSPECT_TASKS_LABEL,
    VERDICT_BY_EXIT_CODE,
    describe_failure_group,
    describe_incomplete_run,
    format_pass_at_k_rows,
    format_rate_cells,
    format_single_line,
    format_status_counts,
    has_shared_cause,
    list_agent_notices,
    list_metric_tables,
)
from proctor.report.reviews import describe_reviews, format_reviews, format_verdict
from proctor.results.comparison import Comparison
from proctor.results.outcomes import TaskOutcome
from proctor.results.store import Run
from proctor.results.summary import AgentSummary, Summary
from proctor.utils.escaping import escape_for_terminal
from proctor.utils.phrases import format_name_list

MAX_COMMENT_BYTES = 60_000
"""GitHub limits a comment to 65,536 characters."""
MAX_LIST_ITEMS = 20
MAX_REASONS_PER_TASK = 3


def format_code_span(text: str, max_chars: int = 300) -> str:
    """Wrap untrusted `text` in a code span, so that it cannot render as a link, image, HTML or mention."""
    content = escape_for_terminal(format_single_line(text, max_chars)) or "-"
    if "`" not in content:
        return f"`{content}`"
    delimiter = "`" * (max(map(len, re.findall("`+", content))) + 1)
    return f"{delimiter} {content} {delimiter}"


def render_markdown(run: Run) -> str:
    """Return the summary of `run`, truncated to about MAX_COMMENT_BYTES."""
    content = "\n".join(_render_run(run)).encode()
    if len(content) > MAX_COMMENT_BYTES:
        # Truncate at a line boundary: the content of an unclosed code span would render as Markdown.
        content = content[:MAX_COMMENT_BYTES].rpartition(b"\n")[0] + b"\n\nTruncated. See the full report."
    return content.decode() + "\n"


def _render_run(run: Run) -> Iterator[str]:
    record = run.record
    agents = run.summary.agents
    yield f"## Proctor: {VERDICT_BY_EXIT_CODE[run.summary.exit_code].lower()}\n"
    incomplete_state = describe_incomplete_run(record)
    notice = f" **The run {incomplete_state}.**" if incomplete_state else ""
    yield f"Run {format_code_span(record.id)}, seed {record.seed}.{notice}\n"
    if record.partial:
        yield f"{PARTIAL_RUN_NOTICE}\n"
    rows = [[format_code_span(agent.name), *format_rate_cells(agent.rates)] for agent in agents]
    yield from _render_table([["Agent", *RATE_HEADERS], *rows])
    if has_shared_cause(run.summary):
        yield from _render_failure_groups(run.summary)
    for agent in agents:
        yield from _render_agent(agent, record.baseline.run if record.baseline else "")
    yield from _render_reviews(run)


def _render_failure_groups(summary: Summary) -> Iterator[str]:
    yield "### Failures by cause\n"
    items = [
        f"{format_code_span(str(group.cause))}: {describe_failure_group(group)}, "
        f"such as {format_code_span(group.task_keys[0])}"
        for group in summary.failure_groups[:MAX_LIST_ITEMS]
    ]
    yield from _render_list(items, len(summary.failure_groups))
    if summary.suspect_tasks:
        task_keys = format_name_list([format_code_span(key) for key in summary.suspect_tasks], MAX_LIST_ITEMS)
        yield f"{SUSPECT_TASKS_LABEL}: {task_keys}\n"


def _render_reviews(run: Run) -> Iterator[str]:
    if not run.reviewed_trials:
        return
    yield "### Reviews\n"
    for sentence in describe_reviews(run):
        yield f"{sentence}\n"
    items = []
    for trial in run.reviewed_trials[:MAX_LIST_ITEMS]:
        result = trial.result
        heading = (
            f"{format_code_span(f'{result.suite}/{result.task}')}, {format_code_span(result.agent)}, "
            f"attempt {result.attempt}: {result.status}. Verdict: {format_verdict(trial) or 'none'}"
        )
        items.append("\n  - ".join([heading, *map(format_code_span, format_reviews(trial))]))
    yield from _render_list(items, len(run.reviewed_trials))


def _render_agent(agent: AgentSummary, baseline_run_id: str) -> Iterator[str]:
    yield f"### {format_code_span(agent.name)}: {format_status_counts(agent.rates.counts)}\n"
    violation_items = [
        f"**{violation.threshold}** of {format_code_span(violation.suite)}: "
        f"{format_code_span(violation.detail)}"
        for violation in agent.breaches
    ]
    yield from _render_list(violation_items)
    if notices := list_agent_notices(agent):
        yield f"{' '.join(notices)}\n"
    if agent.comparison:
        yield from _render_comparison(agent.comparison, baseline_run_id)
    failures = [outcome for outcome in agent.sort_outcomes_by_severity() if outcome.status != "passed"]
    if failures:
        yield "#### Tasks that did not pass\n"
        failure_items = [_format_failure(agent, outcome) for outcome in failures[:MAX_LIST_ITEMS]]
        yield from _render_list(failure_items, len(failures))
    if pass_at_k_rows := format_pass_at_k_rows(agent.rates):
        yield from _render_table(pass_at_k_rows)
    for rows in list_metric_tables(agent):
        yield from _render_table([[format_code_span(cell) for cell in row] for row in rows])
    yield from _render_breakdown(agent)


def _render_comparison(comparison: Comparison, baseline_run_id: str) -> Iterator[str]:
    yield f"Against {format_code_span(baseline_run_id)}: {comparison.mark_summary}. {comparison.verdict}\n"
    items = []
    for mark, task_keys in comparison.tasks_by_mark.items():
        code_spans = [format_code_span(task_key) for task_key in task_keys]
        items.append(f"{mark.title()}: {format_name_list(code_spans, MAX_LIST_ITEMS)}")
    yield from _render_list(items)


def _format_failure(agent: AgentSummary, outcome: TaskOutcome) -> str:
    """Return a list item for `outcome`, with its failure reasons as a nested list."""
    details: list[str] = [outcome.status]
    if mark_description := agent.describe_mark(outcome):
        details.append(mark_description)
    if outcome.task.attempts > 1:
        details.append(f"{outcome.passes} of {outcome.task.attempts} passed")
    reasons = map(format_code_span, outcome.why[:MAX_REASONS_PER_TASK])
    return "\n  - ".join([f"{format_code_span(outcome.task.key)} {', '.join(details)}", *reasons])


def _render_breakdown(agent: AgentSummary) -> Iterator[str]:
    """Yield a collapsed table of the rates by suite, tag and difficulty."""
    rows = [
        [f"{dimension} {format_code_span(group_name, 60)}", *format_rate_cells(rates)]
        for dimension, group_name, rates in agent.iter_group_rates(MAX_LIST_ITEMS)
    ]
    if rows:
        yield "<details><summary>Breakdown</summary>\n"
        yield from _render_table([["Group", *RATE_HEADERS], *rows])
        yield "</details>\n"


def _render_list(items: Sequence[str], total_count: int | None = None) -> Iterator[str]:
    """Yield up to MAX_LIST_ITEMS bullets. Pass `total_count` if `items` is already truncated."""
    if not items:
        return
    for item in items[:MAX_LIST_ITEMS]:
        yield f"- {item}"
    omitted_count = (total_count or len(items)) - MAX_LIST_ITEMS
    if omitted_count > 0:
        yield f"- and {omitted_count:,} more"
    yield ""


def _render_table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield a table whose header is the first of `rows`. All columns but the first are right-aligned."""
    header, *body = rows
    alignments = ["---"] + ["--:"] * (len(header) - 1)
    for row in [header, alignments, *body]:
        # A pipe ends a cell even inside a code span, and renderers disagree on escaped pipes.
        yield f"| {' | '.join(cell.replace('|', '¦') for cell in row)} |"
    yield ""
