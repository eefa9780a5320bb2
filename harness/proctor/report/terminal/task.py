"""Prints a task's attempts, and the calls and checks of a trial."""

import json
from pathlib import Path

from proctor.errors import UsageError
from proctor.report.formatting import (
    format_cost,
    format_duration,
    format_single_line,
    format_timestamp,
)
from proctor.report.rerun_command import build_rerun_command
from proctor.report.terminal import MAX_ROWS, print_table, print_text
from proctor.results.outcomes import TaskOutcome
from proctor.results.schema import TrialResult
from proctor.results.store import Run, load_evidence
from proctor.utils.phrases import format_count
from proctor_verifier.evidence import Call, Check, Evidence

_MAX_TEXT_CHARS = 2000


def print_task(run: Run, outcome: TaskOutcome, attempt: int | None, *, verbose: bool) -> None:
    """Print a summary of each attempt of `outcome`, then the details of one trial.

    That trial is `attempt`, or else the first that did not pass. With `verbose` and no `attempt`, every trial
    is printed.
    """
    task = outcome.task
    all_trials = outcome.trials + outcome.confirmations
    trials = (
        outcome.trials if attempt is None else [trial for trial in all_trials if trial.attempt == attempt]
    )
    if attempt is not None and not trials:
        raise UsageError(f"task {task.key} has no attempt {attempt} in run {run.record.id}")
    print_text(f"{task.key}  {outcome.status}  with {outcome.agent}", color_statuses=True)
    attempt_count = format_count(task.attempts, "attempt")
    print_text(f"{outcome.passes} of {attempt_count} passed; {task.required_passes} required")
    print_text("\nPrompt")
    print_text(_truncate_text(task.prompt, verbose), indent=2)
    for error in outcome.resumed_errors:
        print_text(f"\nAttempt {error.attempt} was an error before --resume: {error.reason}")
    if len(all_trials) > 1:
        rows = [_format_attempt_row(trial) for trial in all_trials]
        print_table([["Attempt", "Status", "Reason", "Time"], *rows], text_column_count=3)
    if not verbose:
        trials = sorted(trials, key=lambda trial: trial.status == "passed")[:1]
    for trial in trials:
        trial_directory = run.folder / trial.folder
        _print_trial(trial_directory, trial, verbose)
        print_text(f"\nRerun: {build_rerun_command(run.record, trial.agent, task, trial.attempt)}")
        print_text(f"Files: {trial_directory}\n")


def _format_attempt_row(trial: TrialResult) -> list[str]:
    reasons = format_single_line("; ".join(trial.why), 80)
    label = f"{trial.attempt} (extra)" if trial.is_confirmation else str(trial.attempt)
    return [label, trial.status, reasons, format_duration(trial.latency_ms)]


def _print_trial(trial_directory: Path, trial: TrialResult, verbose: bool) -> None:
    metrics = []
    if trial.reward is not None:
        metrics.append(f"reward {trial.reward:g}")
    if trial.latency_ms:
        metrics.append(format_duration(trial.latency_ms))
    if trial.cost_usd:
        metrics.append(format_cost(trial.cost_usd))
    heading = f"\nAttempt {trial.attempt}  {trial.status}  {', '.join(metrics)}"
    print_text(heading.rstrip(), color_statuses=True)
    if trial.reason:
        print_text(trial.reason, indent=2)
    for verdict in trial.earlier:
        print_text(f"{verdict.status} until it was regraded at {format_timestamp(verdict.until)}", indent=2)
    if (trial_directory / "evidence.json").exists():
        _print_evidence(load_evidence(trial_directory), verbose)
    if trial.checks:
        print_text("\nChecks")
    for check in trial.checks:
        _print_check(check, verbose)
    for check_name in trial.not_run:
        print_text(f"not run  {format_single_line(check_name)}", indent=2)


def _print_evidence(evidence: Evidence, verbose: bool) -> None:
    calls = evidence.calls if verbose else evidence.calls[:MAX_ROWS]
    print_text("\nCalls" if calls else "\nNo calls")
    for call_number, call in enumerate(calls, 1):
        _print_call(call_number, call, verbose)
    if omitted_count := len(evidence.calls) - len(calls):
        print_text(f"and {omitted_count:,} more; --verbose shows all", indent=2)
    print_text("\nAnswer")
    print_text(_truncate_text(evidence.answer, verbose) or "(none)", indent=2)


def _print_call(call_number: int, call: Call, verbose: bool) -> None:
    def format_value(value: object) -> str:
        serialized = json.dumps(value, ensure_ascii=False)
        return serialized if verbose else format_single_line(serialized)

    print_text(f"{call_number}. {format_single_line(call.tool)} {format_value(call.args)}", indent=2)
    if call.error:
        response = f"error {format_single_line(call.error.type)}: {format_value(call.error.message)}"
    elif call.succeeded:
        response = f"-> {format_value(call.result)}"
    else:
        response = f"no result: {call.refusal or 'interrupted'}"
    print_text(response, indent=5)


def _print_check(check: Check, verbose: bool) -> None:
    heading = f"{'passed' if check.passed else 'failed'}  {format_single_line(check.name)}"
    if check.calls:
        call_numbers = ", ".join(str(index + 1) for index in check.calls[:10])
        heading += f" (call {call_numbers})"
    print_text(heading, indent=2, color_statuses=True)
    if verbose or not check.passed:
        print_text(check.detail, indent=10)
    if verbose:
        fields = {"expected": check.expected, "actual": check.actual, "reasoning": check.reasoning}
        for name, value in fields.items():
            if value is not None:
                print_text(f"{name}: {value}", indent=10)


def _truncate_text(text: str, verbose: bool) -> str:
    """Strip `text`, and truncate it to _MAX_TEXT_CHARS unless `verbose`."""
    text = text.strip()
    if verbose or len(text) <= _MAX_TEXT_CHARS:
        return text
    return f"{text[:_MAX_TEXT_CHARS]}\n... --verbose shows all"
