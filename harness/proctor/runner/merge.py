"""Merges the shards of a CI matrix into one run."""

import shutil
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path

from proctor.errors import UsageError
from proctor.report.publish import write_run_reports
from proctor.results.recorded_options import FILTER_OPTIONS, list_run_differences
from proctor.results.reviews import copy_reviews
from proctor.results.schema import CONFIRMATIONS_DIRECTORY, RunRecord, TrialResult, generate_run_id
from proctor.results.store import Run, RunStore, find_run_directories
from proctor.runner.selection import parse_shard
from proctor.tasks.loader import Paths, to_path_list

_MAX_LISTED_SHARDS = 20


def merge(folders: Paths, out: str | Path | None = None, note: Callable[[str], None] = print) -> Run:
    """Copy the shards in or below `folders` into a new run in `out`. Warnings are passed to `note`.

    Raise UsageError if a shard is missing, duplicated or from a different run.
    """
    shards = _load_shard_records(to_path_list(folders))
    _validate_shards_match(shards)
    _validate_shard_indexes(shards)
    record = _merge_records(list(shards.values()))
    results = []
    confirmations = []
    for shard_directory, shard_record in shards.items():
        results += _load_shard_results(shard_directory, shard_record)
        confirmations += RunStore(shard_directory).load_confirmations()
    with closing(RunStore(Path(out or f"runs/{record.id}"))) as run_store:
        if any(run_store.path.resolve().is_relative_to(shard_directory) for shard_directory in shards):
            raise UsageError(f"--out {out} is inside a shard directory; choose another --out")
        run_store.acquire_directory(resume=None)
        for shard_directory in shards:
            _copy_shard_files(shard_directory, run_store.path)
        run_store.save_record(record)
        merged_run = Run(run_store.path, record, results, confirmations)
        write_run_reports(merged_run, note)
    return merged_run


def _load_shard_records(search_directories: Sequence[Path]) -> dict[Path, RunRecord]:
    """Return the record of each shard in or below `search_directories`, by directory, in shard order."""
    shards: dict[Path, RunRecord] = {}
    for search_directory in search_directories:
        records = {
            run_directory.resolve(): RunStore(run_directory).load_record()
            for run_directory in find_run_directories(search_directory)
        }
        shard_records = {directory: record for directory, record in records.items() if record.sharded_from}
        if not shard_records:
            problem = (
                "contains no run started with --shard" if search_directory.exists() else "does not exist"
            )
            raise UsageError(
                f"{search_directory} {problem}, so a shard is missing; pass the directories of all shards"
            )
        shards |= shard_records
    return dict(sorted(shards.items(), key=lambda item: _get_shard_position(item[1])))


def _get_shard_position(record: RunRecord) -> tuple[int, int]:
    """Return the 1-based shard index and the shard count of `record`."""
    return parse_shard(str(record.options["shard"]))


def _validate_shards_match(shards: Mapping[Path, RunRecord]) -> None:
    """Raise UsageError unless all `shards` have the same agents, options, tasks and baseline."""
    (first_directory, first_record), *other_shards = shards.items()
    _, expected_shard_count = _get_shard_position(first_record)
    for directory, record in other_shards:
        differences = list_run_differences(first_record, record, ignored_options=["shard"])
        _, shard_count = _get_shard_position(record)
        if shard_count != expected_shard_count:
            differences.append("the number of shards")
        if record.sharded_from != first_record.sharded_from:
            differences.append("the tasks or their thresholds")
        if record.baseline != first_record.baseline:
            differences.append("--baseline")
        if differences:
            raise UsageError(
                f"{first_directory} and {directory} are not shards of the same run: "
                f"they differ in {', '.join(differences)}"
            )


def _validate_shard_indexes(shards: Mapping[Path, RunRecord]) -> None:
    """Raise UsageError unless each shard index occurs exactly once in `shards`."""
    _, shard_count = _get_shard_position(next(iter(shards.values())))
    index_by_directory = {directory: _get_shard_position(record)[0] for directory, record in shards.items()}
    occurrences = Counter(index_by_directory.values())
    duplicates = [str(directory) for directory, index in index_by_directory.items() if occurrences[index] > 1]
    if duplicates:
        raise UsageError(f"duplicate shard index among {', '.join(duplicates)}; pass each shard once")
    missing_shards = [
        f"{index}/{shard_count}" for index in range(1, shard_count + 1) if index not in occurrences
    ]
    if missing_shards:
        raise UsageError(
            f"missing shard {', '.join(missing_shards[:_MAX_LISTED_SHARDS])}; "
            "run it with --shard, and merge again"
        )


def _merge_records(records: Sequence[RunRecord]) -> RunRecord:
    """Combine the shards' `records` into the record of a new run. Each task keeps its shard's seed."""
    first_record = records[0]
    finish_times = [record.finished_at for record in records if record.finished_at]
    tasks = [task.model_copy(update={"seed": record.seed}) for record in records for task in record.tasks]
    merged_fields = {
        "id": generate_run_id(),
        "started_at": min(record.started_at for record in records),
        "finished_at": max(finish_times) if len(finish_times) == len(records) else None,
        "stopped": next((record.stopped for record in records if record.stopped), None),
        "sandbox": ", ".join(sorted({record.sandbox for record in records})),
        "options": {name: value for name, value in first_record.options.items() if name != "shard"},
        "thresholds": {
            suite: thresholds for record in records for suite, thresholds in record.thresholds.items()
        },
        "tasks": sorted(tasks, key=lambda task: task.key),
        "partial": not FILTER_OPTIONS.isdisjoint(first_record.options),
        "sharded_from": None,
        "resumed_errors": [error for record in records for error in record.resumed_errors],
    }
    return first_record.model_copy(update=merged_fields)


def _load_shard_results(shard_directory: Path, record: RunRecord) -> list[TrialResult]:
    """Load a shard's results. Reject another shard's trial, which would duplicate or replace the real one."""
    results = RunStore(shard_directory).load_results()
    shard_tasks = {(task.suite, task.id) for task in record.tasks}
    for result in results:
        if (result.suite, result.task) not in shard_tasks:
            raise UsageError(
                f"{shard_directory / result.folder} does not belong to that shard; "
                "store each shard in a separate directory"
            )
    return results


def _copy_shard_files(shard_directory: Path, run_directory: Path) -> None:
    for name in "trials", CONFIRMATIONS_DIRECTORY, "expected":
        source = shard_directory / name
        if source.is_dir() and not source.is_symlink():
            shutil.copytree(source, run_directory / name, symlinks=True, dirs_exist_ok=True)
    copy_reviews(shard_directory, run_directory)
