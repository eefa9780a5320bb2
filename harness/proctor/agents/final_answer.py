"""Decides which of the agent's messages are its answer. Trials and imported traces share this rule."""

import re
from collections.abc import Sequence

from proctor.models.simulated_user import END_MARKER, TURN_VIA
from proctor_verifier.evidence import Call

_CLAUSE = re.compile(r"[^.,;:!\n\u2013\u2014]*\w[^.,;:!\n\u2013\u2014]*")
_FAREWELL = r"thanks?|bye|goodbye|cheers|appreciated?|take care|that(?:.s| is|.ll be| will be) (?:all|it)"
_FAREWELL_PATTERN = re.compile(rf"\b(?:{_FAREWELL})\b")
_COURTESY_PATTERN = re.compile(
    rf"\b(?:{_FAREWELL}|great|perfect|excellent|wonderful|awesome|good|nice|help\w*|need(?:ed)?)\b"
    r"|\b(?:got it|all set)\b|^\s*(?:no|nope|ok|okay|alright|ah|oh)\s*$"
)
_REQUEST_PATTERN = re.compile(r"\?|\b(?:but|however|please|also|still|not|need \w+)\b|n.t\b")


def is_closing_remark(reply: str) -> bool:
    """Return whether the user's `reply` has END_MARKER, or is thanks or a goodbye and nothing else."""
    if END_MARKER in reply:
        return True
    reply = reply.lower()
    if not _FAREWELL_PATTERN.search(reply) or _REQUEST_PATTERN.search(reply):
        return False
    return all(_COURTESY_PATTERN.search(clause) for clause in _CLAUSE.findall(reply))


def build_final_answer(
    calls: Sequence[Call], last_message: str, *, is_user_scripted: bool, has_persona_left: bool = False
) -> str:
    """Return `last_message`, preceded by each earlier message in `calls` that it does not supersede.

    An empty message supersedes nothing. Nor does the response to a closing remark, unless `is_user_scripted`.
    `has_persona_left` makes the user's last reply a closing remark, whatever its text.
    """
    answer = last_message.strip()
    turns = (call for call in reversed(calls) if call.kind != "user_tool")
    for index, turn in enumerate(turns):
        if turn.via != TURN_VIA:
            break
        is_closing = (index == 0 and has_persona_left) or is_closing_remark(str(turn.result))
        if answer and (is_user_scripted or not is_closing):
            break
        if (message := get_turn_message(turn)) not in answer:
            answer = f"{message}\n\n{answer}".strip()
    return answer


def get_turn_message(turn: Call) -> str:
    """Return the agent's message in the `ask_user` call `turn`."""
    return str(turn.args.get("message", "")) if isinstance(turn.args, dict) else ""
