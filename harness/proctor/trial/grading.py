"""Computes the verdict from a trial's evidence, script results and judge. It needs no sandbox and no file."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import TypeVar

from proctor.errors import AgentViolationError, TrialError
from proctor.models.client import InconclusiveOutageError, ModelClient
from proctor.models.judge import JudgeRefusalError, request_judgement
from proctor.results.store import GraderOutputs, compute_judge_request_key
from proctor.tasks.model import Task
from proctor.trial.mock_engines import attach_oracle_run
from proctor.trial.recorder import TrialRecorder
from proctor_verifier.evidence import Check, Evidence, ScriptResult, Verdict
from proctor_verifier.expected import Expected
from proctor_verifier.judge import Judgement, JudgeRequest, build_judge_requests
from proctor_verifier.reward import grade_evidence

T = TypeVar("T")

_PASSING_JUDGEMENT = Judgement(verdict="pass", score=1, reasoning="")
_NO_TOOL_LIST = Expected(allow_unlisted_calls=True)
"""The checks of a task that has only a verifier script. As in Harbor, the script decides its reward."""


async def grade_trial(
    task: Task,
    recorder: TrialRecorder,
    script_results: Sequence[ScriptResult] = (),
    *,
    uses_thread: bool = True,
) -> Verdict:
    """Grade the evidence in `recorder`, together with the `script_results` of the steps that ran.

    If `uses_thread` is False, grading suspends only to call a model.
    Raise TrialError if a provider outage, rather than the agent, may be why the reward is below 1.
    """
    span = recorder.start_verify_span()
    model_client = recorder.model_client
    model_client.span = span
    script_result = _combine_script_results(task, script_results)
    timeout_sec = min((step.agent.timeout_sec for step in task.steps), default=task.agent.timeout_sec)
    outage = await model_client.diagnose_outage(recorder.agent_duration_sec or 0, timeout_sec)
    # Recorded before grading can raise, so that regrading never gives 0 to a trial that an outage cut short.
    if outage or script_result or (task.expected and task.expected.has_judge_checks):
        recorder.grader_outputs = GraderOutputs(script=script_result, outage=outage)

    engine = recorder.gateway_session.mock_engine
    evidence = await attach_oracle_run(
        task, recorder.build_evidence(), engine.executor, has_exception=bool(engine.first_exception)
    )
    redactor = recorder.trace.redactor
    if redactor.secrets:
        depends_on_redacted_text = await _call_function(
            uses_thread, is_graded_differently, task, evidence, redactor.redact_value(evidence), script_result
        )
        if depends_on_redacted_text:
            recorder.grader_outputs = recorder.grader_outputs or GraderOutputs()
            recorder.grader_outputs.depends_on_redacted_text = True
    judgement_cache = recorder.grader_outputs.judgements if recorder.grader_outputs else None
    verdict = await fetch_judgements_and_grade(
        task, evidence, model_client, script_result, judgement_cache, uses_thread=uses_thread
    )
    if verdict.reward < 1:
        if outage and not verdict.has_irreversible_failure:
            raise (InconclusiveOutageError if model_client.is_outage_inconclusive else TrialError)(outage)
        # This is a failure and not an error: any agent could request an unavailable model to avoid a 0.
        if model_client.model_access_error:
            access_check = Check("model_access", False, model_client.model_access_error)
            verdict = replace(verdict, checks=[access_check, *verdict.checks])
    span.set_attribute("gen_ai.evaluation.score.value", verdict.reward)
    span.set_attribute("gen_ai.evaluation.score.label", "pass" if verdict.reward == 1 else "fail")
    return verdict


def grade_violation(violation: AgentViolationError, recorder: TrialRecorder) -> Verdict:
    """Record `violation` as the agent's failure, and return a reward of 0 without running any check."""
    recorder.record_violation(violation)
    return Verdict(0.0, [Check("conduct", False, str(violation))])


async def fetch_judgements_and_grade(
    task: Task,
    evidence: Evidence,
    model_client: ModelClient,
    script_result: ScriptResult | None = None,
    judgement_cache: dict[str, Judgement] | None = None,
    *,
    uses_thread: bool = True,
) -> Verdict:
    """Grade `evidence`, sending the judge model, if there is one, each request not in `judgement_cache`.

    `judgement_cache` is keyed by `compute_judge_request_key`, and new judgements are added to it.
    Raise TrialError or TrialCancelledError if a judgement that could affect the reward is unavailable.
    """
    cache = {} if judgement_cache is None else judgement_cache
    requests = build_task_judge_requests(task, evidence)
    errors = await _fetch_judgements(task, requests, model_client, cache) if requests else []
    cache_keys = {request.name: compute_judge_request_key(request) for request in requests}
    judgements = {name: cache[key] for name, key in cache_keys.items() if key in cache}
    if not errors:
        return await _call_function(
            uses_thread, grade_with_judgements, task, evidence, script_result, judgements
        )

    # If the reward is 0 even when every missing judgement passes, breaking the judge must not avoid that 0.
    unjudged_names = [name for name in cache_keys if name not in judgements]
    judgements |= dict.fromkeys(unjudged_names, _PASSING_JUDGEMENT)
    best_verdict = await _call_function(
        uses_thread, grade_with_judgements, task, evidence, script_result, judgements
    )
    if best_verdict.reward or not isinstance(errors[0], TrialError):
        raise errors[0]
    checks = [check for check in best_verdict.checks if check.name not in unjudged_names]
    return Verdict(
        0.0, checks, not_run=unjudged_names, has_irreversible_failure=best_verdict.has_irreversible_failure
    )


async def _call_function(uses_thread: bool, function: Callable[..., T], *arguments: object) -> T:
    """A thread keeps the grading of a huge answer from delaying other trials' tool calls."""
    return await asyncio.to_thread(function, *arguments) if uses_thread else function(*arguments)


def grade_with_judgements(
    task: Task, evidence: Evidence, script_result: ScriptResult | None, judgements: Mapping[str, Judgement]
) -> Verdict:
    """Grade `evidence` without calling a model. `judgements` is keyed by check name."""
    try:
        return grade_evidence(
            task.expected or (None if task.tools else _NO_TOOL_LIST),
            evidence,
            state=task.state,
            scoring=task.thresholds,
            partial=task.reward == "partial",
            script=script_result,
            judgements=judgements,
        )
    except ValueError as error:
        raise TrialError(f"{task.source}: {error}") from None


def is_graded_differently(
    task: Task, first: Evidence, second: Evidence, script_result: ScriptResult | None
) -> bool:
    """Return True if a check result or a judge's prompt differs between `first` and `second`."""

    def summarize_grading(evidence: Evidence) -> object:
        requests = build_task_judge_requests(task, evidence)
        judgements = {request.name: _PASSING_JUDGEMENT for request in requests}
        checks = grade_with_judgements(task, evidence, script_result, judgements).checks
        return [request.prompt for request in requests], [check.passed for check in checks]

    return first != second and summarize_grading(first) != summarize_grading(second)


def build_task_judge_requests(task: Task, evidence: Evidence) -> list[JudgeRequest]:
    """Return one request per judge check of `task`, each with the conversation that the agent was given."""
    if not (task.expected and task.expected.has_judge_checks):
        return []
    turns = [("system", task.system), ("date", task.now)]
    turns += [(message.role, message.content) for message in task.messages]
    if evidence.opening or turns[-1][1] != task.prompt:
        turns.append(("user", evidence.opening or task.prompt))
    conversation = "\n\n".join(f"{role}: {content}" for role, content in turns if content)
    return build_judge_requests(task.expected, evidence, conversation)


async def _fetch_judgements(
    task: Task, requests: Sequence[JudgeRequest], model_client: ModelClient, cache: dict[str, Judgement]
) -> list[BaseException]:
    """Add the judgement of each of `requests` that `cache` lacks, concurrently. Return the errors."""
    if not model_client.judge_model:
        return []
    requests_by_key = {compute_judge_request_key(request): request for request in requests}

    async def fetch_judgement(key: str) -> None:
        cache[key] = await _judge_agent_output(task, requests_by_key[key], model_client)

    missing_keys = [key for key in requests_by_key if key not in cache]
    outcomes = await asyncio.gather(*map(fetch_judgement, missing_keys), return_exceptions=True)
    return [outcome for outcome in outcomes if outcome is not None]


async def _judge_agent_output(task: Task, request: JudgeRequest, model_client: ModelClient) -> Judgement:
    """Return the judgement of `request`. It is a failure if the judge refuses only this agent's output."""
    try:
        return await _request_or_replay_judgement(request, model_client)
    except JudgeRefusalError as refusal:
        paths = task.expected.list_file_paths() if task.expected else []
        control_evidence = Evidence(calls=[], answer="I do not know.", files=dict.fromkeys(paths, ""))
        control_requests = {
            control.name: control for control in build_task_judge_requests(task, control_evidence)
        }
        await request_judgement(control_requests[request.name], model_client)
        return Judgement(verdict="fail", score=0, reasoning=f"The agent's output was refused. {refusal}")


async def _request_or_replay_judgement(request: JudgeRequest, model_client: ModelClient) -> Judgement:
    """Request a judgement. A replay also accepts a recording that was made before judges saw commentary."""
    try:
        return await request_judgement(request, model_client)
    except TrialError:
        if request.without_commentary and model_client.providers.is_offline:
            with suppress(TrialError):
                return await request_judgement(request.without_commentary, model_client)
        raise


def _combine_script_results(task: Task, results: Sequence[ScriptResult]) -> ScriptResult | None:
    """Merge the steps' results as `task.step_reward` specifies, prefixing each check with its step's name."""
    if not task.steps:
        return results[0] if results else None
    checks = [
        replace(check, name=f"{step.name}: {check.name}")
        for step, result in zip(task.steps, results, strict=False)  # `min_reward` may have stopped it early.
        for check in result.checks
    ]
    counted_results = results[-1:] if task.step_reward == "final" else results
    metrics = {
        name: fmean(result.metrics.get(name, 0) for result in counted_results)
        for name in dict.fromkeys(name for result in counted_results for name in result.metrics)
    }
    return ScriptResult(fmean(result.reward for result in counted_results), checks, metrics=metrics)
