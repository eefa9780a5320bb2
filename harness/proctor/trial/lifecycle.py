"""What surrounds `execute_trial`: skipping, retries, mapping errors to a status, and storing the result."""

import asyncio
import errno
import time
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from proctor.agents.base import NO_LOG_DIRECTORY
from proctor.errors import (
    AgentViolationError,
    MachineError,
    SandboxError,
    TrialCancelledError,
    TrialError,
    UnsupportedTaskError,
    VerifierError,
)
from proctor.models.client import InconclusiveOutageError
from proctor.results import store
from proctor.results.schema import TrialResult
from proctor.tracing import NullTrace, TrialTrace, set_span_error
from proctor.trial.artifacts import ArtifactStore
from proctor.trial.context import Trial
from proctor.trial.grading import grade_violation
from proctor.trial.recorder import TrialRecorder
from proctor.trial.rollouts import RolloutRecorder
from proctor.trial.run import create_recorder, execute_trial
from proctor.trial.stalls import StallMonitor
from proctor.trial.verification.attribution import is_verifier_defect
from proctor.utils.temp_directories import create_locked_directory
from proctor_verifier.evidence import Verdict

MAX_SANDBOX_RETRIES = 2
MAX_OUTAGE_RETRIES = 2


async def run_trial(trial: Trial) -> TrialResult:
    """Run `trial` and store its result. Retry only after a SandboxError or an InconclusiveOutageError."""
    result = create_initial_result(trial)
    with store_result_on_exit(trial, result), _ensure_trial_directory(trial) as trial:
        if skip_reason := trial.get_skip_reason():
            if trial.has_directory:
                store.create_trial_directory(trial.directory)
            raise UnsupportedTaskError(skip_reason)
        outage_count = 0
        while True:
            try:
                await _run_trial_once(trial, result, is_outage_recurring=outage_count == MAX_OUTAGE_RETRIES)
                break
            except InconclusiveOutageError as error:
                if not trial.agent.is_repeatable:
                    raise
                outage_count += 1
                _record_retry(trial, result, error)
            except SandboxError as error:
                if result.retries >= MAX_SANDBOX_RETRIES or not trial.agent.is_repeatable:
                    raise
                await asyncio.sleep(2**result.retries)
                _record_retry(trial, result, error)
    return result


def _record_retry(trial: Trial, result: TrialResult, error: TrialError) -> None:
    result.retries += 1
    result.retry_reason = trial.redactor.redact_value(_describe_error(error), is_truncated=True)


def create_initial_result(trial: Trial) -> TrialResult:
    """Return the result of a trial that has not finished, which has the status `error`."""
    backend = trial.backend
    return TrialResult(
        agent=trial.agent.name,
        suite=trial.task.suite,
        task=trial.task.id,
        attempt=trial.attempt,
        status="error",
        sandbox=backend.name if backend else "none",
        started_at=datetime.now(UTC),
    )


@contextmanager
def store_result_on_exit(trial: Trial, result: TrialResult) -> Iterator[None]:
    """Store `result` when the block exits, with the status that corresponds to any exception it raised.

    Every Exception is suppressed, so that the other trials continue. asyncio.CancelledError propagates.
    """
    start_time = time.monotonic()
    try:
        yield
    except UnsupportedTaskError as error:
        result.status = "skipped"
        result.reason = str(error)
    except TrialCancelledError as error:
        result.status = "cancelled"
        result.reason = str(error)
    except asyncio.CancelledError:
        result.status = "cancelled"
        result.reward = None
        result.reason = "the run was interrupted"
        raise
    except Exception as error:
        _set_error_status(result, _describe_error(error), error)
    finally:
        result.duration_ms = round((time.monotonic() - start_time) * 1000, 1)
        # Every report, export and terminal summary is rendered from this result.
        if (redactor := trial.redactor).secrets:
            result.reason, result.checks = redactor.redact_value(
                (result.reason, result.checks), is_truncated=True
            )
        try:
            if trial.has_directory:
                store.save_result(trial.directory, result)
        except OSError as error:
            _set_error_status(result, f"cannot store the result: {error}", error)
            with suppress(OSError):
                (trial.directory / "verifier/reward.txt").unlink()


@contextmanager
def _ensure_trial_directory(trial: Trial) -> Iterator[Trial]:
    """Yield `trial`, with a temporary directory if it has none and its sandbox needs one for logs."""
    if trial.has_directory or not trial.backend:
        yield trial
        return
    with create_locked_directory("trial") as directory:
        yield replace(trial, run_context=replace(trial.run_context, output_directory=directory))


def _open_trace(trial: Trial, result: TrialResult) -> AbstractContextManager[TrialTrace]:
    """Empty the directory of `trial`, and start the trace in it."""
    if not trial.has_directory:
        return nullcontext(NullTrace(trial.redactor))
    store.create_trial_directory(trial.directory)
    attributes = {f"proctor.{name}": getattr(result, name) for name in ("agent", "suite", "task", "attempt")}
    trace_path = trial.directory / "trace.jsonl"
    return trial.run_context.tracing.open_trial_trace(trace_path, trial.task.key, attributes, trial.redactor)


async def _run_trial_once(trial: Trial, result: TrialResult, *, is_outage_recurring: bool) -> None:
    """Execute `trial` in an empty directory, store its evidence even if it raises, and update `result`."""
    with _open_trace(trial, result) as trace:
        recorder = create_recorder(trial, trace)
        artifacts = ArtifactStore(
            trial.directory if trial.has_directory else NO_LOG_DIRECTORY, trace.redactor
        )
        recorder.model_client.is_outage_recurring = is_outage_recurring
        rollout_recorder = _start_rollout(trial, recorder)
        stall_monitor = StallMonitor()
        try:
            with recorder:
                verdict = await execute_trial(trial, recorder, artifacts)
        except AgentViolationError as violation:
            verdict = grade_violation(violation, recorder)
            result.verifier_failed = is_verifier_defect(violation)
        except BaseException as error:
            set_span_error(trace.root_span, type(error).__name__, str(error))
            raise
        finally:
            stall_monitor.close()
            set_measurements(result, recorder)
            result.rollout = rollout_recorder.build_rollout(recorder.model_client.trial_id)
            if trial.has_directory:
                _save_records(trial.directory, recorder, artifacts)
        if verdict.reward < 1 and recorder.failure:
            stall_monitor.raise_if_stalled(trial.task.agent.timeout_sec)
        trace.root_span.set_attribute("proctor.reward", verdict.reward)
    set_verdict(result, verdict, recorder.failure)


def _start_rollout(trial: Trial, recorder: TrialRecorder) -> RolloutRecorder:
    """Record the model calls only for training, because a large run cannot keep all of them in memory."""
    rollout_recorder = RolloutRecorder(recorder.trace.redactor)
    context = trial.run_context
    recorder.model_client.requests_token_ids = context.options.token_ids
    if context.options.token_ids or context.keeps_rollouts:
        recorder.model_client.agent_reply_listeners.append(rollout_recorder.record_exchange)
    return rollout_recorder


def _save_records(directory: Path, recorder: TrialRecorder, artifacts: ArtifactStore) -> None:
    redactor = recorder.trace.redactor
    if recorder.grader_outputs:
        store.save_grader_outputs(
            directory, redactor.redact_value(recorder.grader_outputs, is_truncated=True)
        )
    artifacts.write_manifest()
    store.save_evidence(directory, redactor.redact_value(recorder.build_evidence()))


def set_measurements(result: TrialResult, recorder: TrialRecorder) -> None:
    """Copy the image, call count and latency into `result`, and add the usage to that of earlier retries."""
    result.image = recorder.image_id
    result.tool_calls = len(recorder.gateway_session.calls)
    duration_sec = recorder.agent_duration_sec
    result.latency_ms = None if duration_sec is None else round(duration_sec * 1000, 1)
    model_client = recorder.model_client
    if model_client.call_count:
        result.add_usage(model_client.input_tokens, model_client.output_tokens, model_client.cost_usd)


def set_verdict(result: TrialResult, verdict: Verdict, agent_failure: str | None) -> None:
    result.status = "passed" if verdict.reward == 1 else "failed"
    result.reason = agent_failure
    result.reward = verdict.reward
    result.checks = verdict.checks
    result.scores = verdict.scores
    result.not_run = verdict.not_run


def _set_error_status(result: TrialResult, reason: str, error: Exception) -> None:
    result.status = "error"
    result.reward = None
    result.reason = reason
    *_, (frame, line_number) = traceback.walk_tb(error.__traceback__)
    result.error_origin = f"{type(error).__name__} at {Path(frame.f_code.co_filename).name}:{line_number}"
    result.machine_failed = isinstance(error, MachineError | OSError)
    result.verifier_failed = isinstance(error, VerifierError)


def _describe_error(error: Exception) -> str:
    """Return the reason to store for `error`, without lone surrogates."""
    is_expected = isinstance(error, TrialError | OSError)
    reason = str(error) if is_expected else f"internal error in Proctor: {error!r}"
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        reason += "; free disk space for the run directory and for temporary files, and use --resume"
    return reason.encode(errors="replace").decode()
