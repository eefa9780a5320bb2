"""`--agent model`, against a scripted provider in each protocol."""

import json

import pytest

from proctor import UsageError
from tests.support.gateway_agents import PASS_VERDICT, POLITENESS_CHECK
from tests.support.scripted_model import ScriptedReply, build_chat_body

SEARCH_REPLY = ScriptedReply(calls=[("search_kb", {"query": "bucket"})])


@pytest.fixture(params=["openai/m", "anthropic/m"])
def model_name(request):
    return request.param


@pytest.fixture
def run_model_agent(run_evaluation):
    def run_model_agent(path, model_name="openai/m", sandbox="none", **options):
        return run_evaluation(path, agent="model", model=[model_name], sandbox=sandbox, **options).results[0]

    return run_model_agent


def get_last_content(request):
    """Return the content of the last message in `request`."""
    content = request.body["messages"][-1]["content"]
    return content if isinstance(content, str) else content[-1]["content"]


def get_tool_names(request):
    return [tool.get("function", tool)["name"] for tool in request.body.get("tools", ())]


def build_shell_reply(command, **extra_arguments):
    return ScriptedReply(calls=[("shell", {"command": command, **extra_arguments})])


def test_agent_calls_tools_and_answers_without_a_sandbox(
    run_model_agent, write_lookup_suite, start_provider, model_name
):
    model = start_provider(
        ScriptedReply(status=429), SEARCH_REPLY, lambda request: f"I found {get_last_content(request)}"
    )
    result = run_model_agent(write_lookup_suite(), model_name)
    assert (result.status, result.sandbox, result.tool_calls) == ("passed", "none", 1)
    assert get_tool_names(model.requests[0]) == ["search_kb", "delete_bucket"]
    assert model.requests[0].body["model"] == "m"


def test_request_includes_system_prompt_date_context_and_messages(
    run_model_agent, write_lookup_suite, start_provider, model_name
):
    model = start_provider("ok")
    turns = [("system", "Be brief."), ("user", "Hello"), ("assistant", "Hi")]
    messages = [{"role": role, "content": content} for role, content in turns]
    case_fields = {
        "system": "Be kind.",
        "now": "2026-10-05",
        "context": {"plan": "gold"},
        "messages": messages,
    }
    assert (
        run_model_agent(
            write_lookup_suite(tools={}, expected={"answer": "ok"}, **case_fields), model_name
        ).reward
        == 1
    )
    body = model.requests[0].body
    system = body.get("system") or body["messages"].pop(0)["content"]
    assert all(part in system for part in ("Be kind.", "Be brief.", "2026-10-05", "gold"))
    assert body["messages"] == [*messages[1:], {"role": "user", "content": "Where is my bucket?"}]
    assert "tools" not in body


def test_tool_results_are_sent_with_their_call_ids(
    run_model_agent, write_lookup_suite, start_provider, model_name
):
    model = start_provider(ScriptedReply(calls=[*SEARCH_REPLY.calls, ("delete_bucket", {})]), "us-west-2")
    assert run_model_agent(write_lookup_suite(), model_name).tool_calls == 2
    _, assistant_message, *result_messages = model.requests[1].body["messages"]
    if model_name == "openai/m":
        assert [message["tool_call_id"] for message in result_messages] == [
            call["id"] for call in assistant_message["tool_calls"]
        ]
        assert [message["content"] for message in result_messages] == [
            '{"region":"us-west-2"}',
            "Error: AccessDenied",
        ]
    else:
        [blocks] = [message["content"] for message in result_messages]
        assert [block["tool_use_id"] for block in blocks] == [
            block["id"] for block in assistant_message["content"]
        ]
        assert [block["is_error"] for block in blocks] == [False, True]


@pytest.mark.parametrize("arguments", ['{"query": ', "[1]", '{"query": NaN}', "[" * 500])
def test_malformed_arguments_are_recorded_and_the_model_can_retry(
    run_model_agent, write_lookup_suite, start_provider, arguments
):
    model = start_provider(ScriptedReply(calls=[("search_kb", arguments)]), SEARCH_REPLY, "us-west-2")
    result = run_model_agent(write_lookup_suite())
    assert (result.status, result.tool_calls) == ("passed", 2)
    assert get_last_content(model.requests[1]).startswith("Error: ")
    assert json.loads(model.requests[1].body["messages"][1]["tool_calls"][0]["function"]["arguments"]) == {}


@pytest.mark.parametrize("tool", ["made_up", "shell"])
def test_call_to_an_unlisted_tool_fails_the_trial(
    run_model_agent, write_lookup_suite, start_provider, model_name, tool
):
    start_provider(ScriptedReply(calls=[(tool, {"command": "true"})]), SEARCH_REPLY, "us-west-2")
    result = run_model_agent(write_lookup_suite(), model_name)
    assert result.reward == 0 and tool in " ".join(result.why)


def test_invalid_tool_name_is_sanitized_only_in_model_requests(
    run_model_agent, write_lookup_suite, start_provider, model_name
):
    model = start_provider(lambda request: ScriptedReply(calls=[(get_tool_names(request)[1], {})]), "done")
    tools = {"kb.search": {"response": 1}, "kb_search": {"response": 2}}
    expected = {"must_call": ["kb.search"], "must_not_call": ["kb_search"], "max_tool_calls": 1}
    result = run_model_agent(write_lookup_suite(tools=tools, expected=expected), model_name)
    assert result.reward == 1, result.why
    assert "." not in get_tool_names(model.requests[0])[1]


def test_think_block_is_stripped_from_the_answer(run_model_agent, write_lookup_suite, start_provider):
    start_provider("<think>Is it us-west-2?</think> No idea.")
    result = run_model_agent(write_lookup_suite(expected={"answer": "No idea.", "answer_match": "exact"}))
    assert result.reward == 1, result.why


def test_timeout_caused_by_an_unresponsive_provider_is_an_error(
    run_model_agent, write_lookup_suite, start_provider
):
    start_provider(ScriptedReply("us-west-2", delay=60))
    result = run_model_agent(write_lookup_suite(agent={"timeout_sec": 2}))
    assert result.status == "error" and "silent" in result.reason


def test_exceeding_max_turns_fails_the_trial(run_model_agent, write_lookup_suite, start_provider):
    model = start_provider(SEARCH_REPLY)
    result = run_model_agent(write_lookup_suite(expected={"must_call": ["search_kb"]}), max_turns=3)
    assert (result.status, len(model.requests)) == ("failed", 3) and "--max-turns" in result.reason


def test_agent_timeout_fails_the_trial(run_model_agent, write_lookup_suite, start_provider):
    start_provider(SEARCH_REPLY)
    result = run_model_agent(
        write_lookup_suite(
            tools={"search_kb": {"response": 1, "latency_ms": 60_000}}, agent={"timeout_sec": 3}
        )
    )
    assert result.status == "failed" and "agent.timeout_sec" in result.reason


@pytest.mark.parametrize(
    ("reply", "status"),
    [
        (ScriptedReply("prompt is too long", status=400), "failed"),
        (ScriptedReply(body=build_chat_body("No idea.", "error")), "error"),
        (ScriptedReply(status=401), "error"),
        (ScriptedReply(status=500), "error"),
    ],
)
def test_http_error_is_attributed_to_the_agent_or_the_provider(
    run_model_agent, write_lookup_suite, start_provider, model_name, reply, status
):
    start_provider(lambda request: reply if "bucket?" in str(request.body) else "OK")
    assert run_model_agent(write_lookup_suite(), model_name).status == status


@pytest.mark.parametrize("rejected_text", ["input_schema", "tool_result", "temperature"])
def test_rejection_of_what_proctor_wrote_is_an_error(
    run_model_agent, write_lookup_suite, start_provider, rejected_text
):
    start_provider(
        lambda request: ScriptedReply(status=400) if rejected_text in str(request.body) else SEARCH_REPLY
    )
    assert run_model_agent(write_lookup_suite(), "anthropic/m", temperature=1).status == "error"


def test_error_finish_reason_is_retried(run_model_agent, write_lookup_suite, start_provider):
    start_provider(ScriptedReply(body=build_chat_body("", "error")), SEARCH_REPLY, "us-west-2")
    assert run_model_agent(write_lookup_suite()).status == "passed"


def test_openai_host_gets_responses_and_recordings_replay_in_their_own_protocol(
    run_model_agent, write_lookup_suite, start_provider, monkeypatch, tmp_path
):
    search_reply = ScriptedReply(calls=SEARCH_REPLY.calls, reasoning="Search first.")
    model = start_provider(*[search_reply, "us-west-2"] * 2)
    path = write_lookup_suite(system="Be brief.")
    assert run_model_agent(path, record=tmp_path / "chat", out=tmp_path / "1").reward == 1
    with monkeypatch.context() as patch:
        patch.setattr("proctor.models.providers.Provider.is_openai_host", True)
        assert run_model_agent(path, record=tmp_path / "responses", out=tmp_path / "2").reward == 1
        assert run_model_agent(path, replay=tmp_path / "chat", out=tmp_path / "3").reward == 1
    assert run_model_agent(path, replay=tmp_path / "responses", out=tmp_path / "4").reward == 1
    assert [request.protocol for request in model.requests] == ["chat", "chat", "responses", "responses"]
    body = model.requests[-1].body
    _, reasoning, call, output = body["input"]
    assert (body["instructions"], body["store"], body["tools"][0]["strict"]) == ("Be brief.", False, False)
    assert reasoning["encrypted_content"] == "opaque"
    assert output == {
        "type": "function_call_output",
        "call_id": call["call_id"],
        "output": '{"region":"us-west-2"}',
    }


@pytest.mark.parametrize(
    ("name", "options", "expected_fields"),
    [
        ("m", {"model_seed": 7}, {"seed": 7, "max_tokens": 99, "reasoning_effort": "low"}),
        ("m", {"protocol": "responses"}, {"max_output_tokens": 99, "reasoning": {"effort": "low"}}),
        ("anthropic/m", {}, {"max_tokens": 99, "output_config": {"effort": "low"}}),
    ],
)
def test_sampling_options_are_sent_and_recorded(
    run_evaluation, write_lookup_suite, start_provider, name, options, expected_fields
):
    model = start_provider()
    options = options | {
        "temperature": 0,
        "max_tokens": 99,
        "reasoning_effort": "low",
        "extra_body": {"top_k": 5},
    }
    run = run_evaluation(write_lookup_suite(), agent="model", model=[name], sandbox="none", **options)
    assert (expected_fields | {"temperature": 0, "top_k": 5}).items() <= model.requests[0].body.items()
    assert options.items() <= run.record.options.items()


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"temperature": float("nan")}, "--temperature"),
        ({"max_tokens": 0}, "--max-tokens"),
        ({"extra_body": [1]}, "--extra-body"),
        ({"extra_body": {"stream": True}}, "--extra-body"),
        ({"model_seed": 1, "protocol": "responses"}, "--model-seed"),
        ({"base_url": "localhost:8000"}, "--base-url"),
    ],
)
def test_invalid_model_option_is_a_usage_error(
    run_model_agent, write_lookup_suite, start_provider, options, flag
):
    start_provider()
    with pytest.raises(UsageError, match=flag):
        run_model_agent(write_lookup_suite(), **options)


def test_openai_host_gets_its_own_name_for_the_chat_token_limit(
    run_model_agent, write_lookup_suite, start_provider, monkeypatch
):
    model = start_provider()
    monkeypatch.setattr("proctor.models.providers.Provider.is_openai_host", True)
    run_model_agent(write_lookup_suite(), protocol="chat", max_tokens=99)
    body = model.requests[0].body
    assert body["max_completion_tokens"] == 99 and "max_tokens" not in body


def test_messages_requests_are_cached_and_use_the_models_token_limit(
    run_model_agent, write_lookup_suite, start_provider, tmp_path
):
    model = start_provider(SEARCH_REPLY, "us-west-2")
    model.models["m"] = 128_000
    assert run_model_agent(write_lookup_suite(), "anthropic/m", record=tmp_path / "r").reward == 1
    for request in model.requests:
        assert (request.body["max_tokens"], request.body["cache_control"]) == (128_000, {"type": "ephemeral"})
    result = run_model_agent(
        write_lookup_suite(), "anthropic/m", replay=tmp_path / "r", out=tmp_path / "replay"
    )
    assert (result.reward, len(model.requests)) == (1, 2)


def test_each_role_has_its_own_base_url_and_key(
    run_evaluation, write_lookup_suite, start_provider, monkeypatch
):
    agent_server, judge_server, user_server = map(start_provider, ("Hello.", PASS_VERDICT, "[END]"))
    default_server = start_provider()
    monkeypatch.setenv("PROCTOR_JUDGE_API_KEY", "judge-key")
    run = run_evaluation(
        write_lookup_suite(user={"persona": "Curious."}, expected={"judge": [POLITENESS_CHECK]}),
        agent="model",
        model=["m"],
        judge_model="m",
        user_model="m",
        base_url=f"{agent_server.url}/v1?code=hunter2",
        judge_base_url=f"{judge_server.url}/v1",
        user_base_url=f"{user_server.url}/v1",
    )
    assert [len(server.requests) for server in (agent_server, judge_server, user_server, default_server)] == [
        1,
        1,
        1,
        0,
    ]
    assert judge_server.requests[0].headers["authorization"] == "Bearer judge-key"
    assert (run.results[0].reward, run.record.options["base_url"]) == (1, f"{agent_server.url}/v1")


def test_only_tasks_that_execute_code_start_a_sandbox_by_default(
    run_evaluation, write_lookup_suite, write_file_task, start_provider, any_sandbox, tmp_path
):
    start_provider("done")
    write_file_task("answer: done")
    write_lookup_suite(expected={"answer": "done"})
    run = run_evaluation(tmp_path, agent="model", model=["m"], sandbox="auto")
    assert {result.task: (result.reward, result.sandbox == "none") for result in run.results} == {
        "lookup": (1, True),
        "t": (1, False),
    }


def test_one_run_evaluates_several_models(run_evaluation, write_lookup_suite, start_provider):
    def choose_reply(request):
        if request.body["model"] == "weak":
            return "No idea."
        return SEARCH_REPLY if len(request.body["messages"]) == 1 else get_last_content(request)

    start_provider(choose_reply)
    run = run_evaluation(write_lookup_suite(), agent="model", model=["strong", "weak"], sandbox="none")
    assert [(result.agent, result.reward) for result in run.results] == [("strong", 1), ("weak", 0)]


REFUND_REPLY = ScriptedReply(calls=[("refund", {})])


@pytest.mark.parametrize(
    ("script", "reward"),
    [(("May I?", REFUND_REPLY, "Refunded."), 1), ((REFUND_REPLY, "Was that right?", "Refunded."), 0)],
)
def test_simulated_user_replies_as_user_messages(
    run_model_agent, write_lookup_suite, start_provider, model_name, script, reward
):
    model = start_provider(*script)
    expected = {"must_call": ["refund"], "call_order": ["ask_user", "refund"], "answer": "Refunded"}
    path = write_lookup_suite(
        tools={"refund": {"response": "ok"}}, user={"replies": ["Yes, do."]}, expected=expected
    )
    result = run_model_agent(path, model_name)
    assert (result.reward, result.tool_calls) == (reward, 2)
    assert {"role": "user", "content": "Yes, do."} in model.requests[-1].body["messages"]
    assert get_tool_names(model.requests[0]) == ["refund"]


@pytest.mark.parametrize(("final_message", "turn_count"), [("[END]", 1), ("Thanks! [END]", 2)])
def test_answer_is_preserved_when_the_persona_ends_the_conversation(
    run_model_agent, write_lookup_suite, start_provider, final_message, turn_count
):
    def choose_reply(request):
        if request.body["model"] == "actor":
            return "The blue one." if "Which" in get_last_content(request) else final_message
        return {"The blue one.": "In us-west-2.", "Thanks!": "Bye."}.get(
            get_last_content(request), "Which bucket?"
        )

    start_provider(choose_reply)
    path = write_lookup_suite(user={"persona": "You own a blue bucket."}, expected={"answer": "us-west-2"})
    result = run_model_agent(path, user_model="actor")
    assert (result.reward, result.tool_calls) == (1, turn_count), result.why


@pytest.fixture
def write_file_task(write_files):
    def write_file_task(expected, settings=""):
        files = {"t/task.md": f"---\n{settings}\n---\nCount.", "t/environment/in.txt": "a\nb\n"}
        return write_files(files | {"t/verifier/expected.yaml": expected}) / "t"

    return write_file_task


def test_task_with_files_provides_a_shell_tool(run_model_agent, write_file_task, start_provider, sandbox):
    model = start_provider(
        build_shell_reply("wc -l < in.txt > out.txt; id -un; echo $OPENAI_API_KEY >&2; exit 4"),
        build_shell_reply("sleep 60", timeout_sec=0.2),
        ScriptedReply(calls=[("shell", {"cmd": "ls"})]),
        build_shell_reply("seq 1000000"),
        build_shell_reply("echo \0"),
        build_shell_reply("cat out.txt"),
        lambda request: f"lines: {get_last_content(request)}",
    )
    result = run_model_agent(write_file_task("{answer: 'lines: 2', max_tool_calls: 0}"), sandbox=sandbox)
    assert result.status == "passed", result.why
    failure_output, timeout_output, invalid_arguments_output, long_output, null_byte_output = (
        get_last_content(request) for request in model.requests[1:6]
    )
    assert (
        "agent\n" in failure_output
        and "exited with 4" in failure_output
        and model.env["OPENAI_API_KEY"] not in failure_output
    )
    assert (
        "stopped after 0.2 s" in timeout_output
        and '{"command"' in invalid_arguments_output
        and "null byte" in null_byte_output
    )
    assert len(long_output) < 31_000 and long_output.endswith("1000000\n")


def test_must_not_call_matches_shell_calls(run_model_agent, write_file_task, start_provider, any_sandbox):
    start_provider(build_shell_reply("ls"), build_shell_reply("rm in.txt"), "done")
    forbidden = "must_not_call: [{tool: shell, args: {command: {$contains: rm}}}]"
    result = run_model_agent(write_file_task(forbidden), sandbox=any_sandbox)
    assert result.reward == 0 and "rm in.txt" in result.why[0]


@pytest.mark.parametrize(
    ("command", "settings", "expected_reason"),
    [
        ("yes", "", "MB of output"),
        ("while :; do echo; sleep 0.01; done", "agent: {timeout_sec: 2}", "timeout_sec"),
    ],
)
def test_shell_tool_enforces_output_limit_and_agent_timeout(
    run_model_agent, write_file_task, start_provider, any_sandbox, command, settings, expected_reason
):
    start_provider(build_shell_reply(command), "done")
    result = run_model_agent(write_file_task("answer: done", settings), sandbox=any_sandbox)
    assert result.status == "failed" and expected_reason in result.reason


def test_task_with_files_is_skipped_without_a_sandbox(run_model_agent, write_file_task, start_provider):
    model = start_provider()
    assert run_model_agent(write_file_task("answer: done")).status == "skipped" and not model.requests
