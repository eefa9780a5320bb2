"""Decides whether a verifier's error, or an anomaly in its run, is the agent's doing or the task's.

The reference is the oracle's run. Without a graded oracle, it is a control run without the agent's work.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace

from proctor.errors import AgentViolationError, SandboxError, TrialError, VerifierError
from proctor.trial.context import TrialStep
from proctor.trial.verification.anomalies import Anomaly, Parametrization, find_removed_parameters
from proctor.trial.verification.oracle import get_oracle_outcome, rerun_oracle
from proctor.trial.verification.oracle_outcome import OracleOutcome
from proctor.trial.verification.rewards import DependencyError
from proctor_verifier.evidence import Check, ScriptResult

MAX_ANOMALY_CHECKS = 50


class VerifierLimitError(TrialError):
    """The verifier exceeded its limit of time, memory, processes or storage."""


@dataclass
class ScriptResultWithAnomalies(ScriptResult):
    """A verifier's result, with the anomalies of its run. Those are not stored."""

    anomalies: Sequence[Anomaly] = ()
    parametrization: Parametrization = field(default_factory=Parametrization)


ControlRunner = Callable[[], Awaitable[ScriptResultWithAnomalies]]


async def is_error_caused_by_agent(error: TrialError, step: TrialStep, run_control: ControlRunner) -> bool:
    """Return True if the verifier of `step`, which raised `error`, works on other work than the agent's."""
    outcome = await get_oracle_outcome(step.trial) if not step.trial.is_oracle else None
    if outcome and outcome.error and is_verifier_defect(outcome.error):
        return False
    is_oracle_graded = await _get_oracle_result(step) is not None
    # The oracle's run may be old, so it does not show that a package index is reachable now.
    if is_oracle_graded and not isinstance(error, DependencyError):
        return True
    # A control run cannot grade a verifier that stops at its first failure, as under `set -e`.
    if isinstance(error, VerifierError) and error.is_explained_by_agent_work and not step.trial.is_oracle:
        return True
    control = await _run_control(run_control)
    if outcome and is_oracle_graded and isinstance(control, DependencyError):
        return await _does_installation_need_solution(step, outcome, run_control)
    if isinstance(control, TrialError):
        return is_oracle_graded and not isinstance(control, VerifierLimitError)
    return True


async def _does_installation_need_solution(
    step: TrialStep, outcome: OracleOutcome, run_control: ControlRunner
) -> bool:
    """Return True if the verifier installs its dependencies only on a solution, such as a repaired pip.

    The control run follows the oracle's, so the end of a package index's outage does not look like that.
    """
    if _find_step_result(step, await rerun_oracle(step.trial, outcome)) is None:
        return False
    return isinstance(await _run_control(run_control), DependencyError)


def is_verifier_defect(error: BaseException) -> bool:
    """Return True if `error` is, or attributes to the agent, a missing or invalid reward or a broken test."""
    return VerifierError in (type(error), type(error.__cause__))


async def grade_anomalies(
    result: ScriptResultWithAnomalies, step: TrialStep, run_control: ControlRunner
) -> ScriptResultWithAnomalies:
    """Return `result` with a check for each anomaly. One that the reference run lacks makes the reward 0."""
    anomalies = [anomaly for anomaly in result.anomalies if anomaly.affects_reward]
    if (
        result.reward
        and result.parametrization.changed_paths
        and (oracle_result := await _get_oracle_result(step))
    ):
        anomalies += find_removed_parameters(result.parametrization, oracle_result.parametrization)
    if not anomalies or result.reward == 0:
        return result
    normal_names = await _find_normal_names(anomalies, step, run_control)
    anomalies.sort(key=lambda anomaly: anomaly.name in normal_names)
    checks = [
        Check(anomaly.name, anomaly.name in normal_names, anomaly.detail)
        for anomaly in anomalies[:MAX_ANOMALY_CHECKS]
        if anomaly.is_skip or anomaly.name not in normal_names
    ]
    reward = result.reward if all(check.passed for check in checks) else 0.0
    return replace(result, reward=reward, checks=[*checks, *result.checks])


async def _find_normal_names(
    anomalies: Sequence[Anomaly], step: TrialStep, run_control: ControlRunner
) -> set[str]:
    """Return the names of the anomalies that the verifier of `step` has whatever the agent does."""
    if step.trial.is_oracle:
        return {anomaly.name for anomaly in anomalies}
    if oracle_result := await _get_oracle_result(step):
        return {anomaly.name for anomaly in oracle_result.anomalies}
    # A control run lacks every output, so its skips and failures show nothing about the task.
    omissions = [anomaly for anomaly in anomalies if anomaly.is_skip or anomaly.is_uncollected]
    names = {anomaly.name for anomaly in omissions if not anomaly.depends_on_agent}
    if len(omissions) < len(anomalies):
        control = await _run_control(run_control)
        if isinstance(control, ScriptResultWithAnomalies):
            names |= {
                anomaly.name
                for anomaly in control.anomalies
                if not (anomaly.is_skip or anomaly.is_uncollected)
                and (anomaly.affects_reward or not anomaly.is_failure)
            }
    return names


async def _get_oracle_result(step: TrialStep) -> ScriptResultWithAnomalies | None:
    """Return the oracle's result for `step`, or None if it has none or `step` is the oracle's own."""
    return _find_step_result(step, None if step.trial.is_oracle else await get_oracle_outcome(step.trial))


def _find_step_result(step: TrialStep, outcome: OracleOutcome | None) -> ScriptResultWithAnomalies | None:
    graded_step_names = [other.name for other in step.trial.steps if other.task.verifier]
    results = dict(zip(graded_step_names, outcome.script_results if outcome else (), strict=False))
    result = results.get(step.name)
    return result if isinstance(result, ScriptResultWithAnomalies) else None


async def _run_control(run_control: ControlRunner) -> ScriptResultWithAnomalies | TrialError:
    """Return the result of a control run, or the error that its verifier caused."""
    try:
        return await run_control()
    except SandboxError:
        raise
    except AgentViolationError as error:
        return VerifierError(str(error))
    except TrialError as error:
        return error
