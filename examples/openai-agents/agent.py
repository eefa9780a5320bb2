"""An OpenAI Agents SDK agent. It gets its tools from `episode`, or from the gateway in a sandbox."""

import os

from agents import Agent, Runner, set_tracing_disabled

import proctor


def run_agent(model, system_prompt, prompt, episode=None):
    set_tracing_disabled(True)  # The SDK would send traces to OpenAI.
    tools = proctor.create_openai_agents_tools(episode)
    agent = Agent(name="assistant", instructions=system_prompt, model=model, tools=tools)
    return Runner.run_sync(agent, prompt).final_output


if __name__ == "__main__":
    task = proctor.task()
    print(run_agent(os.environ["PROCTOR_MODEL"], task["system"], task["prompt"]))
