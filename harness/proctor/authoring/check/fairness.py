"""Selects the run of the oracle that the fairness rules vary, and adds their findings to a report."""

from collections.abc import Sequence
from dataclasses import replace

from proctor.authoring.check.agent_input import collect_agent_input
from proctor.authoring.check.report import TaskReport
from proctor_oracle.case import Mutant
from proctor_oracle.fairness import check_fairness
from proctor_oracle.mutants import MutantGenerator


def report_unfair_checks(
    report: TaskReport,
    generator: MutantGenerator | None,
    mutants: Sequence[Mutant],
    step_starts: Sequence[int] = (),
) -> None:
    """Check the fairness of the run that `generator` mutates, which is None if the oracle failed.

    If the task has random faults, the oracle's listed calls are replayed without them. The variations then
    do not depend on the seed, and an oracle that fails only because of a fault is still examined.
    """
    spec = report.spec
    if spec.oracle and not step_starts and any(tool.error_rate for tool in spec.tools.values()):
        files = generator.control_evidence.files if generator else {}
        fault_free_spec = replace(spec, has_random_faults=False)
        evidence = fault_free_spec.replay_trajectory(spec.oracle, files)
        if spec.compute_max_reward(evidence) == 1:
            spec, generator = fault_free_spec, MutantGenerator(fault_free_spec, evidence)
            mutants = [*mutants, *generator]
    if generator and spec.compute_max_reward(generator.control_evidence) == 1:
        trajectory = generator.oracle_trajectory
        agent_input = collect_agent_input(report.task, step_starts, has_tool_calls=bool(trajectory.calls))
        report.add_findings(
            check_fairness(spec, agent_input, trajectory, generator.control_evidence, mutants)
        )
