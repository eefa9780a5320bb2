"""A LangChain agent. It gets its tools from `episode`, or from the gateway when it runs in a sandbox."""

import os

from langchain.agents import create_agent

import proctor


def run_agent(model, system_prompt, prompt, episode=None):
    agent = create_agent(
        f"openai:{model}", proctor.create_langchain_tools(episode), system_prompt=system_prompt
    )
    config = {"max_concurrency": 1}  # Executes a reply's calls in order, which `call_order` checks.
    return agent.invoke({"messages": [{"role": "user", "content": prompt}]}, config)["messages"][-1].text


if __name__ == "__main__":
    task = proctor.task()
    print(run_agent(os.environ["PROCTOR_MODEL"], task["system"], task["prompt"]))
