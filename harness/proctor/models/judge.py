"""Sends the verifier's judge requests to the judge model, and parses its verdicts."""

from proctor.errors import TrialError
from proctor.models.client import ModelClient, RequestRejectedError
from proctor_verifier.judge import BLANK_ANSWER_JUDGEMENT, Judgement, JudgeRequest, parse_judgement

MAX_ATTEMPTS = 3
MAX_QUOTED_REPLY_LENGTH = 4000

_RETRY_PROMPT = "That is not valid. Reply with only the JSON object: reasoning, verdict and score."


class JudgeRefusalError(TrialError):
    """The judge's provider refused a request because of its length or its content."""


async def request_judgement(request: JudgeRequest, client: ModelClient) -> Judgement:
    """Return the judge model's verdict on `request`, asking again after an invalid reply.

    Raises JudgeRefusalError, TrialError after MAX_ATTEMPTS invalid replies, and TrialCancelledError at a
    cost limit.
    """
    if request.is_blank:
        return BLANK_ANSWER_JUDGEMENT
    assert client.judge_model
    messages = [{"role": "user", "content": request.prompt}]
    refusal_count = 0
    for _ in range(MAX_ATTEMPTS):
        try:
            reply = await client.generate_reply(client.judge_model, request.system, messages, role="judge")
        except RequestRejectedError as error:
            raise JudgeRefusalError(f"the judge: {error}") from None
        except TrialError as error:
            raise TrialError(f"the judge: {error}") from None
        try:
            return parse_judgement(request, reply.text)
        except ValueError as error:
            parse_error = str(error)
        refusal_count += reply.is_refusal
        messages += [
            {"role": "assistant", "content": reply.raw_text[:MAX_QUOTED_REPLY_LENGTH].strip() or "(nothing)"},
            {"role": "user", "content": _RETRY_PROMPT},
        ]
    if refusal_count == MAX_ATTEMPTS:
        raise JudgeRefusalError(f"the judge: {client.judge_model} refused {MAX_ATTEMPTS} times")
    raise TrialError(
        f"after {MAX_ATTEMPTS} attempts, {parse_error}; use a --judge-model other than {client.judge_model}"
    )
