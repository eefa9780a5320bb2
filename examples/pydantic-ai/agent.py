"""A Pydantic AI agent. It gets its tools from `episode`, or from the gateway when it runs in a sandbox."""

import os

from pydantic_ai import Agent

import proctor


def run_agent(model, system_prompt, prompt, episode=None):
    agent = Agent(
        f"openai-chat:{model}", tools=proctor.create_pydantic_ai_tools(episode), instructions=system_prompt
    )
    return agent.run_sync(prompt).output


if __name__ == "__main__":
    task = proctor.task()
    print(run_agent(os.environ["PROCTOR_MODEL"], task["system"], task["prompt"]))
