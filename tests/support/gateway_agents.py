"""Agents that exercise the gateway and the model client, and readers for the runs that they produce."""

import asyncio
import inspect
import json
from functools import cached_property

from proctor.agents.base import Agent, AgentResult
from proctor.gateway.inference import PROTOCOL_BY_PATH, build_sdk_environment
from proctor.gateway.server import Gateway
from proctor.models.requests import ModelRequest
from proctor.tracing import read_spans

HELLO_MESSAGES = [{"role": "user", "content": "Hello"}]
PROTOCOLS = ["chat", "responses", "messages"]
PATH_BY_PROTOCOL = {protocol: path for path, protocol in PROTOCOL_BY_PATH.items()}

PASS_VERDICT = json.dumps({"reasoning": "It is polite.", "verdict": "pass", "score": 1})
POLITENESS_CHECK = {"id": "polite", "criterion": "It is polite.", "expected": "the hidden answer"}
JUDGED_CASE = {"expected": {"answer": "done", "judge": [POLITENESS_CHECK]}}


class GatewayClients:
    """The providers' official SDK clients, configured as the environment of a sandbox would configure them."""

    def __init__(self, url):
        self.url = url
        self.max_retries = 0
        self._environment = build_sdk_environment(url)

    @cached_property
    def openai(self):
        import openai

        return self._create_client(openai, openai.OpenAI, "OPENAI")

    @cached_property
    def anthropic(self):
        import anthropic

        return self._create_client(anthropic, anthropic.Anthropic, "ANTHROPIC")

    def request_text(self, protocol="chat", stream=False, messages=HELLO_MESSAGES, **parameters):
        """Send `messages` with the SDK for `protocol`, and return the text of the reply."""
        send_request = {
            "chat": self._request_chat_text,
            "responses": self._request_responses_text,
            "messages": self._request_messages_text,
        }[protocol]
        return send_request(messages, stream, parameters)

    def post_json(self, path, body, **options):
        import httpx

        return httpx.post(self.url + path, json=body, verify=False, trust_env=False, timeout=20, **options)

    def call_tool(self, name, **arguments):
        """Return the result of the tool `name`, or None if the call fails."""
        return self.post_json(f"/tools/{name}", arguments).json().get("result")

    def _create_client(self, sdk, client_type, variable_prefix):
        return client_type(
            base_url=self._environment[f"{variable_prefix}_BASE_URL"],
            api_key=self._environment[f"{variable_prefix}_API_KEY"],
            max_retries=self.max_retries,
            timeout=20,
            http_client=sdk.DefaultHttpxClient(verify=False, trust_env=False),
        )

    def _request_chat_text(self, messages, stream, parameters):
        parameters = {"model": "gpt-4o"} | parameters
        reply = self.openai.chat.completions.create(messages=messages, stream=stream, **parameters)
        if stream:
            return "".join(chunk.choices[0].delta.content or "" for chunk in reply)
        return reply.choices[0].message.content or ""

    def _request_responses_text(self, messages, stream, parameters):
        parameters = {"model": "gpt-4o"} | parameters
        if not stream:
            return self.openai.responses.create(input=messages, **parameters).output_text
        with self.openai.responses.stream(input=messages, **parameters) as events:
            return events.get_final_response().output_text

    def _request_messages_text(self, messages, stream, parameters):
        parameters = {"model": "claude-haiku-4-5", "max_tokens": 99} | parameters
        if not stream:
            reply = self.anthropic.messages.create(messages=messages, **parameters)
            return "".join(getattr(block, "text", "") for block in reply.content)
        with self.anthropic.messages.stream(messages=messages, **parameters) as events:
            return "".join(events.text_stream)


class FunctionAgent(Agent):
    """An agent whose answer is the return value of `function`.

    A coroutine function receives the GatewaySession. Any other function runs in a thread and receives
    GatewayClients, which reach the gateway over loopback.
    """

    name = "function"

    def __init__(self, function):
        self._function = function

    def needs_sandbox(self, task):
        return False

    async def run_task(self, context):
        if inspect.iscoroutinefunction(self._function):
            return AgentResult(await self._function(context.gateway_session))
        gateway = Gateway(context.gateway_session)
        server = await asyncio.get_running_loop().create_server(gateway.server, "127.0.0.1", 0)
        clients = GatewayClients(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        try:
            async with asyncio.timeout(context.task.agent.timeout_sec):
                return AgentResult(await asyncio.to_thread(self._function, clients))
        except TimeoutError:
            return AgentResult("", context.timeout_message)
        except AssertionError:
            raise
        except Exception as error:
            return AgentResult("", f"the agent crashed: {error!r}")
        finally:
            server.close()
            await gateway.close()
            await gateway.server.shutdown(0.01)


async def request_reply(client, model_name, body):
    """Send `body` as a request that Proctor wrote, and return the reply."""
    return await client.request_reply(ModelRequest.from_model_name(model_name, body))


def make_abandoning_agent(delay_sec, is_ready):
    """Return an agent that calls the model `m`, and cancels the call `delay_sec` after `is_ready()`."""

    async def run_agent(session):
        call = asyncio.ensure_future(request_reply(session.model_client, "m", {"messages": HELLO_MESSAGES}))
        await asyncio.sleep(0)
        while not is_ready():
            await asyncio.sleep(0.01)
        await asyncio.sleep(delay_sec)
        call.cancel()
        await asyncio.gather(call, return_exceptions=True)
        return "no"

    return run_agent


def read_span_attributes(run, name_prefix):
    """Return the attributes of each span of the first trial whose name starts with `name_prefix`."""
    spans = read_spans(run.folder / run.results[0].folder / "trace.jsonl")
    return [span["attributes"] for span in spans if span["name"].startswith(name_prefix)]


def read_calls(run):
    """Return the kind, tool name and arguments of each call in the evidence of the first trial."""
    evidence = json.loads((run.folder / run.results[0].folder / "evidence.json").read_text())
    return [(call["kind"], call["tool"], call["args"]) for call in evidence["calls"]]


def get_outcome(run):
    """Return the status and the joined failure reasons of the only trial of `run`."""
    (result,) = run.results
    return result.status, " ".join(result.why)


def assert_passed(run):
    """Assert that the only trial of `run` passed, and return `run`."""
    assert get_outcome(run) == ("passed", ""), get_outcome(run)
    return run
