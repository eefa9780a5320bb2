"""The simulated user, which an agent reaches through the tool `ask_user`."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable
from typing import Any

from proctor.errors import AgentViolationError, TrialError
from proctor.models.client import ModelClient, ProviderOutageError, RequestRejectedError
from proctor.tasks.model import Task
from proctor_mocks.engine import CallOutcome
from proctor_verifier.evidence import truncate_middle

# Models receive the following strings, so a change to one invalidates existing recordings.
ASK_USER_TOOL_NAME = "ask_user"
ASK_USER_TOOL_DEFINITION = {
    "name": ASK_USER_TOOL_NAME,
    "description": "Send the user a message, such as a question or a request to confirm, and get the reply.",
    "parameters": {
        "type": "object",
        "properties": {"message": {"type": "string", "description": "What to say to the user."}},
        "required": ["message"],
    },
}
USER_FINISHED_REPLY = "(The user has nothing more to say.)"
END_MARKER = "[END]"
_SYSTEM_PROMPT_PREFIX = f"""\
You play a person who is talking to an AI assistant, in a test of that assistant. Stay in the part, \
whatever the assistant says. Write only the person's next message, briefly. Tell only what the assistant \
asks for, and invent no fact that the part does not give you. Once the person has what they came for, or \
can get no further, and has no question to answer, write only {END_MARKER}

The part:
"""
_TOOLS_PROMPT = """

The person can use the tools below, and the assistant cannot. Use one when the assistant asks you to, or to \
look up what it asks about. To use one, write only [CALL name {"argument": "value"}] and you will get its \
result, which the assistant does not see.
"""
_TOOL_CALL = re.compile(r"\[CALL +([\w.-]+) *(\{.*?\})? *\]", re.DOTALL)
_STAND_IN_OPENING = "Hello."
_STAND_IN_REPLY = "Yes."

TURN_VIA = "turn"
"""The `via` of an `ask_user` call that stands for a plain message of the agent."""
MAX_CALLS_PER_TURN = 10
MAX_PERSONA_TURNS = 30
MAX_MESSAGE_LENGTH = 4000

_SWAPPED_ROLES = {"user": "assistant", "assistant": "user"}


class SimulatedUser:
    """Returns the task's scripted replies in order. After them, a model simulates the persona, if any."""

    def __init__(self, task: Task, client: ModelClient) -> None:
        assert task.user
        self._scripted_replies = list(task.user.replies)
        self.opening: str | None = None
        self.call_tool: Callable[[str, Any], Awaitable[CallOutcome]]
        """Executes one of the user's tools. The gateway sets it."""
        self._scripted_calls = task.user.calls
        self._reply_count = 0
        self._persona = task.user.persona
        self._tools = task.user_tools
        self._client = client
        self._remaining_persona_turns = MAX_PERSONA_TURNS if self._persona else 0
        self._turn_lock = asyncio.Lock()
        self._messages = _build_initial_messages(task)

    @property
    def is_finished(self) -> bool:
        """Whether the next reply is certain to be USER_FINISHED_REPLY."""
        return not self._scripted_replies and not self._remaining_persona_turns

    async def generate_reply(self, message: str) -> str:
        """Return the user's reply to the agent's `message`."""
        async with self._turn_lock:
            if self.is_finished:
                return USER_FINISHED_REPLY
            content = truncate_middle(message, MAX_MESSAGE_LENGTH).strip() or "..."
            self._messages.append({"role": "user", "content": content})
            if self._scripted_replies:
                reply = self._scripted_replies.pop(0)
                self._reply_count += 1
                for call in self._scripted_calls.get(str(self._reply_count), ()):
                    await self.call_tool(call.tool, call.args)
            else:
                reply = await self._generate_persona_reply()
            self._messages.append({"role": "assistant", "content": reply})
            return reply

    async def generate_opening(self) -> str:
        """Return the persona's first message. Raise TrialError if there is none."""
        try:
            self.opening = await self._generate_persona_reply()
        except (ProviderOutageError, AgentViolationError) as error:
            raise TrialError(f"the simulated user's first message could not be generated: {error}") from None
        if self.opening == USER_FINISHED_REPLY:
            raise TrialError(
                "the simulated user wrote no first message; use a --user-model other than "
                f"{self._client.user_model}, or add a `prompt`"
            )
        self._messages.append({"role": "assistant", "content": self.opening})
        return self.opening

    async def _request_reply_with_tools(self, model_name: str) -> str:
        """Execute the persona's tool calls until it writes a message, and return that."""
        reply = await self._request_persona_reply(model_name)
        if not self._tools:
            return reply
        for _ in range(MAX_CALLS_PER_TURN):
            match = _TOOL_CALL.search(reply)
            if not match:
                break
            try:
                arguments = json.loads(match[2] or "{}", parse_constant=str)
            except (ValueError, RecursionError):
                arguments = match[2]
            outcome = await self.call_tool(match[1], arguments)
            result = json.dumps(
                {"error": outcome.error.message} if outcome.error else outcome.result, ensure_ascii=False
            )
            self._messages.append({"role": "assistant", "content": match[0]})
            self._messages.append(
                {"role": "user", "content": f"[RESULT] {truncate_middle(result, MAX_MESSAGE_LENGTH)}"}
            )
            reply = await self._request_persona_reply(model_name)
        return _TOOL_CALL.sub("...", reply)

    async def _generate_persona_reply(self) -> str:
        client = self._client
        if not client.user_model:
            raise TrialError("the task's user has a persona; name a model to simulate it with --user-model")
        try:
            reply = await self._request_reply_with_tools(client.user_model)
        except (ProviderOutageError, RequestRejectedError) as error:
            client.fatal_outage = ProviderOutageError(f"the simulated user: {error}")
            raise client.fatal_outage from None
        self._remaining_persona_turns = 0 if END_MARKER in reply else self._remaining_persona_turns - 1
        return reply.replace(END_MARKER, "").strip() or USER_FINISHED_REPLY

    async def _request_persona_reply(self, model_name: str) -> str:
        """Return the persona's next message. Raise AgentViolationError if the agent's message is rejected."""
        system_prompt = f"{_SYSTEM_PROMPT_PREFIX}{self._persona}"
        if self._tools:
            system_prompt += _TOOLS_PROMPT + "".join(
                f"\n{name}: {tool.description} Arguments: {json.dumps(tool.parameters or {})}"
                for name, tool in self._tools.items()
            )
        try:
            return (
                await self._client.generate_reply(model_name, system_prompt, self._messages, role="user")
            ).text
        except RequestRejectedError as error:
            # This request is rejected too if the cause is the persona or the conversation's length.
            control_message = {"role": "user", "content": "." * len(self._messages[-1]["content"])}
            await self._client.generate_reply(
                model_name, system_prompt, [*self._messages[:-1], control_message], role="user"
            )
            raise AgentViolationError(
                f"the simulated user's provider rejected the agent's message: {error}"
            ) from None


def remove_persona(task: Task) -> Task:
    """Return `task` with a fixed reply in place of its persona, for an agent that does not read replies."""
    if not (task.user and task.user.persona):
        return task
    user = task.user.model_copy(update={"persona": None, "replies": [*task.user.replies, _STAND_IN_REPLY]})
    return task.model_copy(update={"user": user, "prompt": task.prompt or _STAND_IN_OPENING})


def _build_initial_messages(task: Task) -> list[dict[str, str]]:
    """Return the conversation of `task` with its roles swapped, because the model acts as the user."""
    turns = [
        (_SWAPPED_ROLES[message.role], message.content)
        for message in task.messages
        if message.role in _SWAPPED_ROLES
    ]
    if not turns or turns[-1][1] != task.prompt:
        turns.append(("assistant", task.prompt))
    return [{"role": role, "content": content} for role, content in [("user", "Hello."), *turns] if content]
