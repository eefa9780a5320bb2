"""A mock model provider on loopback that serves Chat Completions, Responses and Messages from a script.

    tool_call = ScriptedReply(calls=[("search", {"q": "x"})])
    with ScriptedModel(ScriptedReply(status=429), tool_call, "Done.") as model:
        monkeypatch.setenv(...)  # For each entry of model.env.
        model.requests[0].body

Each request consumes the next step, and the last step repeats. A step is a ScriptedReply, a string, or a
function that receives the ReceivedRequest and returns either. Replies are built with the SDKs' types.
"""

import json
import threading
import traceback
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.sdk_types import build_error_body, build_model_body, load_sdk_types, serialize_with_sdk

SCRIPTED_API_KEY = "sk-scripted-7c1f0e9a52b44d6e8f3a"
GATE_TIMEOUT_SEC = 30

_PROTOCOL_BY_PATH = {"/v1/chat/completions": "chat", "/v1/responses": "responses", "/v1/messages": "messages"}


@dataclass
class ScriptedReply:
    text: str = ""
    """The reply's text, or the error message if `status` is not 200."""
    calls: list = field(default_factory=list)
    """(name, arguments) pairs. A string is sent verbatim. For Responses, a third item holds extra fields."""
    status: int = 200
    error_code: str | None = None
    """The `code` of an OpenAI error, if `status` is not 200."""
    body: dict | None = None
    """A body to send instead, for a shape that only a compatible server produces."""
    reasoning: str = ""
    """The reasoning that precedes the text, in Responses and Messages."""
    headers: dict = field(default_factory=dict)
    usage: tuple | None = (100, 20)
    """The input and output token counts."""
    truncate_at: int | None = None
    """Disconnect after `events[:truncate_at]` of a stream, or after half of any other body."""
    delay: float = 0
    """The seconds to wait before replying."""
    gate: threading.Event | None = None
    """A stream waits for this event after its first SSE event, and any other reply before it starts."""


@dataclass
class ReceivedRequest:
    path: str
    protocol: str | None
    headers: dict
    """With lower-case names."""
    body: dict
    index: int


class ScriptedModel:
    """Serves `script` for the duration of a `with` block, and collects the requests in `requests`."""

    def __init__(self, *script):
        self.script = list(script) or ["Done."]
        self.requests = []
        self.models = {}
        """The `max_tokens` of each model in the Models API, whose requests consume no step."""
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def __enter__(self):
        load_sdk_types()
        self._server = _Server(("127.0.0.1", 0), _RequestHandler)
        self._server.model = self
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.env = {
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "ANTHROPIC_BASE_URL": self.url,
            "OPENAI_API_KEY": SCRIPTED_API_KEY,
            "ANTHROPIC_API_KEY": SCRIPTED_API_KEY,
        }
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def enable_tls(self, ssl_context):
        self._server.socket = ssl_context.wrap_socket(self._server.socket, server_side=True)

    def record_request(self, path, headers, body):
        protocol = _PROTOCOL_BY_PATH.get(path.partition("?")[0])
        with self._lock:
            request = ReceivedRequest(path, protocol, headers, body, len(self.requests))
            self.requests.append(request)
        return request

    def wait_for_reply(self, request):
        """Return the scripted reply to `request`, after its delay."""
        reply = self.script[min(request.index, len(self.script) - 1)]
        if callable(reply):
            reply = reply(request)
        if isinstance(reply, str):
            reply = ScriptedReply(reply)
        if not (request.protocol or reply.body):
            reply = ScriptedReply("No such route.", status=404)
        self._closed.wait(reply.delay)
        return reply


def build_chat_body(content, finish_reason="stop"):
    """Return a Chat Completions body that is not validated, for `ScriptedReply.body`."""
    return {
        "choices": [{"message": {"role": "assistant", "content": content}, "finish_reason": finish_reason}]
    }


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        """Ignore the error: a client may disconnect at any time."""


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1

    def log_message(self, *_):
        pass

    @property
    def _is_anthropic(self):
        return "anthropic-version" in self.headers

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = self.server.model.record_request(self.path, headers, body)
        reply = self.server.model.wait_for_reply(request)
        if reply.body:
            self._send_json(reply, reply.body)
            return
        if reply.status != 200:
            message = reply.text or "Scripted fault."
            self._send_json(
                reply, build_error_body(self._is_anthropic, reply.status, message, reply.error_code)
            )
            return
        build_reply = _REPLY_BUILDERS[request.protocol]
        response_body, events = build_reply(request, replace(reply, usage=reply.usage or (0, 0)))
        try:
            payloads = [
                _serialize_payload(payload, reply)
                for payload in (events if body.get("stream") else [response_body])
            ]
        except Exception:
            traceback.print_exc()
            raise
        if body.get("stream"):
            self._send_events(
                reply, [event for event in payloads if reply.usage or not _is_usage_chunk(event)]
            )
        else:
            self._send_json(reply, payloads[0])

    def do_GET(self):
        models = [build_model_body(self._is_anthropic, *entry) for entry in self.server.model.models.items()]
        bodies = {"/v1/models": {"data": models}} | {f"/v1/models/{model['id']}": model for model in models}
        body = bodies.get(self.path.partition("?")[0])
        self._send_json(
            ScriptedReply(status=200 if body else 404),
            body or build_error_body(self._is_anthropic, 404, "Not found."),
        )

    def _send_head(self, reply, headers):
        self.send_response(reply.status)
        if reply.status >= 429 and not reply.headers:
            headers = headers | {"retry-after-ms": "1"}  # Makes clients retry immediately.
        for name, value in (headers | reply.headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.close_connection = reply.truncate_at is not None

    def _send_json(self, reply, body):
        if reply.gate:
            reply.gate.wait(GATE_TIMEOUT_SEC)
        data = json.dumps(body).encode()
        self._send_head(reply, {"Content-Type": "application/json", "Content-Length": len(data)})
        self.wfile.write(data if reply.truncate_at is None else data[: len(data) // 2])

    def _send_events(self, reply, events):
        self._send_head(reply, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        for event in events[: reply.truncate_at]:
            data = _format_event(event).encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
            self.wfile.flush()
            if reply.gate:
                reply.gate.wait(GATE_TIMEOUT_SEC)
        if reply.truncate_at is None:
            self.wfile.write(b"0\r\n\r\n")


def _serialize_payload(payload, reply):
    """Serialize a body or an event with the SDK, and remove its usage if `reply` has none."""
    if payload == "[DONE]":
        return payload
    payload = serialize_with_sdk(payload)
    if not reply.usage:
        for container in payload, payload.get("message", {}), payload.get("response", {}):
            container.pop("usage", None)
    return payload


def _is_usage_chunk(event):
    return isinstance(event, dict) and event.get("choices") == []


def _format_event(event):
    if isinstance(event, str):
        return f"data: {event}\n\n"
    type_line = f"event: {event['type']}\n" if "type" in event else ""
    return f"{type_line}data: {json.dumps(event)}\n\n"


def _split_in_half(string):
    """Return the non-empty halves of `string`, which a stream sends as separate deltas."""
    middle = len(string) // 2
    return [half for half in (string[:middle], string[middle:]) if half]


def _iter_tool_calls(request, reply):
    """Yield the ID, name, serialized arguments and extra fields of each call in `reply`."""
    for index, (name, arguments, *extra_fields) in enumerate(reply.calls):
        serialized = arguments if isinstance(arguments, str) else json.dumps(arguments)
        yield f"call_{request.index}_{index}", name, serialized, dict(*extra_fields)


def _build_chat_reply(request, reply):
    """Return `reply` as a Chat Completions body, and as the equivalent stream events."""
    metadata = {"id": f"chatcmpl-{request.index}", "created": 1, "model": request.body.get("model")}
    message = {"role": "assistant", "content": reply.text or (None if reply.calls else "")}
    deltas = [{"role": "assistant", "content": ""}]
    deltas += [{"content": half} for half in _split_in_half(reply.text)]
    for index, (call_id, name, arguments, _) in enumerate(_iter_tool_calls(request, reply)):
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        message.setdefault("tool_calls", []).append(call)
        deltas.append({"tool_calls": [call | {"index": index, "function": {"name": name, "arguments": ""}}]})
        for half in _split_in_half(arguments):
            deltas.append({"tool_calls": [{"index": index, "function": {"arguments": half}}]})
    finish_reason = "tool_calls" if reply.calls else "stop"
    input_tokens, output_tokens = reply.usage
    usage_field = {
        "usage": {
            "prompt_tokens": input_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": input_tokens + output_tokens,
        }
    }
    chunk = metadata | {"object": "chat.completion.chunk"}
    events = [chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    events.append(chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]})
    if (request.body.get("stream_options") or {}).get("include_usage"):
        events.append(chunk | {"choices": []} | usage_field)
    choices = [{"index": 0, "message": message, "finish_reason": finish_reason}]
    return metadata | {"object": "chat.completion", "choices": choices} | usage_field, [*events, "[DONE]"]


def _build_responses_reply(request, reply):
    """Return `reply` as a Responses body, and as the equivalent stream events."""
    initial_response = {
        "id": f"resp_{request.index}",
        "object": "response",
        "created_at": 1,
        "output": [],
        "model": request.body.get("model"),
        "status": "in_progress",
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    }
    events = [{"type": "response.created", "response": initial_response}]
    output_items = []

    def add_item(item, initial_fields, content_events):
        position = {"output_index": len(output_items)}
        completed_item = item | {"status": "completed"}
        initial_item = item | initial_fields | {"status": "in_progress"}
        if item["type"] == "custom_tool_call":
            del completed_item["status"], initial_item["status"]
        output_items.append(completed_item)
        events.append({"type": "response.output_item.added", "item": initial_item} | position)
        for event_type, fields in content_events:
            events.append({"type": f"response.{event_type}", "item_id": item["id"]} | position | fields)
        events.append({"type": "response.output_item.done", "item": completed_item} | position)

    if reply.reasoning:
        summary = [{"type": "summary_text", "text": reply.reasoning}]
        reasoning = {"type": "reasoning", "id": f"rs_{request.index}", "encrypted_content": "opaque"}
        add_item(reasoning | {"summary": summary}, {"summary": []}, [])
    if reply.text or not reply.calls:
        part = {"type": "output_text", "text": reply.text, "annotations": []}
        text_events = [
            ("content_part.added", {"part": part | {"text": ""}}),
            *(("output_text.delta", {"delta": half, "logprobs": []}) for half in _split_in_half(reply.text)),
            ("output_text.done", {"text": reply.text, "logprobs": []}),
            ("content_part.done", {"part": part}),
        ]
        text_events = [(event_type, {"content_index": 0} | fields) for event_type, fields in text_events]
        message = {"type": "message", "id": f"msg_{request.index}", "role": "assistant", "content": [part]}
        add_item(message, {"content": []}, text_events)
    for call_id, name, arguments, extra_fields in _iter_tool_calls(request, reply):
        item = {
            "type": "function_call",
            "id": f"fc_{call_id}",
            "call_id": call_id,
            "name": name,
        } | extra_fields
        field_name = "arguments" if item["type"] == "function_call" else "input"
        event_prefix = f"{item['type']}_{field_name}"
        call_events = [(f"{event_prefix}.delta", {"delta": half}) for half in _split_in_half(arguments)]
        call_events.append((f"{event_prefix}.done", {field_name: arguments}))
        add_item(item | {field_name: arguments}, {field_name: ""}, call_events)
    response = initial_response | {"status": "completed", "output": output_items}
    input_tokens, output_tokens = reply.usage
    response["usage"] = {
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    events.append({"type": "response.completed", "response": response})
    return response, [event | {"sequence_number": index} for index, event in enumerate(events)]


def _build_messages_reply(request, reply):
    """Return `reply` as a Messages body, and as the equivalent stream events."""
    initial_message = {
        "id": f"msg_{request.index}",
        "type": "message",
        "role": "assistant",
        "content": [],
        "model": request.body.get("model"),
        "stop_reason": None,
        "stop_sequence": None,
    }
    stop_fields = {"stop_reason": "tool_use" if reply.calls else "end_turn", "stop_sequence": None}
    input_tokens, output_tokens = reply.usage
    initial_usage = {"usage": {"input_tokens": input_tokens, "output_tokens": 1}}
    final_usage = {"usage": {"input_tokens": input_tokens, "output_tokens": output_tokens}}
    events = [{"type": "message_start", "message": initial_message | initial_usage}]
    blocks = []

    def add_block(block, initial_fields, deltas):
        position = {"index": len(blocks)}
        blocks.append(block)
        events.append({"type": "content_block_start", "content_block": block | initial_fields} | position)
        events.extend({"type": "content_block_delta", "delta": delta} | position for delta in deltas)
        events.append({"type": "content_block_stop"} | position)

    if reply.reasoning:
        block = {"type": "thinking", "thinking": reply.reasoning, "signature": "opaque"}
        add_block(block, {"thinking": ""}, [{"type": "thinking_delta", "thinking": reply.reasoning}])
    if reply.text or not reply.calls:
        deltas = [{"type": "text_delta", "text": half} for half in _split_in_half(reply.text)]
        add_block({"type": "text", "text": reply.text}, {"text": ""}, deltas)
    for (call_id, name, arguments, _), call in zip(
        _iter_tool_calls(request, reply), reply.calls, strict=True
    ):
        deltas = [{"type": "input_json_delta", "partial_json": half} for half in _split_in_half(arguments)]
        block = {"type": "tool_use", "id": f"toolu_{call_id}", "name": name, "input": call[1]}
        add_block(block, {"input": {}}, deltas)
    events += [{"type": "message_delta", "delta": stop_fields} | final_usage, {"type": "message_stop"}]
    return initial_message | stop_fields | {"content": blocks} | final_usage, events


_REPLY_BUILDERS = {
    "chat": _build_chat_reply,
    "responses": _build_responses_reply,
    "messages": _build_messages_reply,
}
