"""Rollouts, from a scripted server whose replies have the fields of vLLM or SGLang."""

import asyncio
import json
import shlex

import pytest
from aiohttp import web

import proctor
from proctor import Options
from proctor.gateway.loopback import listen_on_loopback
from proctor.models.replies import ModelReply
from proctor.results.store import load_result
from tests.support.episode_tasks import load_refund_task
from tests.support.gateway_agents import FunctionAgent
from tests.support.scripted_model import ScriptedReply, build_chat_body

ARGUMENTS = '{ "id":"a" }'
TOOL_CALL = {"id": "c1", "type": "function", "function": {"name": "refund", "arguments": ARGUMENTS}}
GATEWAY_AGENT_CODE = """
import os, urllib.request
body = b'{"model": "m", "messages": [{"role": "user", "content": "Hi"}]}'
urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body).read()
"""


def build_token_reply(server, prompt_ids, sampled_ids, **message):
    body = build_chat_body("It is refunded.")
    choice = body["choices"][0]
    choice["message"] |= message
    choice["logprobs"] = {"content": [{"logprob": -token_id} for token_id in sampled_ids]}
    if server == "vllm":
        body["prompt_token_ids"], choice["token_ids"] = prompt_ids, sampled_ids
    else:
        choice |= {"prompt_token_ids": prompt_ids, "response_token_ids": sampled_ids}
    return ScriptedReply(body=body)


@pytest.mark.parametrize("server", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("second_prompt", "expected_sequences"),
    [
        ([1, 2, 3, 4], [([1, 2, 3, 4, 5], [0, 0, 1, 0, 1], [0, 0, -3, 0, -5])]),
        ([1, 2, 9], [([1, 2, 3], [0, 0, 1], [0, 0, -3]), ([1, 2, 9, 5], [0, 0, 0, 1], [0, 0, 0, -5])]),
    ],
)
def test_calls_are_joined_only_if_prompt_continues_tokens(
    start_provider, server, second_prompt, expected_sequences
):
    model = start_provider(
        build_token_reply(server, [1, 2], [3], content="", tool_calls=[TOOL_CALL]),
        build_token_reply(server, second_prompt, [5]),
    )
    options = Options(agent="model", model="m", token_ids=True)
    [result] = proctor.run(load_refund_task(), options, write_files=False).results
    rollout = result.rollout
    assert result.reward == 1
    assert [
        (item.token_ids, item.loss_mask, item.logprobs) for item in rollout.sequences
    ] == expected_sequences
    assert model.requests[1].body["messages"][2]["tool_calls"] == [TOOL_CALL]
    for request in model.requests:
        assert request.body["return_token_ids"] and request.body["logprobs"]
        assert request.headers["x-proctor-trial-id"] == rollout.trial_id


@pytest.mark.parametrize(
    "options", [{"model": "m"}, {"model": "m", "protocol": "responses"}, {"model": "claude-haiku-4-5"}]
)
def test_messages_have_chat_format_in_every_protocol(start_provider, options):
    model = start_provider(ScriptedReply(calls=[("refund", {"id": "a"})]), "It is refunded.")
    [result] = proctor.run(load_refund_task(), Options(agent="model", **options), write_files=False).results
    messages = result.rollout.messages
    assert [(message["role"], message["content"]) for message in messages] == [
        ("system", "Be brief."),
        ("user", "Refund order a."),
        ("assistant", ""),
        ("tool", "ok"),
        ("assistant", "It is refunded."),
    ]
    assert json.loads(messages[2]["tool_calls"][0]["function"]["arguments"]) == {"id": "a"}
    assert result.rollout.sequences == [] and "return_token_ids" not in model.requests[0].body


def test_streamed_tokens_are_concatenated():
    reply = ModelReply("chat")
    reply.read_event({"prompt_token_ids": [1], "choices": [{"delta": {"role": "assistant"}}]})
    for token_id in 2, 3:
        logprobs = {"content": [{"logprob": -token_id}]}
        reply.read_event({"choices": [{"delta": {}, "token_ids": [token_id], "logprobs": logprobs}]})
    sampled = reply.tokens.sampled_by_choice["0"]
    assert (reply.tokens.prompt_token_ids, sampled.token_ids, sampled.logprobs) == ([1], [2, 3], [-2, -3])


@pytest.mark.parametrize("server", ["vllm", "sglang"])
def test_streaming_agent_gets_token_ids_from_either_server(server, preloaded_sdks):
    request_bodies = []

    async def stream_reply(request):
        body = await request.json()
        request_bodies.append(body)
        if server == "sglang" and body.get("return_token_ids"):
            return web.json_response({"object": "error", "message": "not supported"}, status=400)
        logprobs = {"content": [{"logprob": -0.5}]}
        choice = {"index": 0, "delta": {"content": "Hi"}, "logprobs": logprobs, "finish_reason": "stop"}
        events = [{"choices": [choice]}]
        if body.get("return_token_ids"):
            events[0]["prompt_token_ids"], choice["token_ids"] = [1], [2]
        elif (
            server == "sglang" and body["return_input_ids_in_sglext"] and body["return_output_ids_in_sglext"]
        ):
            events.append({"choices": [], "sglext": {"input_ids": [1], "output_ids": [[2]]}})
        text = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
        return web.Response(text=f"{text}data: [DONE]\n\n", content_type="text/event-stream")

    async def run_agent_twice():
        async with listen_on_loopback(stream_reply, 0) as url:
            agent = FunctionAgent(lambda clients: clients.request_text(stream=True))
            options = Options(agent=agent, base_url=f"{url}/v1", token_ids=True, sandbox="none", attempts=2)
            suite = {"cases": [{"id": "a", "prompt": "Hello", "expected": {"answer": "Hi"}}]}
            return await proctor.run_async(suite, options, write_files=False)

    for result in asyncio.run(run_agent_twice()).results:
        [sequence] = result.rollout.sequences
        assert (result.reward, sequence.token_ids, sequence.logprobs) == (1, [1, 2], [0, -0.5])
    assert [body.get("max_tokens") for body in request_bodies] == [1, None, None]


@pytest.mark.parametrize("write_files", [True, False])
def test_sandboxed_agent_has_rollout(start_provider, any_sandbox, tmp_path, write_files):
    model = start_provider(build_token_reply("vllm", [1], [2]))
    command = f"python3 -c {shlex.quote(GATEWAY_AGENT_CODE)}"
    options = Options(
        agent_cmd=command, token_ids=True, sandbox=any_sandbox, out=tmp_path if write_files else None
    )
    [result] = proctor.run(load_refund_task(), options, write_files=write_files).results
    assert model.requests[0].body["return_token_ids"] and result.rollout.sequences[0].loss_mask == [0, 1]
    if write_files:
        stored_rollout = json.loads((tmp_path / result.folder / "rollout.json").read_text())
        assert stored_rollout["sequences"][0]["token_ids"] == [1, 2]
        assert stored_rollout["trial_id"] in (tmp_path / result.folder / "trace.jsonl").read_text()
        assert proctor.Run.open(tmp_path).results[0].rollout == result.rollout
        assert load_result(tmp_path / result.folder).rollout == result.rollout
