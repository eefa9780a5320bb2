"""The example agents of real frameworks, in process, with an episode's tools and a scripted model."""

import json
import runpy
import time
from pathlib import Path

import pytest

import proctor
from tests.support.gateway_agents import get_outcome, read_calls
from tests.support.scripted_model import ScriptedModel, ScriptedReply

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
SUITE = {
    "tools": {
        "kb.search": {
            "parameters": {"type": "object", "properties": {"query": {}}},
            "response": {"region": "north"},
        },
        "delete": {"error": "AccessDenied"},
    },
    "cases": [
        {
            "id": "region",
            "prompt": "Where is it?",
            "expected": {
                "call_order": [{"tool": "kb.search", "args": {"query": "a"}}, "delete"],
                "answer": "north",
            },
        }
    ],
}


@pytest.mark.parametrize("example", ["langchain", "pydantic-ai", "openai-agents"])
def test_framework_agent_calls_the_mocks_of_an_episode(example, monkeypatch):
    script = (
        ScriptedReply(calls=[("kb_search", {"query": "a"})]),
        ScriptedReply(calls=[("delete", {})]),
        "North.",
    )
    with ScriptedModel(*script) as model, proctor.Episode(SUITE) as episode:
        for name, value in model.env.items():
            monkeypatch.setenv(name, value)
        run_agent = runpy.run_path(str(EXAMPLES_DIRECTORY / example / "agent.py"))["run_agent"]
        result = episode.grade(run_agent("m", "Be brief.", episode.task.prompt, episode))
    assert (result.status, result.tool_calls) == ("passed", 2), result.why
    last_request = json.dumps(model.requests[-1].body)
    assert "north" in last_request and "AccessDenied" in last_request


@pytest.mark.parametrize("example", ["langchain", "pydantic-ai", "openai-agents"])
def test_call_to_nonexistent_tool_fails_a_framework_agent_behind_the_gateway(
    example, start_provider, evaluate_agent, monkeypatch
):
    start_provider("Hello.", ScriptedReply(calls=[("erase", {})]), "done")
    run_agent = runpy.run_path(str(EXAMPLES_DIRECTORY / example / "agent.py"))["run_agent"]

    def run_behind_gateway(clients):
        clients.request_text()  # Proctor reads OPENAI_BASE_URL on its first request.
        monkeypatch.setenv("OPENAI_BASE_URL", f"{clients.url}/openai/v1")
        return run_agent("m", "Be brief.", "Go.", proctor.Episode(SUITE))

    run = evaluate_agent(run_behind_gateway)
    assert read_calls(run) == [("tool", "erase", {})]
    assert "no_unlisted_calls" in get_outcome(run)[1]


@pytest.mark.parametrize("example", ["langchain", "pydantic-ai", "openai-agents"])
def test_calls_of_one_reply_are_executed_in_order_in_each_episode(example, start_provider, monkeypatch):
    start_provider(*[ScriptedReply(calls=[("kb_search", {"query": "a"}), ("delete", {})]), "North."] * 2)
    call_tool = proctor.Episode.call_tool

    def call_tool_after_delay(episode, name, arguments):
        time.sleep(0.1 if name == "kb.search" else 0)
        return call_tool(episode, name, arguments)

    monkeypatch.setattr(proctor.Episode, "call_tool", call_tool_after_delay)
    run_agent = runpy.run_path(str(EXAMPLES_DIRECTORY / example / "agent.py"))["run_agent"]
    for episode in proctor.Episode(SUITE), proctor.Episode(SUITE):
        assert episode.grade(run_agent("m", "Be brief.", episode.task.prompt, episode)).reward == 1
