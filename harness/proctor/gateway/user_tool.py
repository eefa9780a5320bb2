"""The `ask_user` tool, which passes an agent's message to the simulated user."""

from collections.abc import Callable
from typing import Any

from proctor.errors import ProctorError
from proctor.gateway.recorder import CallRecorder
from proctor.models.inline_reasoning import remove_inline_reasoning
from proctor.models.simulated_user import ASK_USER_TOOL_NAME, TURN_VIA, SimulatedUser
from proctor_mocks.engine import CallOutcome
from proctor_mocks.tools import ToolErrorResponse


class UserTool:
    """Executes and records calls to `ask_user`."""

    def __init__(
        self, user: SimulatedUser, recorder: CallRecorder, abort_agent: Callable[[ProctorError], None]
    ) -> None:
        self._user = user
        self._recorder = recorder
        self._abort_agent = abort_agent

    async def ask_user(self, arguments: Any, via: str) -> CallOutcome:
        """Return the user's reply to `arguments["message"]`, or USER_FINISHED_REPLY if it has finished."""
        if via != TURN_VIA:  # A plain message has had its reasoning removed.
            arguments = remove_message_reasoning(arguments)
        call = self._recorder.start_call(ASK_USER_TOOL_NAME, arguments, via, "user")
        outcome = await self._get_reply(arguments)
        call.result = outcome.result
        call.error = outcome.error
        call.refusal = outcome.refusal
        self._recorder.end_call(call)
        return outcome

    async def _get_reply(self, arguments: Any) -> CallOutcome:
        if not isinstance(arguments, dict) or not isinstance(arguments.get("message"), str):
            response = ToolErrorResponse(
                "InvalidArguments", "message: give what to say to the user, as a string.", 400
            )
            return CallOutcome(error=response, refusal="invalid", status=400)
        try:
            return CallOutcome(await self._user.generate_reply(arguments["message"]))
        except ProctorError as error:
            self._abort_agent(error)
            response = ToolErrorResponse("InternalError", "The simulated user failed to reply.")
            return CallOutcome(error=response, status=500)


def remove_message_reasoning(arguments: Any) -> Any:
    """Return the `arguments` of an `ask_user` call without the inline reasoning of its `message`."""
    if isinstance(arguments, dict) and isinstance(arguments.get("message"), str):
        return arguments | {"message": remove_inline_reasoning(arguments["message"])}
    return arguments
