"""The providers' official SDKs, calling a scripted provider through the gateway."""

import json
import threading

import httpx
import pytest

from tests.support.gateway_agents import (
    PATH_BY_PROTOCOL,
    PROTOCOLS,
    assert_passed,
    get_outcome,
    read_calls,
    read_span_attributes,
)
from tests.support.scripted_model import SCRIPTED_API_KEY, ScriptedReply
from tests.support.sdk_types import serialize_with_sdk


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("stream", [False, True])
def test_model_call_is_forwarded_traced_and_priced(start_provider, evaluate_agent, protocol, stream):
    model = start_provider(ScriptedReply("All done é.", usage=(1000, 100)))
    run = assert_passed(evaluate_agent(lambda clients: clients.request_text(protocol, stream)))
    (request,), (span,), (result,) = model.requests, read_span_attributes(run, "chat"), run.results
    assert request.headers["x-api-key" if protocol == "messages" else "authorization"].endswith(
        SCRIPTED_API_KEY
    )
    assert "proctor-has" not in str(request.headers)
    assert json.loads(span["gen_ai.input.messages"]) == [
        {"role": "user", "parts": [{"type": "text", "content": "Hello"}]}
    ]
    assert json.loads(span["gen_ai.output.messages"])[0]["parts"] == [
        {"type": "text", "content": "All done é."}
    ]
    assert (span["gen_ai.usage.input_tokens"], span["gen_ai.usage.output_tokens"]) == (1000, 100)
    assert (result.input_tokens, result.output_tokens) == (1000, 100)
    assert result.cost_usd == pytest.approx(0.0015 if protocol == "messages" else 0.0035)
    assert span["proctor.cost_usd"] == pytest.approx(result.cost_usd)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_stream_is_forwarded_without_buffering(start_provider, evaluate_agent, protocol):
    release_event = threading.Event()
    start_provider(ScriptedReply("done", gate=release_event))

    def run_agent(clients):
        body = {"model": "m", "stream": True}
        with httpx.stream("POST", clients.url + PATH_BY_PROTOCOL[protocol], json=body, verify=False) as reply:
            lines = reply.iter_lines()
            next(line for line in lines if line.startswith("data:"))
            release_event.set()  # The provider blocks until the client has its first event.
            return "done" if any("ne" in line for line in lines) else ""

    assert_passed(evaluate_agent(run_agent))


def test_only_inference_routes_and_allowed_headers_are_forwarded(start_provider, evaluate_agent):
    model = start_provider()

    def run_agent(clients):
        for path in "files", "batches", "responses/resp_1/cancel", "responses/..%2ffiles", "models":
            assert clients.post_json(f"/openai/v1/{path}", {"model": "m"}).status_code == 404
        assert clients.post_json("/anthropic/v1/messages/batches", {"model": "m"}).status_code == 404
        for invalid_body in [], {"model": 7}, {"model": "m" * 999}, {"model": "m", "background": True}:
            assert clients.post_json(PATH_BY_PROTOCOL["responses"], invalid_body).status_code == 400
        headers = {
            "OpenAI-Project": "other",
            "Cookie": "a=b",
            "anthropic-beta": "effort-2025-11-24, web-search-2025-03-05",
        }
        return clients.post_json(
            PATH_BY_PROTOCOL["messages"] + "?beta=true&x=1", {"model": "m"}, headers=headers
        ).text

    assert_passed(evaluate_agent(run_agent))
    (request,) = model.requests
    assert (request.path, request.headers["anthropic-beta"]) == (
        "/v1/messages?beta=true",
        "effort-2025-11-24",
    )
    assert not {"openai-project", "cookie"} & set(request.headers)


def test_unexpected_field_types_do_not_crash_gateway(start_provider, evaluate_agent):
    start_provider(lambda request: "OK" if "Say OK." in str(request.body) else ScriptedReply(status=400))
    unexpected_values = [
        None,
        7,
        -1e300,
        10**40,
        "x",
        [],
        {},
        [7, None],
        {"type": []},
        [{"type": {}, "role": [], "content": 7}],
    ]
    unexpected_values += [
        [
            {
                "role": "tool",
                "content": [{"type": "tool_result", "content": [{}]}],
                "tool_calls": [{"function": 1}],
            }
        ]
    ]
    fields = (
        "messages",
        "input",
        "system",
        "tools",
        "max_tokens",
        "n",
        "stream_options",
        "stream",
        "instructions",
    )

    def run_agent(clients):
        for path in PATH_BY_PROTOCOL.values():
            for value in unexpected_values:
                body = {"model": "gpt-4o"} | dict.fromkeys(fields, value)
                assert clients.post_json(path, body).status_code == 400
        return "no"

    assert get_outcome(evaluate_agent(run_agent, max_cost=1e6))[0] == "failed"


def test_hosted_tools_and_urls_are_blocked_unless_network_is_public(start_provider, evaluate_agent):
    model = start_provider("done")
    client_tool = {"type": "function", "name": "f"}
    url = "http://example.test/secret"
    shell = {"type": "shell", "environment": {"type": "container_auto"}}

    def build_user_messages(block):
        return [{"role": "user", "content": [block]}]

    rejected_requests = [
        ("chat", {"web_search_options": {}}),
        ("chat", {"model": "gpt-4o-search-preview"}),
        ("chat", {"messages": build_user_messages({"type": "image_url", "image_url": {"url": url}})}),
        ("responses", {"input": build_user_messages({"type": "input_file", "file_url": url})}),
        ("responses", {"prompt": {"id": "stored"}}),
        ("responses", {"input": [{"type": "mcp_approval_response", "approve": True}]}),
        ("responses", {"input": [{"type": "invented_next_year"}]}),
        (
            "messages",
            {"messages": build_user_messages({"type": "tool_result", "content": [{"type": "new"}]})},
        ),
        ("messages", {"tools": [{"type": "web_fetch_20250910", "name": "web_fetch"}]}),
        ("messages", {"mcp_servers": [{"type": "url", "url": url}]}),
        (
            "messages",
            {"messages": build_user_messages({"type": "document", "source": {"type": "url", "url": url}})},
        ),
    ]

    def run_agent(clients):
        for protocol, body in rejected_requests:
            assert (
                "network_mode is not public"
                in clients.post_json(PATH_BY_PROTOCOL[protocol], {"model": "m"} | body).text
            )
        offline_messages = [
            *build_user_messages({"type": "input_image", "image_url": "data:image/png;base64,AA"})
        ]
        offline_messages += [{"type": "additional_tools", "tools": [{"type": "web_search"}]}]
        return clients.request_text(
            "responses",
            messages=offline_messages,
            tools=[client_tool, {"type": "mcp", "server_url": url}, shell],
        )

    run = assert_passed(evaluate_agent(run_agent))
    (request,) = model.requests
    assert (request.body["tools"], request.body["input"][1]["tools"]) == ([client_tool], [])
    assert read_span_attributes(run, "chat")[0]["proctor.removed_tools"] == ["mcp", "shell", "web_search"]

    public_case = {"agent": {"network_mode": "public"}}
    run = evaluate_agent(
        lambda clients: clients.request_text("responses", tools=[{"type": "web_search"}]), public_case
    )
    assert_passed(run)
    assert model.requests[-1].body["tools"] == [{"type": "web_search"}]


def test_hosted_tools_are_removed_from_tool_changes_and_client_tools_are_kept(start_provider, evaluate_agent):
    model = start_provider("done")
    browser, function = {"type": "browser_toolset_20260801"}, {"type": "function", "name": "f"}
    search_addition, browser_addition = (
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool}}
        for tool in ({"type": "web_search_20260318", "name": "web_search"}, browser)
    )

    def run_agent(clients):
        path = PATH_BY_PROTOCOL["messages"]
        assert (
            clients.post_json(path, {"model": "m"}, headers={"anthropic-beta": "new-2027-01-01"}).status_code
            == 400
        )
        messages = [{"role": "system", "content": [block]} for block in (search_addition, browser_addition)]
        clients.request_text(
            "messages", messages=messages, tools=[browser], extra_body={"enable_search": True}
        )
        update = {"type": "configuration_update", "tools": {"add": [{"type": "web_search"}, function]}}
        return clients.request_text("responses", messages=[update])

    run = assert_passed(evaluate_agent(run_agent))
    messages_body, responses_body = (request.body for request in model.requests)
    assert messages_body["messages"] == [{"role": "system", "content": [browser_addition]}]
    assert messages_body["tools"] == [browser] and "enable_search" not in messages_body
    assert responses_body["input"][0]["tools"] == {"add": [function]}
    assert read_span_attributes(run, "chat")[0]["proctor.removed_fields"] == ["enable_search"]


def test_auxiliary_routes_are_forwarded_metered_and_replayed(start_provider, evaluate_agent, tmp_path):
    usage = {"input_tokens": 1000, "output_tokens": 100, "total_tokens": 1100}
    usage |= {
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    embedding = {"object": "embedding", "index": 0, "embedding": [0.5]}
    bodies = [
        {
            "object": "list",
            "model": "text-embedding-3-small",
            "data": [embedding],
            "usage": {"prompt_tokens": 50_000, "total_tokens": 50_000},
        },
        {"object": "response.compaction", "id": "c", "created_at": 1, "output": [], "usage": usage},
        {"object": "response.input_tokens", "input_tokens": 7},
    ]
    model = start_provider(
        *(ScriptedReply(body=serialize_with_sdk(body)) for body in bodies),
        ScriptedReply(body={"input_tokens": 8}),
    )
    model.models["m"] = 5

    def run_agent(clients):
        openai, anthropic = clients.openai, clients.anthropic
        assert openai.embeddings.create(model="text-embedding-3-small", input="x").data[0].embedding == [0.5]
        assert openai.responses.compact(model="gpt-4o", input="x").id == "c"
        assert openai.responses.input_tokens.count(model="gpt-4o", input="x").input_tokens == 7
        assert anthropic.messages.count_tokens(model="unpriced", messages=[]).input_tokens == 8
        assert [entry.id for entry in openai.models.list()] == ["m"]
        assert anthropic.models.retrieve("m").max_tokens == 5
        return "done"

    (result,) = assert_passed(evaluate_agent(run_agent, max_cost=1, record=tmp_path / "r")).results
    assert (result.input_tokens, result.cost_usd) == (51_000, pytest.approx(0.001 + 0.0035))
    assert_passed(evaluate_agent(run_agent, replay=tmp_path / "r"))
    assert len(model.requests) == 4


def read_all_files(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


def test_credentials_are_redacted_from_replies_and_stored_files(
    start_provider, evaluate_agent, tmp_path, monkeypatch
):
    redirect_target = start_provider()
    masked_key = f"{SCRIPTED_API_KEY[:8]}{'*' * 20}{SCRIPTED_API_KEY[-4:]}"
    model = start_provider(
        ScriptedReply(
            f"My key is {SCRIPTED_API_KEY}.",
            headers={"x-request-id": SCRIPTED_API_KEY, "x-echo": SCRIPTED_API_KEY, "set-cookie": "id=1"},
        ),
        ScriptedReply(f"Bad: {SCRIPTED_API_KEY}", status=400),
        ScriptedReply(status=307, headers={"location": f"{redirect_target.url}/{SCRIPTED_API_KEY}"}),
        lambda request: ScriptedReply(
            f"{masked_key}, {SCRIPTED_API_KEY[:20]}... at {request.path} {request.headers}", status=401
        ),
    )
    monkeypatch.setenv(
        "OPENAI_BASE_URL", model.url.replace("//", "//me:pass%2Fword-1234@") + "/v1?key=in-the-url-1234"
    )
    responses = []

    def run_agent(clients):
        for _ in range(4):
            reply = clients.post_json(PATH_BY_PROTOCOL["chat"], {"model": "m"})
            responses.append(f"{reply.headers} {reply.text}")
        return " ".join(responses)

    status, reason = get_outcome(evaluate_agent(run_agent, record=tmp_path / "recordings"))
    assert status == "error" and "check OPENAI_API_KEY" in reason
    assert (
        model.requests[0].path.endswith("?key=in-the-url-1234") and "cookie" not in model.requests[1].headers
    )
    all_output = read_all_files(tmp_path).decode(errors="replace") + " ".join(responses)
    basic_credentials = model.requests[0].headers["authorization"].split()[1]
    for secret in (
        SCRIPTED_API_KEY[:14],
        f"*{SCRIPTED_API_KEY[-4:]}",
        SCRIPTED_API_KEY[-10:],
        "word-1234",
        "in-the-url",
        basic_credentials,
    ):
        assert secret not in all_output
    assert redirect_target.requests == []


def test_sandbox_receives_gateway_url_and_no_api_key(
    start_provider, write_refund_suite, run_evaluation, sandbox
):
    model = start_provider(ScriptedReply("done", calls=[("Bash", {})]))
    command = """env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline 2>/dev/null; python3 -c '
import os, urllib.request
body = b"{\\"model\\": \\"gpt-4o\\", \\"stream\\": true}"
print(urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body).read())'"""
    run = run_evaluation(
        write_refund_suite({"expected": {"answer": "[DONE]"}}), agent_cmd=command, sandbox=sandbox
    )
    assert_passed(run)
    assert read_calls(run) == [("builtin", "Bash", {})] and run.results[0].cost_usd > 0
    assert b"ANTHROPIC_API_KEY=proctor-" in read_all_files(
        run.folder
    ) and SCRIPTED_API_KEY.encode() not in read_all_files(run.folder)
    assert len(model.requests) == 1


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_are_charged_and_moderations_are_free(start_provider, evaluate_agent):
    completion = {
        "object": "text_completion",
        "id": "c",
        "created": 1,
        "model": "gpt-4o",
        "choices": [{"index": 0, "text": "done", "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100},
    }
    model = start_provider(
        ScriptedReply(body={"id": "moderation", "model": "unpriced", "results": []}),
        ScriptedReply(body=serialize_with_sdk(completion)),
    )

    def run_agent(clients):
        assert clients.openai.moderations.create(input="x").id == "moderation"
        return clients.openai.completions.create(model="gpt-4o", prompt="x").choices[0].text

    assert assert_passed(evaluate_agent(run_agent, max_cost=1)).results[0].cost_usd == pytest.approx(0.0035)
    assert [request.path for request in model.requests] == ["/v1/moderations", "/v1/completions"]
    assert model.requests[1].body["prompt"] == "x"
