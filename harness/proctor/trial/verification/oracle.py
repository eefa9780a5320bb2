"""Runs a task's oracle on demand, to learn what a correct solution changes and how it must be verified."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from proctor.agents.reference import OracleAgent
from proctor.errors import AgentViolationError, MachineError, TrialError
from proctor.results import store
from proctor.trial.artifacts import ArtifactStore
from proctor.trial.context import Trial
from proctor.trial.verification.oracle_outcome import OracleOutcome


async def get_oracle_outcome(trial: Trial) -> OracleOutcome | None:
    """Return the outcome of the oracle of `trial.task`, which is computed once per run and task digest.

    Return None if the task has no oracle that can run, or if `trial` is the one that computes the outcome.
    """
    if trial.recorded_outcome or OracleAgent().get_skip_reason(trial.task):
        return None
    cache, digest = trial.run_context.oracle_cache, trial.task.digest
    async with cache.locks[digest]:
        if digest not in cache.outcomes:
            cache.outcomes[digest] = await _compute_outcome(trial)
    return cache.outcomes[digest]


async def rerun_oracle(trial: Trial, outcome: OracleOutcome) -> OracleOutcome:
    """Return the outcome of a new run of the oracle, in the same mode as `outcome`. It is not cached."""
    return await _run_oracle(trial, OracleOutcome(shares_directories=outcome.shares_directories))


async def _compute_outcome(trial: Trial) -> OracleOutcome:
    """Run the oracle, and run it again with shared directories if their absence may be why it failed."""
    isolated = await _run_oracle(trial, OracleOutcome())
    if isolated.has_passed or not isolated.has_left_processes:
        return isolated
    shared = await _run_oracle(trial, OracleOutcome(shares_directories=True))
    return shared if shared.total_reward > isolated.total_reward else isolated


async def _run_oracle(trial: Trial, outcome: OracleOutcome) -> OracleOutcome:
    """Fill in and return `outcome`. Nothing is stored. A MachineError propagates, so it is not cached."""
    from proctor.trial.run import create_recorder, execute_steps  # Those phases call this module.

    with TemporaryDirectory(prefix="proctor-oracle-") as directory:
        run_context = replace(trial.run_context, output_directory=Path(directory))
        oracle_trial = Trial(run_context, OracleAgent(), trial.task, 1, recorded_outcome=outcome)
        store.create_trial_directory(oracle_trial.directory)
        trace_path = oracle_trial.directory / "trace.jsonl"
        attributes = {"proctor.oracle_for": trial.name}
        try:
            with (
                run_context.tracing.open_trial_trace(
                    trace_path, trial.task.key, attributes, trial.redactor
                ) as trace,
                create_recorder(oracle_trial, trace) as recorder,
            ):
                artifacts = ArtifactStore(oracle_trial.directory, trial.redactor)
                await execute_steps(oracle_trial, recorder, artifacts, outcome.script_results)
        except MachineError:
            raise
        except (TrialError, AgentViolationError) as error:
            outcome.error = error
    return outcome
