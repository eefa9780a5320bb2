"""Validates tasks in three runs: the oracle, a leak search, and the mutants that need a real trial."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from proctor.agents.base import Agent
from proctor.authoring.check.fairness import report_unfair_checks
from proctor.authoring.check.leak_report import fingerprint_secret_files, report_leaks
from proctor.authoring.check.lint import MOCK_SEED
from proctor.authoring.check.probes import (
    LeakSearchAgent,
    MutantAgent,
    MutantPlan,
    OracleChanges,
    RecordingOracle,
    is_whole_filesystem_graded,
)
from proctor.authoring.check.reformatting import PassedOracle, check_file_formats
from proctor.authoring.check.report import TaskReport
from proctor.authoring.check.step_mutants import generate_step_mutants
from proctor.errors import ProctorError
from proctor.models.simulated_user import remove_persona
from proctor.options import Options
from proctor.report.terminal import print_warning
from proctor.results import store
from proctor.results.schema import RunRecord, TrialResult
from proctor.runner.run import Observer, run_tasks
from proctor.tasks.model import Oracle, Task
from proctor.trial.mock_engines import get_task_executor
from proctor.utils.phrases import format_count
from proctor.utils.redaction import map_strings, restore_secrets
from proctor_mocks.engine import MockError
from proctor_oracle import leaks, outcomes
from proctor_oracle.case import Mutant
from proctor_oracle.file_mutants import generate_file_mutants, to_evidence_files
from proctor_oracle.findings import LEVELS, Finding
from proctor_oracle.lint_cases import check_max_steps
from proctor_oracle.mutants import MutantGenerator
from proctor_oracle.trivial_agents import generate_trivial_mutants
from proctor_verifier.evidence import Evidence
from proctor_verifier.expected import Expected, FileCheck

MAX_MUTANT_TRIALS = 30
"""How many mutants of one task get a real trial. The most severe have priority."""
LEAK_SEARCH_TIMEOUT_SEC = 600


@dataclass
class _Validation:
    """The intermediate results for one task."""

    report: TaskReport
    task: Task
    """`report.task`, with the overrides for validation."""
    oracle_evidence: Evidence | None = None
    """Set only if the oracle passed."""
    oracle_changes: OracleChanges = field(default_factory=OracleChanges)
    step_starts: list[int] = field(default_factory=list)
    """The number of the oracle's calls before each step."""
    initial_files: dict[str, str | None] = field(default_factory=dict)
    """The checked files' contents before any agent runs."""
    graded_mutants: list[outcomes.GradedMutant] = field(default_factory=list)


class _ValidationObserver(Observer):
    def __init__(self) -> None:
        self._printed_messages: set[str] = set()

    def note(self, message: str) -> None:
        if message not in self._printed_messages:  # All three runs emit the same sandbox warnings.
            print_warning(message)
            self._printed_messages.add(message)

    def began(self, folder: Path, record: RunRecord, trials: int) -> None:
        print_warning(f"Running {format_count(trials, f'{folder.name} trial')} (sandbox: {record.sandbox})")


class TaskValidator:
    """Runs the trials of `proctor check`, and stores each agent's run under `output_directory`."""

    def __init__(self, options: Options, output_directory: Path) -> None:
        self._options = replace(options, seed=MOCK_SEED)
        self._output_directory = output_directory
        self._observer = _ValidationObserver()

    async def validate_tasks(self, reports: Sequence[TaskReport]) -> None:
        """Run the task of each report, and add the findings to the report."""
        validations = [_Validation(report, self._prepare_task(report)) for report in reports]
        for report in reports:
            report.unchecked_reason = report.task.refusal
        for run_phase in self._run_oracles, self._search_for_leaks, self._run_mutants:
            await run_phase(
                [validation for validation in validations if not validation.report.unchecked_reason]
            )
        passed_oracles = [
            PassedOracle(validation.report, validation.task, evidence, validation.oracle_changes)
            for validation in validations
            if (evidence := validation.oracle_evidence) and not validation.report.unchecked_reason
        ]
        await check_file_formats(passed_oracles, self._run_agent)
        for validation in validations:
            _report_surviving_mutants(validation)

    def _prepare_task(self, report: TaskReport) -> Task:
        """Return the task to run: its oracle has the agent's limits, and only --judge-model needs a model."""
        task = remove_persona(report.task)
        overrides: dict[str, Any] = {
            "attempts": 1,
            "required_passes": None,
            "oracle": _restrict_oracle(task.oracle),
            "steps": [
                step.model_copy(update={"oracle": _restrict_oracle(step.oracle)}) for step in task.steps
            ],
        }
        report.spec = replace(report.spec, executor=get_task_executor(task, self._options))
        if task.expected and not self._options.judge_model:
            overrides["expected"] = report.spec.deterministic_checks
            if task.expected.requires_judge:
                _report_not_tested(report, "the checks that need a judge were skipped", "add --judge-model")
        return task.model_copy(update=overrides)

    async def _run_agent(
        self, agent: Agent, tasks: list[Task], **overrides: Any
    ) -> dict[str, list[TrialResult]]:
        """Run `agent` on `tasks`, with `overrides` of the options. Return the results by task key."""
        results_by_task = defaultdict(list)
        if tasks:
            options = replace(self._options, out=self._output_directory / agent.name, **overrides)
            run = await run_tasks(tasks, [agent], options, self._observer, publish=bool(self._options.out))
            for result in run.results:
                results_by_task[f"{result.suite}/{result.task}"].append(result)
        return results_by_task

    def _load_evidence(self, result: TrialResult) -> Evidence:
        """Load the evidence of `result` with redaction undone, so that its mutants are graded as it was."""
        evidence = store.load_evidence(self._output_directory / result.agent / result.folder)
        secrets = {name: os.environ[name] for name in self._options.allow_env if name in os.environ}
        return map_strings(evidence, lambda string: restore_secrets(string, secrets)) if secrets else evidence

    async def _run_oracles(self, validations: list[_Validation]) -> None:
        agent = RecordingOracle()
        tasks = [validation.task for validation in validations if validation.task.oracle]
        results_by_task = await self._run_agent(agent, tasks)
        for validation in validations:
            report = validation.report
            results = results_by_task[validation.task.key]
            if not results:
                report.is_partial = True
                report.add_findings([outcomes.report_missing_oracle(report.spec)])
                continue
            _record_ungraded_trials(report, results)
            if report.unchecked_reason:
                continue
            if failures := [result for result in results if result.status != "passed"]:
                report.add_findings(
                    [
                        outcomes.report_oracle_failure(
                            len(failures), len(results), failures[0].why, failures[0].checks
                        )
                    ]
                )
                continue
            changes = agent.changes_by_task.get(validation.task.key, OracleChanges())
            evidence = self._load_evidence(results[0])
            evidence.files = to_evidence_files(changes.list_outputs(), changes.workdir) | dict(evidence.files)
            validation.oracle_changes = changes
            validation.step_starts = agent.step_starts_by_task[validation.task.key]
            validation.oracle_evidence = evidence
            if not report.spec.oracle:  # Lint cannot count the calls of a script oracle.
                call_count = sum(call.kind == "tool" for call in evidence.calls)
                report.add_findings(check_max_steps(report.spec, call_count))

    async def _search_for_leaks(self, validations: list[_Validation]) -> None:
        # The cases of a suite share an image, so one search covers all of them.
        groups: dict[str, list[_Validation]] = defaultdict(list)
        secret_files_by_task = {}
        for validation in filter(_needs_leak_search, validations):
            task = validation.task
            groups[repr((task.environment, task.agent))].append(validation)
            secret_files_by_task[task.key] = fingerprint_secret_files(
                task, validation.report.spec, validation.oracle_changes
            )
        targets_by_task = {}
        for group in groups.values():
            fingerprints = []
            secrets = set()
            for validation in group:
                secret_files = secret_files_by_task[validation.task.key]
                fingerprints += [*secret_files.private_files, *secret_files.oracle_outputs]
                secrets.update(leaks.list_secret_strings(validation.report.spec))
            targets_by_task[group[0].task.key] = {"fingerprints": fingerprints, "secrets": sorted(secrets)}

        agent = LeakSearchAgent(targets_by_task)
        search_tasks = [_build_search_task(group) for group in groups.values()]
        results_by_task = await self._run_agent(agent, search_tasks, attempts=1)
        for group in groups.values():
            results = results_by_task[group[0].task.key]
            matches = agent.matches_by_task.get(group[0].task.key, {"copies": [], "secrets": []})
            for validation in group:
                report = validation.report
                _record_ungraded_trials(report, results)
                if not report.unchecked_reason:
                    validation.initial_files = dict(self._load_evidence(results[0]).files)
                    secret_files = secret_files_by_task[validation.task.key]
                    report.add_findings(
                        report_leaks(report.spec, validation.oracle_changes, secret_files, matches)
                    )

    async def _run_mutants(self, validations: list[_Validation]) -> None:
        trials: list[tuple[_Validation, Mutant, Task]] = []
        plan_by_task: dict[str, MutantPlan] = {}
        for validation in validations:
            await asyncio.sleep(0)  # Lets the event loop handle Ctrl-C.
            try:
                undecided = self._grade_mutants_on_host(validation)
            except (MockError, ProctorError) as error:
                validation.report.unchecked_reason = str(error)
                continue
            for number, (mutant, plan) in enumerate(_limit_mutant_trials(validation.report, undecided), 1):
                task = validation.task.model_copy(update={"suite": f"{validation.task.suite}~{number}"})
                if task.user:  # The mutant's trajectory already has the user's calls.
                    task = task.model_copy(update={"user": task.user.model_copy(update={"calls": {}})})
                plan_by_task[task.key] = plan
                trials.append((validation, mutant, task))
        tasks = [task for _, _, task in trials]
        results_by_task = await self._run_agent(MutantAgent(plan_by_task), tasks, attempts=1, latency_scale=0)
        for validation, mutant, task in trials:
            [result] = results_by_task[task.key]
            _record_mutant_result(validation, mutant, result)

    def _grade_mutants_on_host(self, validation: _Validation) -> list[tuple[Mutant, MutantPlan]]:
        """Grade the mutants that the declarative checks decide. Return those that need a real trial."""
        spec = validation.report.spec
        requires_judge = spec.expected.requires_judge
        undecided = []
        for mutant, plan in _generate_mutants(validation):
            if mutant.level == "note" and not validation.report.include_notes:
                continue
            max_reward = spec.compute_max_reward(mutant.evidence)
            if not mutant.is_survivor(max_reward) or not (spec.has_verifier_script or requires_judge):
                validation.graded_mutants.append((mutant, max_reward))
            elif self._options.judge_model or not requires_judge:
                undecided.append((mutant, plan))
        return undecided


def _restrict_oracle(oracle: Oracle | None) -> Oracle | None:
    """Give `oracle` the agent's user and timeout. Some formats give it root, or a longer timeout."""
    if oracle is None:
        return None
    return oracle.model_copy(update={"as_image_user": False, "timeout_sec": None})


def _needs_leak_search(validation: _Validation) -> bool:
    """Return True if the task's environment can leak something, or if its initial files are needed."""
    task = validation.task
    spec = validation.report.spec
    if spec.expected.list_file_paths():
        return True
    environment = task.environment
    has_custom_environment = any(
        (
            environment.context,
            environment.image,
            environment.files,
            environment.setup,
            environment.env,
            task.agent.env,
        )
    )
    return has_custom_environment and (task.line is None or bool(leaks.list_secret_strings(spec)))


def _build_search_task(group: list[_Validation]) -> Task:
    """Return a task with the environment that `group` shares, whose evidence has all of its checked files."""
    task = group[0].task
    file_checks = {
        path: FileCheck(path=path)
        for validation in group
        for path in validation.report.spec.expected.list_file_paths()
    }
    overrides: dict[str, Any] = {
        "expected": Expected(files=list(file_checks.values())),
        "agent": task.agent.model_copy(update={"timeout_sec": LEAK_SEARCH_TIMEOUT_SEC}),
        "verifier": None,
        "steps": [],
    }
    return task.model_copy(update=overrides)


def _generate_mutants(validation: _Validation) -> Iterator[tuple[Mutant, MutantPlan]]:
    """Yield the trivial agents and, if the oracle passed, the mutations of its calls, answer and files."""
    report = validation.report
    spec = report.spec
    trivial_mutants = list(
        generate_trivial_mutants(spec, validation.oracle_evidence, validation.initial_files)
    )
    for mutant in trivial_mutants:
        yield mutant, MutantPlan(mutant.trajectory)
    if not validation.oracle_evidence:
        report_unfair_checks(report, None, trivial_mutants)
        return
    changes = validation.oracle_changes
    outputs = changes.list_outputs()
    # A script that changed no recorded file may have changed any other part of the filesystem.
    has_file_changes = bool(outputs) or is_whole_filesystem_graded(validation.task)
    generator = MutantGenerator(
        spec,
        validation.oracle_evidence,
        has_file_changes=has_file_changes,
        include_notes=report.include_notes,
    )
    if validation.task.steps:
        report_unfair_checks(report, generator, [*trivial_mutants, *generator], validation.step_starts)
        yield from generate_step_mutants(validation.task, spec, validation.oracle_evidence, changes)
        return
    if spec.compute_max_reward(generator.control_evidence) < 1:
        problem = "the oracle's calls do not pass when replayed sequentially, so no mutants were generated"
        _report_not_tested(report, problem, "make the oracle's calls sequential")
        return
    trajectory = generator.oracle_trajectory
    file_mutants = generate_file_mutants(
        spec, trajectory, generator.control_evidence, outputs, changes.workdir, changes.declared_paths
    )
    mutants = [*generator, *file_mutants]
    report_unfair_checks(report, generator, [*trivial_mutants, *mutants])
    for mutant in mutants:
        yield mutant, MutantPlan(mutant.trajectory, trajectory, changes)


def _limit_mutant_trials(
    report: TaskReport, mutants: list[tuple[Mutant, MutantPlan]]
) -> list[tuple[Mutant, MutantPlan]]:
    """Return the MAX_MUTANT_TRIALS most severe of `mutants`, and report how many are skipped."""
    skipped_count = len(mutants) - MAX_MUTANT_TRIALS
    if skipped_count > 0:
        problem = f"{skipped_count} mutants were skipped, because the limit is {MAX_MUTANT_TRIALS} trials"
        _report_not_tested(report, problem, "add declarative checks, which reject mutants without a trial")
    return sorted(mutants, key=lambda pair: LEVELS.index(pair[0].level))[:MAX_MUTANT_TRIALS]


def _record_mutant_result(validation: _Validation, mutant: Mutant, result: TrialResult) -> None:
    report = validation.report
    # The verifier graded the oracle, so failing to grade a mutant is a defect of the verifier.
    if validation.oracle_evidence and result.verifier_failed:
        if not any(finding.rule == "no-zero" for finding in report.findings):
            report.add_findings([outcomes.report_missing_reward(mutant, result.reason or "")])
        return
    _record_ungraded_trials(report, [result])
    if not report.unchecked_reason:
        validation.graded_mutants.append((mutant, result.reward or 0))


def _report_surviving_mutants(validation: _Validation) -> None:
    task = validation.task
    report = validation.report
    report.mutant_count = len(validation.graded_mutants)
    # A task in another tool's format has only a script, and no `expected` to suggest a fix for.
    is_script_only = task.verifier and task.verifier.sees != "work" and not task.expected
    oracle_evidence = None if is_script_only else validation.oracle_evidence
    report.add_findings(outcomes.report_survivors(report.spec, oracle_evidence, validation.graded_mutants))


def _report_not_tested(report: TaskReport, problem: str, remedy: str) -> None:
    report.is_partial = True
    report.add_findings([Finding("not-tested", "advice", problem, remedy)])


def _record_ungraded_trials(report: TaskReport, results: Iterable[TrialResult]) -> None:
    """Set `report.unchecked_reason` if any of `results` has no reward."""
    for result in results:
        if result.reward is None:
            report.unchecked_reason = f"the {result.agent}'s trial ended as {result.status}: {result.reason}"
