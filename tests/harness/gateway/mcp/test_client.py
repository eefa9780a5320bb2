"""The official SDK's stdio server, as the gateway's client and the built-in agent see it."""

import asyncio
import sys
from pathlib import Path
from types import SimpleNamespace

from proctor.agents.model_agent import ModelAgent
from proctor.agents.model_settings import ModelSettings
from proctor.gateway.mcp.task_servers import connect_task_servers
from proctor.tasks.model import TaskServer
from tests.support.gateway_agents import assert_passed
from tests.support.scripted_model import ScriptedReply

SERVER_PATH = Path(__file__).parents[3] / "support/sdk_mcp_server.py"


class HostSandbox:
    """A fake Sandbox that runs a stdio server on the host."""

    service_proxies = ()

    def __init__(self):
        self.connection = SimpleNamespace(open_listener=self._open_listener)

    async def _open_listener(self, protocol_factory):
        self._listener = await asyncio.get_running_loop().create_server(protocol_factory, "127.0.0.1")
        return self._listener.sockets[0].getsockname()[1]

    async def run_command(self, argv, **_):
        process = await asyncio.create_subprocess_exec(sys.executable, *argv[argv.index("-ISB") :])
        try:
            await process.wait()
        finally:
            self._listener.close()
            process.kill()
            await process.wait()


def test_built_in_agent_gets_instructions_and_tools_of_a_stateless_stdio_server(
    start_provider, evaluate_agent
):
    model = start_provider(ScriptedReply(calls=[("add", {"a": 2, "b": 3})]), "done")
    command = [sys.executable, str(SERVER_PATH), "stateless-stdio"]
    server = TaskServer(name="sums", transport="stdio", command=command)

    async def run_agent(session):
        task = session.task
        session.task = task.model_copy(update={"servers": [server], "expected": None})
        async with connect_task_servers(session, HostSandbox(), user="", env={}):
            context = SimpleNamespace(task=task, gateway_session=session)
            return (await ModelAgent("m", 5, ModelSettings()).run_task(context)).answer

    assert_passed(evaluate_agent(run_agent))
    messages = model.requests[-1].body["messages"]
    assert (messages[0], messages[-1]["content"]) == ({"role": "system", "content": "Add with care."}, "5")
