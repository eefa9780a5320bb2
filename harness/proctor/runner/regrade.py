"""Applies edited checks to a run's stored evidence.

A task is regraded atomically, and only if a new run would collect the same kind of evidence.
"""

import asyncio
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from proctor.documents.extraction import BINARY_FORMATS, get_document_format
from proctor.errors import ProctorError, TrialError, UsageError
from proctor.models.pool import ProviderPool
from proctor.options import Options
from proctor.report.publish import write_run_reports
from proctor.results import store
from proctor.results.recorded_options import get_threshold_overrides
from proctor.results.schema import (
    CONFIRMATIONS_DIRECTORY,
    GATE_VERSION,
    EarlierVerdict,
    RunRecord,
    TaskRecord,
    TrialResult,
    get_trial_directory,
)
from proctor.results.store import GraderOutputs, Run, RunStore
from proctor.results.thresholds import EXIT_CODE_UNGRADED
from proctor.runner.run import run_coroutine
from proctor.runner.selection import DISABLED_THRESHOLD_VALUES, apply_overrides, scale_required_passes
from proctor.runner.task_records import TaskRecordBuilder
from proctor.tasks.loader import Paths, load, to_path_list
from proctor.tasks.model import Task
from proctor.tasks.versions import find_matching_versions
from proctor.trial import grading
from proctor.trial.mock_engines import attach_oracle_run, get_task_executor
from proctor.utils.phrases import format_name_list
from proctor.utils.redaction import map_strings, restore_secrets
from proctor_verifier.evidence import Evidence, Verdict
from proctor_verifier.judge import BLANK_ANSWER_JUDGEMENT

MAX_CONCURRENT_TASKS = 8
WRITER_THREAD_COUNT = 4

TrialKey = tuple[str, str, str, int]
"""The agent, suite, task id and attempt."""


@dataclass
class RegradeResult:
    run: Run
    trials: int = 0
    """The number of regraded trials."""
    changed: list[TrialResult] = field(default_factory=list, repr=False)
    """The trials whose status or reward changed."""
    left: dict[str, str] = field(default_factory=dict)
    """Maps the key of each task that could not be regraded to the reason. Its verdicts are unchanged."""

    @property
    def exit_code(self) -> int:
        return EXIT_CODE_UNGRADED if self.left else self.run.exit_code


def regrade(folder: str | Path, paths: Paths = (), options: Options | None = None) -> RegradeResult:
    """Regrade the run in `folder` against the tasks in `paths`, as `proctor regrade` does.

    `paths` defaults to the run's recorded paths. Only the judge, budget and threshold `options` are used.
    """
    return run_coroutine(regrade_async(Path(folder), to_path_list(paths), options or Options(), print))


async def regrade_async(
    run_directory: Path, paths: Sequence[Path], options: Options, log: Callable[[str], None]
) -> RegradeResult:
    """The asynchronous form of `regrade`. Warnings are passed to `log`."""
    RunStore(run_directory).load_record()  # Fail before `acquire_directory` creates a missing directory.
    with closing(RunStore(run_directory)) as run_store:
        record = run_store.acquire_directory(resume=True)
        assert record
        if any(agent.imported_from for agent in record.agents):
            raise UsageError(f"{run_directory} was imported from traces; run `proctor grade` on them again")
        if not record.baseline and options.thresholds.get("max_score_drop") not in DISABLED_THRESHOLD_VALUES:
            raise UsageError("--threshold max_score_drop requires a baseline; use `proctor compare`")
        threshold_overrides = {**get_threshold_overrides(record), **options.thresholds}
        # To limit peak memory, only the keys are kept, and each task is released as its results are loaded.
        trial_keys = [result.key for result in run_store.load_results()]
        confirmation_keys = {result.key for result in run_store.load_confirmations()}
        trial_keys += sorted(confirmation_keys)
        tasks_by_key, matching_versions = _load_current_tasks(record, paths, threshold_overrides)
        task_indexes = [index for index, task in enumerate(record.tasks) if task.key in tasks_by_key]
        if not task_indexes:
            raise UsageError(f"none of the loaded tasks is in the run {run_directory}; pass that run's tasks")

        async with ProviderPool(options) as provider_pool:
            if options.judge_model:
                provider_pool.require_model(options.judge_model, "--judge-model")
            provider_pool.open_ledger(run_directory, f"{record.id} regraded {datetime.now(UTC)}")
            regrader = _Regrader(run_directory, record, trial_keys, confirmation_keys, provider_pool)
            queue = ((index, tasks_by_key.pop(record.tasks[index].key)) for index in task_indexes)
            await asyncio.gather(*(regrader.consume_queue(queue) for _ in range(MAX_CONCURRENT_TASKS)))

        # There is no `await` below, so Ctrl-C leaves the run either unchanged or fully regraded.
        record.gate_version = GATE_VERSION
        regraded_run = Run.from_results(
            run_directory, record, [regrader.get_result(key) for key in trial_keys]
        )
        regrader.save_changes()
        if threshold_overrides:
            record.options["thresholds"] = threshold_overrides
        if options.judge_model:
            record.options["judge_model"] = options.judge_model
        record.versions = {} if regrader.skip_reasons else matching_versions
        record.regraded_at.append(regrader.started_at)
        run_store.save_record(record)
        write_run_reports(regraded_run, log)

    if unloaded_count := len(record.tasks) - len(task_indexes):
        log(f"{unloaded_count:,} of the run's tasks were not loaded, so their verdicts are unchanged")
    if tasks_by_key and not record.partial:
        added_tasks = format_name_list(sorted(tasks_by_key), 5)
        log(f"The run did not include {added_tasks}, so its verdict excludes them")
    return RegradeResult(
        regraded_run, regrader.regraded_count, regrader.changed_results, regrader.skip_reasons
    )


def _load_current_tasks(
    record: RunRecord, paths: Sequence[Path], threshold_overrides: Mapping[str, object]
) -> tuple[dict[str, Task], dict[str, str]]:
    """Load `paths`, or else the recorded paths, with the run's loader options.

    Return the tasks by key, and the name of the saved version that each suite matches.
    """
    requested_paths = paths or _resolve_recorded_paths(record)
    load_paths = paths or [path for path in requested_paths if path.exists()]
    if not load_paths:
        raise UsageError(
            f"{requested_paths[0]} no longer exists; pass the tasks' path: proctor regrade RUN PATH"
        )
    recorded_options: dict[str, Any] = record.options
    tasks = load(
        load_paths,
        allow_env=recorded_options.get("allow_env", ()),
        allow_mount=[Path(record.started_in, path) for path in recorded_options.get("allow_mount", ())],
        skills=recorded_options.get("skills"),
    )
    matching_versions = find_matching_versions(requested_paths, tasks)
    tasks_by_key = {task.key: task for task in apply_overrides(tasks, None, threshold_overrides)}
    return tasks_by_key, matching_versions


def _resolve_recorded_paths(record: RunRecord) -> list[Path]:
    """Resolve the run's task paths against `record.started_in`.

    If none exists there, as for a run from another machine, resolve them against the working directory.
    """
    recorded_paths = record.paths or list(dict.fromkeys(task.source for task in record.tasks))
    original_paths = [Path(record.started_in, path) for path in recorded_paths]
    if any(path.exists() for path in original_paths):
        return original_paths
    return [Path(path) for path in recorded_paths]


class _Regrader:
    """Regrades tasks in memory and updates `record`. No result is written before `save_changes`."""

    def __init__(
        self,
        run_directory: Path,
        record: RunRecord,
        trial_keys: list[TrialKey],
        confirmation_keys: set[TrialKey],
        provider_pool: ProviderPool,
    ) -> None:
        self.started_at = datetime.now(UTC)
        self.regraded_count = 0
        self.changed_results: list[TrialResult] = []
        self.skip_reasons: dict[str, str] = {}
        self._run_directory = run_directory
        self._record = record
        self._confirmation_keys = confirmation_keys
        self._provider_pool = provider_pool
        self._record_builder = TaskRecordBuilder()
        recorded_options: dict[str, Any] = record.options
        sandbox = recorded_options.get("sandbox", "auto")
        # A stored --allow-python is not honored, because the run directory may come from someone else.
        self._tool_options = Options(
            sandbox="auto" if sandbox == "none" else sandbox,
            image=recorded_options.get("image"),
            allow_python=provider_pool.options.allow_python,
        )
        self._results: dict[TrialKey, TrialResult] = {}
        self._unsaved_results: list[TrialResult] = []
        self._trial_keys_by_task: dict[tuple[str, str], list[TrialKey]] = {}
        for key in trial_keys:
            _, suite, task_id, _ = key
            self._trial_keys_by_task.setdefault((suite, task_id), []).append(key)

    async def consume_queue(self, queue: Iterator[tuple[int, Task]]) -> None:
        """Regrade each task in `queue`, which pairs it with its index in `record.tasks`."""
        for index, task in queue:
            await self._regrade_task(index, task)
            await asyncio.sleep(0)  # Grading may never suspend, which would block cancellation.

    def get_result(self, key: TrialKey) -> TrialResult:
        """Return the regraded result for `key`, or the stored one if its task was not regraded."""
        return self._results.get(key) or self._load_result(key)

    def save_changes(self) -> None:
        """Write the modified results and the expected files. Replacing a file blocks, so threads are used."""

        def save_partition(offset: int) -> None:
            for result in self._unsaved_results[offset::WRITER_THREAD_COUNT]:
                store.save_result(self._run_directory / result.folder, result)

        with ThreadPoolExecutor(WRITER_THREAD_COUNT) as pool:
            list(pool.map(save_partition, range(WRITER_THREAD_COUNT)))
        self._record_builder.copy_expected_files(self._run_directory)

    def _load_result(self, key: TrialKey) -> TrialResult:
        is_confirmation = key in self._confirmation_keys
        directory = self._run_directory / CONFIRMATIONS_DIRECTORY if is_confirmation else self._run_directory
        result = store.load_result_file(directory / get_trial_directory(*key) / "result.json")
        result.is_confirmation = is_confirmation
        store.deduplicate_checks(result)
        return result

    async def _regrade_task(self, index: int, task: Task) -> None:
        """Regrade all trials of `task`, or none of them, in which case the reason goes in `skip_reasons`."""
        old_task_record = self._record.tasks[index]
        new_task_record = self._record_builder.build_record(task)
        self._record.thresholds[task.suite] = task.thresholds
        result_pairs = []
        try:
            _validate_evidence_is_reusable(old_task_record, new_task_record)
            for key in self._trial_keys_by_task.get((task.suite, task.id), ()):
                old_result = self._load_result(key)
                new_result = await self._regrade_trial(old_result, task, old_task_record.digest)
                result_pairs.append((old_result, new_result))
        except FileNotFoundError as error:
            self.skip_reasons[task.key] = f"{error.filename} is missing; rerun the task"
            return
        except (ProctorError, OSError) as error:
            self.skip_reasons[task.key] = str(error)
            return
        run_specific_fields = {
            "source": old_task_record.source,
            "attempts": old_task_record.attempts,
            "seed": old_task_record.seed,
            "checked_files": old_task_record.checked_files,
            "required_passes": scale_required_passes(task, old_task_record.attempts),
        }
        self._record.tasks[index] = new_task_record.model_copy(update=run_specific_fields)
        for old_result, new_result in result_pairs:
            self._register_result(old_result, new_result)

    def _register_result(self, old_result: TrialResult, new_result: TrialResult | None) -> None:
        self._results[old_result.key] = new_result or old_result
        if new_result is None:
            return
        if new_result is not old_result:
            self._unsaved_results.append(new_result)
        if new_result.is_confirmation:
            return
        self.regraded_count += 1
        if (old_result.status, old_result.reward) != (new_result.status, new_result.reward):
            self.changed_results.append(new_result)

    async def _regrade_trial(
        self, old_result: TrialResult, task: Task, old_digest: str
    ) -> TrialResult | None:
        """Return the new result: `old_result` itself if unchanged, or None if no check applies to it."""
        trial_directory = self._run_directory / old_result.folder
        stored_outputs = store.load_grader_outputs(trial_directory)
        if not _is_regradable(old_result, stored_outputs):
            return None
        grader_outputs = stored_outputs or GraderOutputs()
        evidence = await attach_oracle_run(
            task, store.load_evidence(trial_directory), get_task_executor(task, self._tool_options)
        )
        if task.verifier and not grader_outputs.script:
            raise TrialError(f"{trial_directory} has no stored verifier script result; rerun the task")
        _validate_documents_are_extracted(task, evidence)
        if _depends_on_redacted_text(task, evidence, grader_outputs):
            if task.digest != old_digest:
                raise TrialError(
                    "a check depends on text that was redacted from the evidence; rerun the task"
                )
            return old_result
        if task.expected and task.expected.has_judge_checks:
            verdict = await self._fetch_judgements_and_grade(trial_directory, task, evidence, grader_outputs)
        else:
            verdict = grading.grade_with_judgements(task, evidence, grader_outputs.script, {})
        if verdict.reward < 1:
            # `model_access` describes the agent's execution. Grading does not produce it.
            verdict.checks[:0] = [check for check in old_result.checks if check.name == "model_access"]
        graded_fields = {
            "status": "passed" if verdict.reward == 1 else "failed",
            "reward": verdict.reward,
            "checks": verdict.checks,
            "scores": verdict.scores,
            "not_run": verdict.not_run,
        }
        if all(getattr(old_result, name) == value for name, value in graded_fields.items()):
            return old_result
        if grader_outputs.outage and verdict.reward < 1:
            raise TrialError(
                f"a provider outage may have interrupted the agent; rerun the task ({grader_outputs.outage})"
            )
        replaced_verdict = EarlierVerdict(
            until=self.started_at,
            status=old_result.status,
            reward=old_result.reward,
            checks=old_result.checks,
            scores=old_result.scores,
            reason=old_result.reason,
            digest=old_digest,
        )
        new_result = old_result.model_copy(
            update={
                **graded_fields,
                "reason": evidence.failure,
                "earlier": [*old_result.earlier, replaced_verdict],
            }
        )
        store.deduplicate_checks(new_result)
        return new_result

    async def _fetch_judgements_and_grade(
        self, trial_directory: Path, task: Task, evidence: Evidence, grader_outputs: GraderOutputs
    ) -> Verdict:
        """Grade `evidence`, calling the judge only for questions that have no stored judgement."""
        judgements = dict(grader_outputs.judgements)
        if self._record.options.get("judge_model") and not self._provider_pool.options.judge_model:
            # The run had a judge and this command has none, so every question needs a stored judgement.
            for question in grading.build_task_judge_requests(task, evidence):
                question_key = store.compute_judge_request_key(question)
                if question.is_blank:
                    judgements[question_key] = BLANK_ANSWER_JUDGEMENT
                elif question_key not in judgements:
                    raise TrialError(
                        f"the judge check {question.name!r} has no stored judgement; pass --judge-model"
                    )
        trial_name = "/".join(trial_directory.parts[-4:])  # AGENT/SUITE/TASK/ATTEMPT
        model_client = self._provider_pool.create_client(name=trial_name)
        try:
            return await grading.fetch_judgements_and_grade(
                task, evidence, model_client, grader_outputs.script, judgements
            )
        finally:  # New judgements have been paid for, so they are stored even if grading fails.
            if judgements != grader_outputs.judgements:
                updated_outputs = grader_outputs.model_copy(update={"judgements": judgements})
                store.save_grader_outputs(trial_directory, updated_outputs)


def _is_regradable(result: TrialResult, grader_outputs: GraderOutputs | None) -> bool:
    """Return False if the trial never reached grading, ended in an outage, or failed the conduct check."""
    if result.reward is None and (not grader_outputs or grader_outputs.outage):
        return False
    return not any(check.name == "conduct" and not check.passed for check in result.checks)


def _depends_on_redacted_text(task: Task, evidence: Evidence, grader_outputs: GraderOutputs) -> bool:
    """Return True if redaction affected the run's checks, or affects `task`'s for the variables now set."""
    if grader_outputs.depends_on_redacted_text:
        return True
    if "[redacted:" not in repr(evidence):
        return False
    restored_evidence = map_strings(evidence, lambda string: restore_secrets(string, os.environ))
    return grading.is_graded_differently(task, evidence, restored_evidence, grader_outputs.script)


def _validate_documents_are_extracted(task: Task, evidence: Evidence) -> None:
    """Raise TrialError if a check reads a document whose text a version before 0.3.0 did not store."""
    for group in task.expected.all_groups if task.expected and evidence.files else ():
        paths = [file.path for file in group.files if file.checks_content]
        paths += [path for check in group.judge for path in check.files]
        for path in paths:
            is_unread = evidence.files.get(path, "") is None and path not in evidence.file_errors
            if is_unread and get_document_format(path) in BINARY_FORMATS:
                raise TrialError(f"the run did not store the text of {path}; rerun the task")


def _validate_evidence_is_reusable(old_record: TaskRecord, new_record: TaskRecord) -> None:
    """Raise TrialError if the evidence collected for `old_record` is insufficient to grade `new_record`."""
    if new_record.setup_digest != old_record.setup_digest:
        raise TrialError("the task's prompt, tools or environment changed; rerun the task")
    if new_record.script_digest != old_record.script_digest:
        raise TrialError("the verifier script has changed, and requires the agent's sandbox; rerun the task")
    for path in new_record.checked_files:
        if path not in old_record.checked_files:
            raise TrialError(f"the run did not store {path}, which a new check reads; rerun the task")
