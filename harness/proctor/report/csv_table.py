"""Renders a run as CSV."""

import csv
import io
import re

from proctor.report.formatting import format_single_line
from proctor.report.reviews import format_reviews
from proctor.results.reviews import TrialReviews
from proctor.results.store import Run
from proctor.utils.escaping import escape_for_terminal

# In a spreadsheet that uses `;` as the delimiter, a cell can also start after a semicolon.
_FORMULA_START_PATTERN = re.compile(r'(^|;)(?=[ "]*[-=+@－＝＋＠])')
_MAX_CELL_CHARS = 1000
_TRIAL_COLUMNS = (
    "agent",
    "suite",
    "task",
    "attempt",
    "status",
    "reward",
    "duration_ms",
    "latency_ms",
    "tool_calls",
    "input_tokens",
    "output_tokens",
    "cost_usd",
)


def render_csv(run: Run) -> str:
    """Return CSV with a header row and one row for each trial."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    detail_columns = ["outcome", "mark", "difficulty", "tags", "why", "not_run", "resumed_errors"]
    writer.writerow([*_TRIAL_COLUMNS, *detail_columns, "review_verdict", "disputed", "reviews"])
    for agent in run.summary.agents:
        for outcome in agent.outcomes:
            task = outcome.task
            task_cells = [outcome.status, agent.get_mark(outcome), task.difficulty, ", ".join(task.tags)]
            for trial in outcome.trials:
                trial_cells = [getattr(trial, column) for column in _TRIAL_COLUMNS]
                error_count = sum(error.attempt == trial.attempt for error in outcome.resumed_errors)
                detail_cells = ["; ".join(trial.why), "; ".join(trial.not_run), error_count]
                review_cells = _list_review_cells(run.review_log.get_reviews(trial))
                writer.writerow(map(_escape_cell, [*trial_cells, *task_cells, *detail_cells, *review_cells]))
    return buffer.getvalue()


def _list_review_cells(trial: TrialReviews) -> list[object]:
    return [
        trial.verdict,
        int(trial.is_disputed) if trial.verdict else None,
        "; ".join(format_reviews(trial)),
    ]


def _escape_cell(value: object) -> object:
    """Reduce a string `value` to one printable line that a spreadsheet does not evaluate as a formula."""
    if not isinstance(value, str):
        return value
    line = escape_for_terminal(format_single_line(value, _MAX_CELL_CHARS))
    return _FORMULA_START_PATTERN.sub(r"\1'", line)
