"""Grades a task's saved trials, and reports each one that does not get its reviewer's verdict."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from proctor.agents.base import AgentContext, AgentResult
from proctor.agents.reference import OracleAgent, replay_call
from proctor.authoring.check.probes import CALL_TIMEOUT_SEC
from proctor.authoring.check.report import TaskReport
from proctor.errors import ProctorError, TrialError
from proctor.models.pool import ProviderPool
from proctor.models.simulated_user import remove_persona
from proctor.options import Options
from proctor.report.formatting import format_single_line
from proctor.results.reviews import STATUS_BY_VERDICT
from proctor.results.saved_trials import (
    SAVED_TRIAL_FILENAME,
    SavedTrial,
    iter_orphaned_directories,
    list_saved_trials,
    read_saved_files,
)
from proctor.results.store import load_evidence
from proctor.runner.run import run_tasks
from proctor.sandbox.bundle import make_file_item
from proctor.tasks.model import Task
from proctor.trial.context import resolve_sandbox_path
from proctor.trial.grading import fetch_judgements_and_grade
from proctor.trial.mock_engines import attach_oracle_run, get_task_executor
from proctor.utils.redaction import map_strings, restore_secrets
from proctor.utils.stored_models import load_stored_model
from proctor_oracle.case import PlannedCall
from proctor_oracle.findings import Finding
from proctor_verifier.evidence import Check, Evidence, summarize_items

_EXECUTABLE_PREFIXES = (b"#!", b"\x7fELF")
"""A trial does not record file modes, so a program is recognized by its content."""


@dataclass(frozen=True)
class _Grade:
    is_passed: bool
    checks: list[Check]


class SavedTrialAgent(OracleAgent):
    """Repeats the tool calls and the answer of `evidence`, and writes its checked files and `files`."""

    name = "saved"

    def __init__(self, evidence: Evidence, files: Mapping[str, bytes]) -> None:
        self._evidence = evidence
        self._files = files

    def get_skip_reason(self, task: Task) -> str | None:
        return None

    def needs_sandbox(self, task: Task) -> bool:
        return bool(task.verifier or (task.expected and task.expected.list_file_paths()))

    async def run_task(self, context: AgentContext) -> AgentResult:
        for call in self._evidence.calls:
            if call.kind != "builtin":
                with suppress(TimeoutError):
                    outcome = replay_call(context, PlannedCall(call.tool, call.args, call.headers))
                    await asyncio.wait_for(outcome, CALL_TIMEOUT_SEC)
        if sandbox := context.sandbox:
            contents = {
                resolve_sandbox_path(path, sandbox.image): content.encode()
                for path, content in self._evidence.files.items()
                if content is not None
            }
            items = [
                make_file_item(path, content, 0o755 if content.startswith(_EXECUTABLE_PREFIXES) else 0o644)
                for path, content in (contents | dict(self._files)).items()
            ]
            await sandbox.upload_files(items, context.user)
        return AgentResult(self._evidence.answer, failure=self._evidence.failure)


async def check_saved_trials(reports: Sequence[TaskReport], options: Options, output_directory: Path) -> None:
    """Add the findings on its task's saved trials to each of `reports`."""
    report_by_key = {report.task.key: report for report in reports}
    for task, directory in iter_orphaned_directories([report.task for report in reports], options):
        problem = f"the saved trials in {directory} belong to no case, so they are not checked"
        remedy = "rename the directory to match the suite file and the case's id, or delete it"
        report_by_key[task.key].add_findings([Finding("saved-trial-orphaned", "error", problem, remedy)])
    for report in reports:
        if report.unchecked_reason:
            continue
        for directory in list_saved_trials(report.task):
            trial_options = replace(options, out=output_directory / SavedTrialAgent.name / directory.name)
            try:
                findings = await _check_saved_trial(report, directory, trial_options)
            except (ProctorError, OSError) as error:
                report.unchecked_reason = f"the saved trial {directory} was not graded: {error}"
                break
            report.is_partial |= any(finding.rule == "not-tested" for finding in findings)
            path = str(directory / SAVED_TRIAL_FILENAME)
            report.add_findings(replace(finding, file=path, line=1) for finding in findings)


async def _check_saved_trial(report: TaskReport, directory: Path, options: Options) -> list[Finding]:
    saved_trial = load_stored_model(SavedTrial, directory / SAVED_TRIAL_FILENAME)
    secrets = {name: os.environ[name] for name in options.allow_env if name in os.environ}
    evidence = map_strings(load_evidence(directory), lambda string: restore_secrets(string, secrets))
    task = report.task
    omits_judge = not options.judge_model and report.spec.expected.has_judge_checks
    if omits_judge:
        task = task.model_copy(update={"expected": report.spec.deterministic_checks})
    # Recorded evidence is exact, even for random faults and a persona's replies, so it is preferred.
    has_checked_files = set(saved_trial.checked_files) >= set(report.spec.expected.list_file_paths())
    if task.setup_digest == saved_trial.setup_digest and has_checked_files and not task.verifier:
        grade = await _grade_evidence(task, evidence, options)
    else:
        agent = SavedTrialAgent(evidence, read_saved_files(directory, saved_trial))
        grade = await _replay_trial(task, agent, saved_trial, options)
        is_comparable = task.digest == saved_trial.digest and not report.spec.expected.has_judge_checks
        if is_comparable and not _has_recorded_result(saved_trial, grade):
            problem = (
                "the replay of the saved trial does not reproduce its result, which "
                "depends on more than its calls, answer and artifacts"
            )
            remedy = "add its other outputs to the task's `artifacts` and save a new trial, or delete it"
            return [Finding("not-tested", "advice", problem, remedy)]
    needs_judge = saved_trial.has_judge_model or report.spec.expected.requires_judge
    if omits_judge and needs_judge and grade.is_passed:
        problem = f"only the judge can decide the saved trial that must {saved_trial.verdict}"
        return [Finding("not-tested", "advice", problem, "add --judge-model")]
    if grade.is_passed == (STATUS_BY_VERDICT[saved_trial.verdict] == "passed"):
        return []
    return [_report_wrong_verdict(saved_trial, grade)]


def _has_recorded_result(saved_trial: SavedTrial, grade: _Grade) -> bool:
    failed_checks = {check.name for check in grade.checks if not check.passed}
    return (grade.is_passed, failed_checks) == (
        saved_trial.status == "passed",
        set(saved_trial.failed_checks),
    )


async def _grade_evidence(task: Task, evidence: Evidence, options: Options) -> _Grade:
    evidence = await attach_oracle_run(task, evidence, get_task_executor(task, options))
    async with ProviderPool(options) as provider_pool:
        verdict = await fetch_judgements_and_grade(task, evidence, provider_pool.create_client())
    return _Grade(verdict.reward == 1, verdict.checks)


async def _replay_trial(task: Task, agent: SavedTrialAgent, saved: SavedTrial, options: Options) -> _Grade:
    """Run `agent` with the seed and attempt of `saved`, which determine the mocks' random responses."""
    task = remove_persona(task)
    if task.user:  # The evidence already has the user's calls.
        task = task.model_copy(update={"user": task.user.model_copy(update={"calls": {}})})
    options = replace(
        options, task=(), seed=saved.seed, attempt=saved.attempt, attempts=None, latency_scale=0
    )
    [result] = (await run_tasks([task], [agent], options, publish=False)).results
    if result.reward is None:
        raise TrialError(f"its replay ended as {result.status}: {result.reason}")
    return _Grade(result.status == "passed", result.checks)


def _report_wrong_verdict(saved_trial: SavedTrial, grade: _Grade) -> Finding:
    notes = f" ({format_single_line('; '.join(saved_trial.notes))})" if saved_trial.notes else ""
    subject = f"a saved trial that must {saved_trial.verdict}{notes}"
    alternative = "or delete the saved trial's directory if the verdict is wrong"
    if grade.is_passed:
        remedy = f"add a check that rejects it, {alternative}"
        return Finding("saved-trial-passes", "error", f"{subject} passes", remedy)
    failures = [f"{check.name}: {check.detail}" for check in grade.checks if not check.passed]
    problem = f"{subject} fails: {summarize_items([format_single_line(failure) for failure in failures])}"
    return Finding("saved-trial-fails", "error", problem, f"make the checks accept it, {alternative}")
