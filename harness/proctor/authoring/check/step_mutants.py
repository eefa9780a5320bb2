"""Mutants of a multi-step task. Each changes one step, and runs the oracle in the others."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, zip_longest

from proctor.authoring.check.probes import MutantPlan, OracleChanges
from proctor.tasks.model import Step, Task
from proctor_oracle.case import Mutant, TaskSpec, Trajectory
from proctor_oracle.file_mutants import generate_file_mutants
from proctor_verifier.evidence import Evidence


def generate_step_mutants(
    task: Task, spec: TaskSpec, oracle_evidence: Evidence, changes: OracleChanges
) -> Iterator[tuple[Mutant, MutantPlan]]:
    """Yield the mutants of the steps in round-robin order, so that a limit on trials omits no step."""
    mutants_by_step = [
        _generate_mutants_of_step(task, step, spec, oracle_evidence, changes.steps[step.name])
        for step in task.steps
        if step.name in changes.steps
    ]
    yield from filter(None, chain.from_iterable(zip_longest(*mutants_by_step)))


def _generate_mutants_of_step(
    task: Task, step: Step, spec: TaskSpec, oracle_evidence: Evidence, changes: OracleChanges
) -> Iterator[tuple[Mutant, MutantPlan]]:
    remedy = "make the step's tests require its work"
    skipped_step = Mutant(
        "step-skipped", "error", "doing nothing", Trajectory(), oracle_evidence, remedy, list, "step"
    )
    file_mutants = generate_file_mutants(
        replace(spec, prompt=step.prompt),
        Trajectory(),
        oracle_evidence,
        changes.list_outputs(),
        changes.workdir,
        changes.declared_paths,
    )
    # The author of such a task accepts a later step that repairs an earlier one.
    is_step_ungraded = task.step_reward == "final" and step is not task.steps[-1]
    for mutant in (skipped_step, *file_mutants):
        oracle_trajectory = None if mutant is skipped_step else Trajectory()
        oracle_changes = OracleChanges() if mutant is skipped_step else changes
        yield (
            replace(
                mutant,
                level="advice" if is_step_ungraded and mutant.level == "error" else mutant.level,
                description=f"in step {step.name}, {mutant.description}",
                cause=f"{step.name}: {mutant.cause}",
            ),
            MutantPlan(mutant.trajectory, oracle_trajectory, oracle_changes, step.name),
        )
