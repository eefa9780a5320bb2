"""Runs a step's verifier script on the agent's work, and reads its result."""

import asyncio
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, closing, nullcontext
from pathlib import Path

from proctor.errors import AgentViolationError, VerifierError
from proctor.gateway.egress import EgressProxy
from proctor.guest.assemble import build_shell_command
from proctor.sandbox.base import ExitStatus, Sandbox
from proctor.sandbox.bundle import TransferLimits
from proctor.tasks.model import Verifier
from proctor.tracing import TrialTrace
from proctor.trial.artifacts import ARTIFACT_LIMITS, MB, ArtifactStore
from proctor.trial.context import TrialStep
from proctor.trial.outputs import AgentOutputs
from proctor.trial.provisioning import build_sandbox_env
from proctor.trial.recorder import TrialRecorder
from proctor.trial.verification.anomalies import (
    find_anomalies,
    is_explained_by_agent_work,
    read_parametrization,
)
from proctor.trial.verification.attribution import (
    ScriptResultWithAnomalies,
    VerifierLimitError,
    grade_anomalies,
    is_error_caused_by_agent,
)
from proctor.trial.verification.notes import UNSHARED_NOTE, add_sandbox_difference_checks
from proctor.trial.verification.placement import shares_directories, start_verifier_sandbox
from proctor.trial.verification.provisioning import (
    build_verifier_env,
    install_tests,
    upload_evidence,
)
from proctor.trial.verification.pytest_records import parse_pytest_log, wrap_argv_with_record_pipe
from proctor.trial.verification.rewards import (
    REPORT_PATHS,
    DependencyError,
    parse_pytest_result,
    parse_script_result,
)
from proctor_verifier.evidence import Evidence, ScriptResult

REPORT_LIMITS = TransferLimits(max_file_bytes=16 * MB, max_total_bytes=32 * MB, max_entries=100)
PYTEST_COMMAND = re.compile(r"(?m)^[^#\n]*\bpytest\b")
PYTEST_ARGV = ("python3", "/.proctor/guest/grading/run_pytest.py", "-rA", "-o", "python_files=test_*.py")


async def run_verifier(
    step: TrialStep, outputs: AgentOutputs | None, recorder: TrialRecorder, artifacts: ArtifactStore
) -> ScriptResult:
    """Run the verifier script of `step` on `outputs`, and return its reward and checks.

    An agent could break the verifier to turn a 0 into an error. Raise AgentViolationError if it did.
    """
    evidence, trace = recorder.build_evidence(), recorder.trace

    async def run_control() -> ScriptResultWithAnomalies:
        return await _run_script(step, None, Evidence([], ""), trace, artifacts, "control-stdout.txt")

    with recorder.open_verifier_span(step.name):
        try:
            try:
                result = await _run_script(step, outputs, evidence, trace, artifacts)
            except DependencyError:  # A failed download may succeed on a retry.
                artifacts.remove_files("/logs/verifier", step.path_prefix)
                result = await _run_script(step, outputs, evidence, trace, artifacts)
        except (VerifierLimitError, VerifierError) as error:
            if await is_error_caused_by_agent(error, step, run_control):
                message = f"the verifier fails because of the agent's work: {error}"
                if outputs and outputs.has_live_processes and not await shares_directories(step):
                    message += f"\n{UNSHARED_NOTE}"
                raise AgentViolationError(message) from error
            raise
        return await grade_anomalies(result, step, run_control)


async def _run_script(
    step: TrialStep,
    outputs: AgentOutputs | None,
    evidence: Evidence,
    trace: TrialTrace,
    artifacts: ArtifactStore,
    log_name: str = "test-stdout.txt",
) -> ScriptResultWithAnomalies:
    """Run the verifier once, and write its output to `log_name`. `outputs` is None for a control run."""
    verifier = step.task.verifier
    assert verifier
    environment = verifier.environment or step.task.environment
    script_path = _find_script(verifier)
    log_path = step.directory / "verifier" / log_name
    pytest_records = bytearray()
    script_source = script_path.read_text(errors="replace") if script_path else ""
    async with start_verifier_sandbox(step, outputs, script_source) as prepared:
        sandbox = prepared.sandbox
        user = verifier.user or sandbox.image.user
        env = build_sandbox_env(sandbox, environment)
        await install_tests(sandbox, verifier, user)
        await upload_evidence(step, sandbox, evidence, trace if outputs else None, env)
        await sandbox.start_monitoring(environment, has_soft_limits=step.task.has_soft_limits)
        link_monitor, mirror = prepared.link_monitor, prepared.live_mirror
        async with (
            mirror.follow_changes() if mirror else nullcontext(),
            _serve_egress_proxy(sandbox, verifier, trace) as proxy_env,
        ):
            if link_monitor:
                await link_monitor.record_versions()
            if outputs and outputs.has_live_processes:
                await outputs.source.sandbox.resume_processes()
            sandbox.is_untrusted = outputs is not None
            with trace.redactor.open_log(log_path) as write_log:
                exit_status = await sandbox.run_command(
                    wrap_argv_with_record_pipe(_build_verifier_argv(verifier, script_path)),
                    user=user,
                    timeout=verifier.timeout_sec,
                    stdout=write_log,
                    stderr=pytest_records.extend,
                    cwd=verifier.workdir,
                    env=build_verifier_env(step, prepared, env | proxy_env),
                )
            await sandbox.kill_processes()
            written_files = await link_monitor.find_written_files() if link_monitor else []
            if mirror and written_files:  # A service's own writes do not show a link to the tests' files.
                updated_paths = await mirror.list_updated_paths()
                written_files = [shared for shared in written_files if shared.real_path not in updated_paths]
            reports = await _download_reports(sandbox)
            if outputs:
                await _copy_logs(step, sandbox, artifacts)

    _raise_if_over_limit(exit_status, verifier)
    result = await asyncio.to_thread(
        _parse_result, verifier, script_source, reports, pytest_records, log_path
    )
    if link_monitor and result.reward:
        await link_monitor.raise_if_forged(step, written_files)
    return add_sandbox_difference_checks(result, prepared)


def _parse_result(
    verifier: Verifier,
    script_source: str,
    reports: Mapping[str, bytes | None],
    pytest_records: bytearray,
    log_path: Path,
) -> ScriptResultWithAnomalies:
    pytest_log = parse_pytest_log(pytest_records)
    script_path = _find_script(verifier)
    try:
        if script_path or verifier.baked:
            script_path = script_path or verifier.folder / "test.sh"
            result = parse_script_result(reports, pytest_log, log_path, script_path, verifier.reward_range)
        else:
            result = parse_pytest_result(pytest_log, log_path, verifier.folder)
    except VerifierError as error:
        error.is_explained_by_agent_work = is_explained_by_agent_work(
            pytest_log, has_reward_file=bool(reports)
        )
        raise
    return ScriptResultWithAnomalies(
        result.reward,
        result.checks,
        find_anomalies(pytest_log, result.reward, expects_pytest=bool(PYTEST_COMMAND.search(script_source))),
        read_parametrization(pytest_log),
        metrics=result.metrics,
    )


def _find_script(verifier: Verifier) -> Path | None:
    """Return the host path of the verifier's test.sh, or None if it has none on the host."""
    for directory in (verifier.folder, verifier.underlay):
        if directory and (directory / "test.sh").is_file():
            return directory / "test.sh"
    return None


def _build_verifier_argv(verifier: Verifier, script_path: Path | None) -> Sequence[str]:
    if script_path or verifier.baked:
        return build_shell_command(f"{verifier.path}/test.sh")
    return [*PYTEST_ARGV, verifier.path]


@asynccontextmanager
async def _serve_egress_proxy(
    sandbox: Sandbox, verifier: Verifier, trace: TrialTrace
) -> AsyncIterator[dict[str, str]]:
    """Serve the proxy for the verifier's allowlist, if it has one. Yield the variables that select it."""
    if verifier.network_mode != "allowlist":
        yield {}
        return
    proxy = EgressProxy(verifier.allowed_hosts, trace, trace.root_span)
    try:
        yield await proxy.start_listening(sandbox.connection)
    finally:
        await proxy.close()


async def _download_reports(sandbox: Sandbox) -> dict[str, bytes | None]:
    """Return the content of each of REPORT_PATHS that the verifier wrote."""
    unsafe_markers = await sandbox.list_directories(["/run/verifier/unsafe"])
    if any(unsafe_markers.values()):
        raise AgentViolationError("the agent's code prevented the cleanup that follows an `as-agent` command")
    with closing(await sandbox.download_files(REPORT_PATHS, REPORT_LIMITS)) as bundle:
        return bundle.read_contents()


async def _copy_logs(step: TrialStep, sandbox: Sandbox, artifacts: ArtifactStore) -> None:
    with closing(await sandbox.download_files(["/logs/verifier"], ARTIFACT_LIMITS)) as bundle:
        await asyncio.to_thread(artifacts.copy_files, bundle, bundle.entries, step.path_prefix)


def _raise_if_over_limit(exit_status: ExitStatus, verifier: Verifier) -> None:
    if exit_status.timed_out or exit_status.exceeded_limit:
        limit = exit_status.exceeded_limit or f"{verifier.timeout_sec:g} s (verifier.timeout_sec)"
        raise VerifierLimitError(f"the verifier exceeded its limit of {limit}")
