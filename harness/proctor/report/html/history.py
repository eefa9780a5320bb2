"""Groups stored runs into time series, one for each suite and agent."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from proctor.errors import ProctorError, UsageError
from proctor.report.summary_json import render_summary_json
from proctor.results.comparison import Comparison, build_baseline, compare_outcomes
from proctor.results.outcomes import TaskOutcome
from proctor.results.schema import Baseline, BaselineEntry, TaskRecord
from proctor.results.store import Run, RunStore, find_run_directories, is_unfinished
from proctor.tasks import loader

MAX_SERIES_RUNS = 30
ALL_AGENTS = ""
"""The agent name of the series that combines all runs of a suite."""
_PLACEHOLDER_AGENT = "series"
"""The agent name of every outcome in a series, so that the results of different agents are compared."""


@dataclass(frozen=True)
class SeriesEntry:
    """One agent's results for one suite in one run, from `summary.json`."""

    run: dict[str, Any]
    rates: dict[str, Any]
    tasks: list[dict[str, Any]]


class RunHistory:
    """A snapshot of the runs under `root_directories`. Later runs and task edits are not reflected."""

    def __init__(self, root_directories: Sequence[Path]) -> None:
        self.directory_by_run_key = {
            _compute_run_key(run_directory): run_directory
            for root in root_directories
            for run_directory in find_run_directories(root)
        }
        self._load_errors: list[str] = []
        self._runs: list[dict[str, Any]] = []
        self._entries_by_suite: dict[str, list[SeriesEntry]] = defaultdict(list)
        for run_key, run_directory in self.directory_by_run_key.items():
            try:
                self._add_run(run_key, run_directory)
            except (ProctorError, OSError) as error:
                self._load_errors.append(str(error))
            except (ValueError, LookupError, TypeError):
                summary_path = run_directory / "summary.json"
                self._load_errors.append(
                    f"{summary_path} is corrupt; delete it to load the run from its trials"
                )
        self._runs.sort(key=lambda run: run["started_at"], reverse=True)
        for entries in self._entries_by_suite.values():
            entries.sort(key=lambda entry: entry.run["started_at"])
        self._entries_by_series = self._group_into_series()
        self.get_suite_series = cache(self._build_suite_series)
        self._get_current_digests = cache(self._load_current_digests)

    def _add_run(self, run_key: str, run_directory: Path) -> None:
        summary = _load_summary(run_directory)
        run = {"key": run_key, "directory": str(run_directory)}
        run |= {
            field: summary[field] for field in ("id", "started_at", "finished_at", "stopped", "exit_code")
        }
        self._runs.append(run | {"agents": [[agent["name"], agent["rates"]] for agent in summary["agents"]]})
        for agent in summary["agents"]:
            entry_by_suite = {
                suite: SeriesEntry(run | {"agent": agent["name"]}, rates, [])
                for suite, rates in agent["by_suite"].items()
            }
            for task in agent["tasks"]:
                entry_by_suite[task["suite"]].tasks.append(task)
            for suite, entry in entry_by_suite.items():
                self._entries_by_suite[suite].append(entry)

    def _group_into_series(self) -> dict[tuple[str, str], list[SeriesEntry]]:
        """Return the entries by (suite, agent)."""
        entries_by_series: dict[tuple[str, str], list[SeriesEntry]] = defaultdict(list)
        for suite, entries in self._entries_by_suite.items():
            for entry in entries:
                entries_by_series[suite, entry.run["agent"]].append(entry)
            # If each run has one agent, as when one model replaces another, the runs also form one series.
            agent_names = {entry.run["agent"] for entry in entries}
            run_keys = {entry.run["key"] for entry in entries}
            if len(agent_names) > 1 and len(run_keys) == len(entries):
                entries_by_series[suite, ALL_AGENTS] = entries
        return entries_by_series

    def build_page_data(self) -> dict[str, Any]:
        """Return the data of the history page: a summary of each series, and all runs."""
        series = [
            {
                "suite": suite,
                "agent": agent,
                "run_count": len(entries),
                "latest_run": entries[-1].run,
                "rates": entries[-1].rates,
                "trend": [entry.rates["pass_rate"] for entry in entries[-MAX_SERIES_RUNS:]],
            }
            for (suite, agent), entries in sorted(self._entries_by_series.items())
        ]
        return {"kind": "history", "series": series, "runs": self._runs, "load_errors": self._load_errors}

    def _build_suite_series(self, suite: str, agent: str) -> dict[str, Any]:
        entries = self._entries_by_series.get((suite, agent))
        if not entries:
            raise UsageError(f"No run of suite {suite!r} with agent {agent!r} was found.")
        return self._build_series(suite, entries)

    def build_task_series(self, task: TaskRecord, agent: str, run_key: str) -> dict[str, Any] | None:
        """Return the recent results of `task`, or the results up to `run_key` if that run is older.

        Return None if the series has no run with `run_key`.
        """
        entries = self._entries_by_series.get((task.suite, ALL_AGENTS))
        if not entries:
            entries = self._entries_by_series.get((task.suite, agent), [])
        run_keys = [entry.run["key"] for entry in entries]
        if run_key not in run_keys:
            return None
        if run_key not in run_keys[-MAX_SERIES_RUNS:]:
            entries = entries[: run_keys.index(run_key) + 1]
        task_entries = [
            replace(entry, tasks=[result for result in entry.tasks if result["task"] == task.id])
            for entry in _select_recent_entries(entries)
        ]
        series = self._build_series(task.suite, task_entries)
        return {"run_key": run_key, "runs": series["runs"], "cells": series["tasks"][task.key]}

    def _build_series(self, suite: str, entries: list[SeriesEntry]) -> dict[str, Any]:
        """Return the last MAX_SERIES_RUNS runs of `entries`, and one cell for each task in each run."""
        entries = _select_recent_entries(entries)
        current_digests = self._get_current_digests(suite)
        get_task_record = cache(partial(_build_task_stub, suite))
        runs = []
        cells_by_task: dict[str, list[Any]] = defaultdict(lambda: [None] * len(entries))
        # Each task is compared with its last graded result, so a filtered or failed run hides no regression.
        last_results: dict[str, BaselineEntry] = {}
        for run_index, entry in enumerate(entries):
            outcomes = [
                TaskOutcome(
                    _PLACEHOLDER_AGENT,
                    get_task_record(result["task"], result["digest"]),
                    result["status"],
                    result["passes"],
                    result["graded"],
                    [],
                )
                for result in entry.tasks
            ]
            comparison = _compare_with_last_results(last_results, outcomes)
            run = entry.run | {"rates": entry.rates}
            if comparison:
                run["comparison"] = {"counts": comparison.mark_summary, "verdict": comparison.verdict}
            runs.append(run)
            for outcome in outcomes:
                task = outcome.task
                mark = comparison.marks.get(task.key) if comparison else None
                is_outdated = current_digests[task.id] != task.digest
                cell = [outcome.status, mark, is_outdated, outcome.passes, outcome.graded]
                cells_by_task[task.key][run_index] = cell
            _update_last_results(last_results, outcomes)
        return {
            "runs": runs[-MAX_SERIES_RUNS:],
            "tasks": {task_key: cells[-MAX_SERIES_RUNS:] for task_key, cells in cells_by_task.items()},
        }

    def _load_current_digests(self, suite: str) -> dict[str, str]:
        """Return each task's digest by id: from its source file if that exists, else from its latest run."""
        entries = self._entries_by_suite[suite]
        digests = {result["task"]: result["digest"] for entry in entries for result in entry.tasks}
        latest_record = RunStore(self.directory_by_run_key[entries[-1].run["key"]]).load_record()
        get_source_digests = cache(partial(_load_source_digests, latest_record.started_in))
        for task in latest_record.tasks:
            if task.suite == suite and (digest := get_source_digests(task.source).get(task.id)):
                digests[task.id] = digest
        return digests


def _compute_run_key(run_directory: Path) -> str:
    """Return the URL path segment that identifies `run_directory`."""
    return hashlib.sha256(bytes(run_directory.resolve())).hexdigest()[:12]


def _select_recent_entries(entries: list[SeriesEntry]) -> list[SeriesEntry]:
    """Return the last MAX_SERIES_RUNS of `entries`, and one more as the baseline of the first."""
    return entries[-MAX_SERIES_RUNS - 1 :]


def _compare_with_last_results(
    last_results: dict[str, BaselineEntry], outcomes: list[TaskOutcome]
) -> Comparison | None:
    if not last_results:
        return None
    baseline = Baseline.model_construct(run="", agents={_PLACEHOLDER_AGENT: last_results})
    return compare_outcomes(baseline, outcomes, partial=True).get(_PLACEHOLDER_AGENT)


def _update_last_results(last_results: dict[str, BaselineEntry], outcomes: list[TaskOutcome]) -> None:
    """Store `outcomes` in `last_results`. An ungraded outcome never replaces an existing entry."""
    updates = [outcome for outcome in outcomes if outcome.is_graded or outcome.task.key not in last_results]
    last_results.update(build_baseline("", updates).agents.get(_PLACEHOLDER_AGENT, {}))


def _load_summary(run_directory: Path) -> Any:
    """Parse `summary.json`, or compute it from the trials for a run that is in progress or was killed."""
    summary_path = run_directory / "summary.json"
    if summary_path.is_file() and not is_unfinished(run_directory):
        return from_json(summary_path.read_bytes())
    return from_json(render_summary_json(Run.open(run_directory)))


def _build_task_stub(suite: str, task_id: str, digest: str) -> TaskRecord:
    """Return a TaskRecord with only the fields that a comparison reads."""
    return TaskRecord(
        suite=suite, id=task_id, digest=digest, source="", format="", prompt="", attempts=1, required_passes=1
    )


def _load_source_digests(run_working_directory: str, source: str) -> dict[str, str]:
    """Return the digests of the tasks at `source` by id, or an empty dict if they cannot be loaded.

    `source` is relative to `run_working_directory`, or else, for a run from another machine, to the current
    directory.
    """
    path = Path(run_working_directory, source)
    if not os.path.exists(path):
        path = Path(source)
    with suppress(ProctorError, OSError):
        if path.is_file() or any(path.glob("task.*")):
            return {task.id: task.digest for task in loader.load([path])}
    return {}
