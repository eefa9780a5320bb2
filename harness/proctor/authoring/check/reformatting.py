"""Tests that a task accepts the oracle's output files in other formats.

The declarative checks are evaluated on the host. A verifier script gets one trial with every reformatting
applied. Only if that fails does each reformatting get its own trial, to find the cause.
"""

from collections import defaultdict
from collections.abc import Awaitable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from proctor.agents.base import Agent
from proctor.authoring.check.probes import MutantAgent, MutantPlan, OracleChanges
from proctor.authoring.check.report import TaskReport
from proctor.results.schema import TrialResult
from proctor.tasks.model import Task
from proctor_oracle.case import Trajectory
from proctor_oracle.file_equivalents import (
    ReformattedFile,
    generate_reformatted_files,
    passes_declared_checks,
    report_rejected_files,
    suggest_json_check,
)
from proctor_verifier.evidence import Evidence


class AgentRunner(Protocol):
    def __call__(
        self, agent: Agent, tasks: list[Task], **overrides: Any
    ) -> Awaitable[Mapping[str, list[TrialResult]]]: ...


@dataclass(frozen=True)
class PassedOracle:
    """A task whose oracle earned 1, and what that oracle did."""

    report: TaskReport
    task: Task
    evidence: Evidence
    changes: OracleChanges


@dataclass(frozen=True)
class _FormatTrial:
    """A run of the oracle, after which `files` overwrite the outputs of the step `step_name`."""

    oracle: PassedOracle
    step_name: str | None
    files: Sequence[ReformattedFile]

    def build_plan(self) -> MutantPlan:
        changes = self.oracle.changes.steps[self.step_name] if self.step_name else self.oracle.changes
        trajectory = Trajectory(files={file.path: file.content for file in self.files})
        return MutantPlan(trajectory, Trajectory(), changes, self.step_name)

    def split_trial(self) -> Iterator["_FormatTrial"]:
        """Yield a control trial, which writes the files unchanged, and then one for each reformatting."""
        yield replace(self, files=[replace(file, level_by_reformatting={}) for file in self.files])
        for file in self.files:
            yield from (replace(self, files=[copy]) for copy in file.split_reformattings())


async def check_file_formats(oracles: Iterable[PassedOracle], run_agent: AgentRunner) -> None:
    """Report each output file that fails in a format that its prompt allows."""
    trials = [trial for oracle in oracles for trial in _grade_files_on_host(oracle)]
    results = await _run_trials(trials, "reformatter", run_agent)
    failed_trials = [trial for trial, result in zip(trials, results, strict=True) if _is_rejected(result)]
    trial_groups = [list(trial.split_trial()) for trial in failed_trials]
    split_trials = [trial for group in trial_groups for trial in group]
    split_results = iter(await _run_trials(split_trials, "format-isolator", run_agent))
    for group in trial_groups:
        (_, control_result), *outcomes = zip(group, split_results, strict=False)
        # The control fails if the oracle's output is valid only in the trial that wrote it.
        if control_result.status == "passed":
            _report_rejections(outcomes)


def _grade_files_on_host(oracle: PassedOracle) -> Iterator[_FormatTrial]:
    """Report the reformattings that the declarative checks reject. Yield the trials for the others."""
    report = oracle.report
    steps: list[tuple[str | None, str, OracleChanges]] = [
        (step.name, step.prompt, oracle.changes.steps.get(step.name, OracleChanges()))
        for step in oracle.task.steps
    ]
    prompts = []
    for step_name, prompt, changes in steps or [(None, report.spec.prompt, oracle.changes)]:
        prompts.append(prompt)  # An earlier step may have specified the format.
        spec = replace(report.spec, prompt="\n".join(prompts))
        workdir = changes.workdir
        undecided = []
        for file in generate_reformatted_files(spec, changes.list_outputs(), workdir, changes.declared_paths):
            rejected = [
                copy
                for copy in file.split_reformattings()
                if not passes_declared_checks(spec, oracle.evidence, copy, workdir)
            ]
            if rejected:
                paste = suggest_json_check(spec, oracle.evidence, file, workdir)
                report.add_findings([report_rejected_files(rejected, workdir, paste=paste)])
            else:
                undecided.append(file)
        if undecided and spec.has_verifier_script:
            yield _FormatTrial(oracle, step_name, undecided)


async def _run_trials(
    trials: Sequence[_FormatTrial], agent_name: str, run_agent: AgentRunner
) -> list[TrialResult]:
    """Run `trials` as the agent `agent_name`, and return their results in order."""
    tasks = [
        trial.oracle.task.model_copy(update={"suite": f"{trial.oracle.task.suite}~{number}"})
        for number, trial in enumerate(trials, 1)
    ]
    agent = MutantAgent({task.key: trial.build_plan() for task, trial in zip(tasks, trials, strict=True)})
    agent.name = agent_name
    results_by_task = await run_agent(agent, tasks, attempts=1, latency_scale=0)
    results = [results_by_task[task.key][0] for task in tasks]
    for trial, result in zip(trials, results, strict=True):
        if result.reward is None and not result.verifier_failed:
            trial.oracle.report.unchecked_reason = (
                f"the {agent_name}'s trial ended as {result.status}: {result.reason}"
            )
    return results


def _is_rejected(result: TrialResult) -> bool:
    return result.status == "failed" or result.verifier_failed


def _report_rejections(outcomes: Sequence[tuple[_FormatTrial, TrialResult]]) -> None:
    """Add one finding for each rejected path. All `outcomes` belong to one step of one task."""
    rejections_by_path = defaultdict(list)
    for trial, result in outcomes:
        if _is_rejected(result):
            [file] = trial.files
            rejections_by_path[file.path].append((file, result))
    oracle = outcomes[0][0].oracle
    for rejections in rejections_by_path.values():
        files = [file for file, _ in rejections]
        reason = next(iter(rejections[0][1].why), "")
        oracle.report.add_findings([report_rejected_files(files, oracle.changes.workdir, reason)])
