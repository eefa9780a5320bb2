"""The messages that an agent on the host receives: the task's prompt, and the simulated user's replies.

Recordings are keyed by request, so changing any string that is sent to the model invalidates them.
"""

import json
from typing import Any

from proctor.agents.final_answer import build_final_answer
from proctor.gateway.outcomes import format_outcome
from proctor.gateway.session import GatewaySession
from proctor.models.simulated_user import ASK_USER_TOOL_NAME, TURN_VIA, USER_FINISHED_REPLY
from proctor.tasks.model import Task


class UserDialogue:
    """Passes the agent's messages to the simulated user, if there is one, until one is the final answer."""

    def __init__(self, session: GatewaySession) -> None:
        self._session = session
        self._first_call_index = len(session.calls)
        self._has_persona_left = False

    async def request_reply(self, message: str) -> str | None:
        """Return the user's reply to `message`, or None if the user is absent, has failed or is finished."""
        session, user = self._session, self._session.simulated_user
        if not user or user.is_finished:
            return None
        outcome = await session.call_tool(ASK_USER_TOOL_NAME, {"message": message}, TURN_VIA)
        if outcome.result == USER_FINISHED_REPLY:
            # The message was the final answer, so it must not satisfy a check that the agent asked the user.
            session.calls.pop()
            return None
        if outcome.error:
            return None
        self._has_persona_left = user.is_finished
        return format_outcome(outcome)

    def build_answer(self, last_message: str) -> str:
        if not (user := self._session.task.user):
            return last_message.strip()
        return build_final_answer(
            self._session.calls[self._first_call_index :],
            last_message,
            is_user_scripted=not user.persona,
            has_persona_left=self._has_persona_left,
        )


def list_prompt_messages(task: Task) -> list[dict[str, str]]:
    """Return the conversation that precedes the agent's first message, without the system prompt."""
    history = [message.model_dump() for message in task.messages if message.role != "system"]
    return [*history, {"role": "user", "content": task.prompt}]


def append_server_instructions(system_prompt: str, session: GatewaySession) -> str:
    """Return `system_prompt`, followed by the instructions of the task's MCP servers."""
    if session.server_features and (instructions := session.server_features.instructions):
        return f"{system_prompt}\n\n{instructions}".lstrip()
    return system_prompt


def build_system_prompt(task: Task) -> str:
    sections = [task.system, *(message.content for message in task.messages if message.role == "system")]
    if task.now:
        sections.append(f"It is now {task.now}.")
    # Some formats include their context in the prompt. Sending it twice would waste tokens.
    if not all(_is_in_prompt(value, task.prompt) for value in task.context.values()):
        sections.append(f"Context: {json.dumps(task.context, ensure_ascii=False)}")
    if skills := task.environment.skills:
        sections.append(f"Each folder in {skills} is a skill that may help. Its SKILL.md says how to use it.")
    return "\n\n".join(section for section in sections if section)


def _is_in_prompt(value: Any, prompt: str) -> bool:
    """Return True if `value` is a string that occurs in `prompt`, or a list of such strings."""
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, str) and item in prompt for item in items)
