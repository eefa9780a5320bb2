"""An agent on the OpenAI Agents SDK, which gets the task's tools over MCP."""

import asyncio
import os

from agents import Agent, Runner, set_tracing_disabled
from agents.mcp import MCPServerStreamableHttp

import proctor


async def main():
    set_tracing_disabled(True)  # The SDK sends traces to OpenAI, which a sandbox cannot reach.
    task = proctor.task()
    instructions = [task["system"]] if task["system"] else []
    if task["now"]:
        instructions.append(f"It is now {task['now']}.")
    server_parameters = {"url": os.environ["PROCTOR_URL"] + "/mcp"}
    async with MCPServerStreamableHttp(server_parameters, client_session_timeout_seconds=60) as mcp_server:
        agent = Agent(
            name="assistant",
            instructions="\n".join(instructions),
            model=os.environ["PROCTOR_MODEL"],
            mcp_servers=[mcp_server],
        )
        result = await Runner.run(agent, [*task["messages"], {"role": "user", "content": task["prompt"]}])
    print(result.final_output)


asyncio.run(main())
