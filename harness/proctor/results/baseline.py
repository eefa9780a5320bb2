"""Loads and updates baselines. A baseline is a run, Proctor's `baseline.json`, or supereval's."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from proctor.errors import UsageError
from proctor.results.comparison import build_baseline, find_baseline_agent
from proctor.results.removed_tasks import RunScope, find_removed_tasks, make_source_relative
from proctor.results.schema import BASELINE_DIGEST_LENGTH, Baseline, BaselineEntry, TaskRecord
from proctor.results.store import Run, resolve_run_directory
from proctor.results.supereval_baseline import SuperevalBaseline, convert_supereval_baseline
from proctor.tasks.parsing import document
from proctor.utils.atomic_write import write_atomically
from proctor.utils.phrases import format_name_list
from proctor.utils.stored_models import SCHEMA_VERSION, check_schema_version

_MAX_LISTED_TASKS = 5

EntriesByTask = dict[str, BaselineEntry]
"""One agent's baseline entries, keyed by "suite/task"."""


def load_baseline(reference: str | Path, agent_names: Sequence[str], scope: RunScope) -> Baseline:
    """Load the run or baseline file `reference`, for a comparison of `agent_names` on `scope.tasks`.

    Raise UsageError if the baseline has no graded entry for these agents and tasks, because it could then
    detect no regression.
    """
    tasks = scope.tasks
    if reference == "":  # Usually an unset shell variable.
        raise UsageError("the baseline argument is empty; pass a run or a baseline file")
    baseline = _load_run_or_file(Path(reference), tasks)
    baseline.agents = {
        name: _match_entries_to_tasks(entries, scope) for name, entries in baseline.agents.items()
    }
    compared_entries = [
        baseline.agents[baseline_agent]
        for name in agent_names
        if (baseline_agent := find_baseline_agent(baseline, name))
    ]
    if baseline.agents and not compared_entries:
        raise UsageError(
            f"the baseline {reference} has the agents {', '.join(baseline.agents)}, "
            f"not {', '.join(agent_names)}; pass another baseline"
        )
    task_entries = (entries.get(task.key) for entries in compared_entries for task in tasks)
    if not any(entry and entry.graded for entry in task_entries):
        raise UsageError(
            f"the baseline {reference} graded none of these tasks ({len(tasks):,} selected); "
            "pass another baseline, or recreate it"
        )
    return baseline


def _load_run_or_file(path: Path, tasks: Sequence[TaskRecord]) -> Baseline:
    if (path / "baseline.json").is_file() and not (path / "run.json").is_file():
        path /= "baseline.json"
    if path.is_file() and path.name not in ("run.json", "summary.json"):
        return _read_baseline_file(path, tasks)
    if path.suffix == ".json" and not path.exists():
        raise UsageError(f"the baseline {path} does not exist; create it with `proctor baseline RUN {path}`")
    run = Run.open(resolve_run_directory(path))
    return _build_run_baseline(run)


def _read_baseline_file(path: Path, tasks: Sequence[TaskRecord] | None) -> Baseline:
    """Parse `path`. A supereval baseline is matched with `tasks`, and is rejected if `tasks` is None."""
    json_document = document.parse_json(document.read_text(path), path)
    root = json_document.value if isinstance(json_document.value, dict) else {}
    if "run_id" in root and "cases" in root:
        if tasks is None:
            raise UsageError(
                f"{path} is a supereval baseline, which Proctor does not modify; pass a new path"
            )
        return convert_supereval_baseline(json_document.validate(SuperevalBaseline), tasks)
    schema_version = root.get("schema_version")
    if isinstance(schema_version, int):
        check_schema_version(path, schema_version)
    if not isinstance(root.get("agents"), dict):
        raise json_document.build_error(
            "not a baseline: `agents` is missing or not an object; "
            "pass a run, or a file that `proctor baseline` wrote"
        )
    return json_document.validate(Baseline)


def _build_run_baseline(run: Run) -> Baseline:
    """Return the outcomes of `run` as a baseline, with each task's source and whether it was flaky."""
    baseline = build_baseline(run.record.id, run.summary.outcomes)
    sources = {task.source for task in run.record.tasks}
    relative_sources = {source: make_source_relative(source, run.record.started_in) for source in sources}
    for agent in run.summary.agents:
        entries = baseline.agents[agent.name]
        cleared_keys = {
            flip.outcome.task.key for flip in agent.flips if flip.is_cleared and flip.kind != "reward"
        }
        for outcome in agent.outcomes:
            task = outcome.task
            is_flaky = outcome.status == "failed" and task.key in cleared_keys
            entries[task.key] = replace(
                entries[task.key], flaky=is_flaky, source=relative_sources[task.source]
            )
    return baseline


def _match_entries_to_tasks(entries: EntriesByTask, scope: RunScope) -> EntriesByTask:
    """Rekey the `entries` of renamed tasks, and drop those of tasks that exist but were not loaded."""
    matched_entries = {task.key: entries[task.key] for task in scope.tasks if task.key in entries}
    removed_keys = dict.fromkeys(find_removed_tasks(entries, scope))
    unmatched_keys_by_digest = defaultdict(list)
    for task_key in removed_keys | dict.fromkeys(entries):
        if task_key not in matched_entries:
            unmatched_keys_by_digest[entries[task_key].digest].append(task_key)
    for task in scope.tasks:
        if task.key in entries:
            continue
        if previous_keys := unmatched_keys_by_digest[task.digest[:BASELINE_DIGEST_LENGTH]]:
            previous_key = previous_keys.pop(0)
            matched_entries[task.key] = entries[previous_key]
            removed_keys.pop(previous_key, None)
    return matched_entries | {task_key: entries[task_key] for task_key in removed_keys}


def load_baseline_for_update(path: Path) -> Baseline | None:
    """Return the Proctor baseline at `path`, or None if it does not exist. Reject any other kind of file."""
    if path.is_dir() or path.suffix != ".json":
        raise UsageError(f"{path} cannot be updated as a baseline; pass a .json file, such as baseline.json")
    return _read_baseline_file(path, None) if path.exists() else None


def update_baseline_file(path: Path, run: Run) -> str:
    """Write the graded outcomes of `run` into `path`, keeping the other entries. Return a status message."""
    previous_baseline = load_baseline_for_update(path)
    graded_outcomes = [outcome for outcome in run.summary.outcomes if outcome.is_graded]
    if not graded_outcomes:
        return f"The run graded no task, so {path} is unchanged"

    entries_by_agent = previous_baseline.agents if previous_baseline else {}
    if len(entries_by_agent) == len(run.record.agents) == 1:
        # The only agent keeps its entries, even if its name or model has changed.
        [previous_entries] = entries_by_agent.values()
        entries_by_agent = {run.record.agents[0].name: previous_entries}
    removed_keys = set()
    for name, run_entries in _build_run_baseline(run).agents.items():
        entries = entries_by_agent.setdefault(name, {})
        if not run.record.partial:
            for task_key in find_removed_tasks(entries, RunScope.from_record(run.record)):
                removed_keys.add(task_key)
                del entries[task_key]
        entries.update({task_key: entry for task_key, entry in run_entries.items() if entry.is_graded})
    entries_by_agent = {name: entries for name, entries in entries_by_agent.items() if entries}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(Path(os.path.realpath(path)), _serialize_baseline(run.record.id, entries_by_agent))
    except OSError as error:
        raise UsageError(
            f"cannot write {path} ({error.strerror}); pass another path: proctor baseline {run.folder} FILE"
        ) from None

    passed_count = sum(outcome.status == "passed" for outcome in graded_outcomes)
    failed_count = len(graded_outcomes) - passed_count
    ungraded_count = len(run.summary.outcomes) - len(graded_outcomes)
    destination = path if previous_baseline else f"the new file {path}"
    message = f"Wrote {passed_count:,} passed and {failed_count:,} failed to {destination}"
    if removed_keys:
        message += f"; removed {format_name_list(sorted(removed_keys), _MAX_LISTED_TASKS)}"
    if ungraded_count:
        message += f"; the entries of {ungraded_count:,} ungraded tasks are unchanged"
    return message


def _serialize_entry(entry: BaselineEntry) -> str:
    fields = {
        name: value for name, value in asdict(entry).items() if value is not None and value is not False
    }
    return json.dumps(fields)


def _serialize_baseline(run_id: str, entries_by_agent: Mapping[str, EntriesByTask]) -> str:
    """Return JSON with one task on each line, so that a diff shows which tasks changed."""
    agent_blocks = []
    for name, entries in sorted(entries_by_agent.items()):
        task_lines = ",\n".join(
            f"   {json.dumps(task_key)}: {_serialize_entry(entries[task_key])}"
            for task_key in sorted(entries)
        )
        agent_blocks.append(f"  {json.dumps(name)}: {{\n{task_lines}\n  }}")
    lines = [
        "{",
        f' "schema_version": {SCHEMA_VERSION},',
        f' "run": {json.dumps(run_id)},',
        ' "agents": {',
        ",\n".join(agent_blocks),
        " }",
        "}",
    ]
    return "\n".join(lines) + "\n"
