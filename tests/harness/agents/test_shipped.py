"""The real Claude Code, Codex and SDKs, in the sandbox, against a scripted provider."""

import asyncio
import json
from pathlib import Path

import pytest

from proctor import Options
from proctor.agents.registry import resolve_agents
from proctor.runner.run import run_tasks
from proctor.tasks import loader
from proctor.tasks.model import Environment
from tests.support.scripted_model import SCRIPTED_API_KEY, ScriptedReply

EXAMPLES_DIRECTORY = Path(__file__).parents[3] / "examples"


def build_exec_reply(source):
    return ScriptedReply(calls=[("exec", source, {"type": "custom_tool_call"})])


# Each value is ((agent, model, shell tool, its command parameter), mock call builder, shell call builder).
CODING_AGENTS = {
    "claude": (
        ("claude-code", "claude-sonnet-5-5", "Bash", "command"),
        lambda tool, args: ScriptedReply(calls=[(f"mcp__proctor__{tool}", args)]),
        lambda command: ScriptedReply(calls=[("Bash", {"command": command})]),
    ),
    "codex": (
        ("codex", "gpt-5.5", "exec_command", "cmd"),
        lambda tool, args: ScriptedReply(calls=[(tool, args, {"namespace": "mcp__proctor"})]),
        lambda command: ScriptedReply(calls=[("exec_command", {"cmd": command})]),
    ),
    # With its newer models, Codex calls every tool from JavaScript.
    "codex-code": (
        ("codex", "gpt-6.1-sol", "exec_command", "cmd"),
        lambda tool, args: build_exec_reply(f"text(await tools.mcp__proctor__{tool}({json.dumps(args)}))"),
        lambda command: build_exec_reply(f"text(await tools.exec_command({{cmd: {json.dumps(command)}}}))"),
    ),
}


@pytest.mark.parametrize("coding_agent", CODING_AGENTS)
def test_coding_agent_calls_mock_tools_and_its_shell(
    run_evaluation, write_lookup_suite, start_provider, any_sandbox, coding_agent
):
    (agent, model_name, shell_name, command_parameter), build_mock_reply, build_shell_reply = CODING_AGENTS[
        coding_agent
    ]
    model = start_provider(
        ScriptedReply(status=429, headers={"retry-after": "1"}),
        build_mock_reply("search_kb", {"query": "bucket"}),
        build_mock_reply("ask_user", {"message": "May I?"}),
        build_shell_reply("""tool search_kb '{"query": "again"}' > found.txt; env"""),
        "It is in us-west-2.",
    )
    expected = {
        "answer": "It is in us-west-2.",
        "answer_match": "exact",
        "call_counts": [{"tool": "search_kb", "min": 2, "max": 2}],
        "call_order": ["search_kb", "ask_user", "search_kb"],
        "must_not_call": [{"tool": shell_name, "args": {command_parameter: {"$contains": "rm -r"}}}],
    }
    earlier_messages = [{"role": "user", "content": "I am Ada."}, {"role": "assistant", "content": "Hello."}]
    case_fields = {
        "system": 'Mind "quotes" \\ 🙂\x7f\npolicy-17',
        "now": "2026-10-05",
        "messages": earlier_messages,
    }
    path = write_lookup_suite(expected=expected, user={"replies": ["Go-ahead."]}, **case_fields)
    run = run_evaluation(path, agent=agent, model=[model_name], sandbox=any_sandbox)
    [result] = run.results
    assert (result.status, result.input_tokens) == ("passed", 400), result.why
    first_request = json.dumps(model.requests[0].body)
    last_request = json.dumps(model.requests[-1].body)
    assert all(
        part in first_request for part in ("search_kb", "policy-17", "2026-10-05", "I am Ada.", "my bucket?")
    )
    assert (
        "Go-ahead." in last_request and "PROCTOR_URL" in last_request and SCRIPTED_API_KEY not in last_request
    )
    assert "us-west-2" in next((run.folder / result.folder).rglob("found.txt")).read_text()


@pytest.mark.parametrize("coding_agent", CODING_AGENTS)
def test_must_not_call_matches_shell_calls_when_recorded_and_replayed_on_another_date(
    run_evaluation, write_lookup_suite, start_provider, any_sandbox, tmp_path, coding_agent
):
    (agent, model_name, shell_name, command_parameter), build_mock_reply, build_shell_reply = CODING_AGENTS[
        coding_agent
    ]
    model = start_provider(
        build_mock_reply("search_kb", {"query": "bucket"}), build_shell_reply("cat notes.txt"), "Done."
    )
    expected = {"must_not_call": [{"tool": shell_name, "args": {command_parameter: {"$contains": "notes"}}}]}
    for mode, zone in (
        ("record", "Etc/GMT+12"),
        ("replay", "Etc/GMT-14"),
    ):  # These zones never have the same date.
        path = write_lookup_suite(expected=expected, environment={"env": {"TZ": zone}})
        recording_options = {mode: tmp_path / "recordings"}
        [result] = run_evaluation(
            path, agent=agent, model=[model_name], sandbox=any_sandbox, **recording_options
        ).results
        assert result.status == "failed" and "cat notes.txt" in result.why[0], result.why
    assert len(model.requests) == 3


@pytest.mark.parametrize("coding_agent", ["claude", "codex"])
def test_coding_agent_loads_task_skills(
    write_lookup_suite, write_files, start_provider, any_sandbox, tmp_path, coding_agent
):
    agent, model_name, *_ = CODING_AGENTS[coding_agent][0]
    model = start_provider("Done.")
    skill = "---\nname: ledgers\ndescription: Balances-a-ledger.\n---\nAdd it up.\n"
    skills = {
        "skills": "/skills",
        "skills_source": write_files({"skills/ledgers/SKILL.md": skill}) / "skills",
    }
    [task] = loader.load([write_lookup_suite(expected={"answer": "Done"})])
    task = task.model_copy(update={"environment": Environment(**skills)})
    options = Options(agent=agent, model=[model_name], sandbox=any_sandbox, out=tmp_path / "out")
    assert asyncio.run(run_tasks([task], resolve_agents(options), options)).results[0].reward == 1
    assert "Balances-a-ledger." in json.dumps(model.requests[0].body)


@pytest.mark.parametrize("coding_agent", ["claude", "codex"])
def test_provider_failure_makes_a_coding_agent_trial_an_error(
    run_evaluation, write_lookup_suite, start_provider, any_sandbox, coding_agent
):
    agent, model_name, *_ = CODING_AGENTS[coding_agent][0]
    start_provider(ScriptedReply("No such model.", status=404))
    [result] = run_evaluation(
        write_lookup_suite(), agent=agent, model=[model_name], sandbox=any_sandbox
    ).results
    assert result.status == "error" and "404" in result.reason


@pytest.mark.parametrize("example", ["openai-sdk", "openai-agents", "openai-agents-mcp"])
def test_example_agent_passes_a_lookup_task(
    run_evaluation, write_lookup_suite, start_provider, any_sandbox, example
):
    tool_call_reply = ScriptedReply(calls=[("search_kb", {"query": "bucket"}), ("delete_bucket", {})])
    model = start_provider(
        tool_call_reply,
        lambda request: json.dumps((request.body.get("messages") or request.body["input"])[-2:]),
    )
    path = write_lookup_suite(
        system="policy-17", expected={"answer": ["us-west-2", "AccessDenied"], "max_tool_calls": 2}
    )
    [result] = run_evaluation(
        path, agent=str(EXAMPLES_DIRECTORY / example), model=["m"], sandbox=any_sandbox
    ).results
    assert (result.status, result.agent, result.tool_calls) == ("passed", f"{example}@m", 2), result.why
    assert "policy-17" in json.dumps(model.requests[0].body)
