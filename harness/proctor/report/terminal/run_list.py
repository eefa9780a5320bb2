"""Prints the table of stored runs."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from proctor.errors import UsageError
from proctor.report.formatting import (
    VERDICT_BY_EXIT_CODE,
    format_duration,
    format_percent,
    format_single_line,
    format_timestamp,
)
from proctor.report.summary_json import render_summary_json
from proctor.report.terminal import print_table, print_warning
from proctor.results.schema import RunRecord
from proctor.results.store import Run, RunStore, read_start_time


class _AgentTaskCounts(NamedTuple):
    agent_name: str
    passed_count: int
    graded_count: int


def print_run_list(run_directories: Sequence[Path], suite: str | None, max_run_count: int) -> int:
    """Print the newest `max_run_count` runs, only those of `suite` if given. Return the number printed."""
    rows = [["Run", "Started", "Agent", "Suites", "Result", "Passed", "Pass rate", "Duration"]]
    run_count = 0
    for run_directory in sorted(run_directories, key=read_start_time, reverse=True):
        if run_count == max_run_count:
            break
        try:
            record = RunStore(run_directory).load_current_record()
            if suite and suite not in record.thresholds:
                continue
            exit_code, agent_counts = _load_run_totals(run_directory, record, suite)
        except UsageError as error:
            print_warning(str(error))
            continue
        run_count += 1
        rows += [_format_run_row(run_directory, record, suite, exit_code, counts) for counts in agent_counts]
    if run_count:
        print_table(rows, text_column_count=5)
    return run_count


def _format_run_row(
    run_directory: Path, record: RunRecord, suite: str | None, exit_code: int, counts: _AgentTaskCounts
) -> list[str]:
    suite_names = [suite] if suite else list(record.thresholds)
    suite_labels = [
        f"{name} v{record.versions[name]}" if name in record.versions else name for name in suite_names
    ]
    if record.finished_at:
        state = record.stopped or VERDICT_BY_EXIT_CODE[exit_code].lower()
        duration_ms = (record.finished_at - record.started_at).total_seconds() * 1000
    else:
        state = record.stopped or "running"
        duration_ms = None
    return [
        str(run_directory),
        format_timestamp(record.started_at),
        counts.agent_name,
        format_single_line(", ".join(suite_labels), 40),
        state,
        f"{counts.passed_count:,}/{counts.graded_count:,}",
        format_percent(counts.passed_count / counts.graded_count if counts.graded_count else None),
        format_duration(duration_ms),
    ]


def _load_run_totals(
    run_directory: Path, record: RunRecord, suite: str | None
) -> tuple[int, list[_AgentTaskCounts]]:
    """Return the exit code and each agent's task counts, from `summary.json` or else from every trial."""
    if record.finished_at:
        with suppress(OSError, ValueError, LookupError, TypeError):
            return _extract_run_totals(json.loads((run_directory / "summary.json").read_bytes()), suite)
    return _extract_run_totals(json.loads(render_summary_json(Run.open(run_directory))), suite)


def _extract_run_totals(summary: Any, suite: str | None) -> tuple[int, list[_AgentTaskCounts]]:
    agent_counts = []
    for agent in summary["agents"]:
        rates = agent["by_suite"][suite] if suite else agent["rates"]
        agent_counts.append(_AgentTaskCounts(agent["name"], rates["counts"]["passed"], rates["graded"]))
    return summary["exit_code"], agent_counts
