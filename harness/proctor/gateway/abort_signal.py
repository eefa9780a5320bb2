"""The request to stop a trial's agent."""

import asyncio
from typing import Any

from proctor.errors import ProctorError


class AbortSignal:
    """Shared by the parts of a gateway session. It refers to none of them, which avoids a cycle."""

    def __init__(self) -> None:
        self.error: ProctorError | None = None
        """The error for which the agent has to be stopped."""
        self._wake_event: asyncio.Event | None = None

    def abort_agent(self, reason: ProctorError) -> None:
        """Request that the agent be stopped. Only the first `reason` is kept."""
        if self.error is None:
            self.error = reason
            if self._wake_event:
                self._wake_event.set()

    async def wait_until_done_or_aborted(self, agent_future: asyncio.Future[Any]) -> None:
        if self.error is None:
            wake_event = self._wake_event = asyncio.Event()
            agent_future.add_done_callback(lambda _: wake_event.set())
            await wake_event.wait()
