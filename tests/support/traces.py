"""Renders one agent run, a list of `RecordedCall` and an answer, in each trace format."""

import json
from typing import Any, NamedTuple

from proctor.tracing import encode_attributes

PROMPT = "Refund order 42."


class RecordedCall(NamedTuple):
    tool: str
    args: Any
    result: str = "ok"
    is_error: bool = False


def render_chat_messages(calls, answer):
    messages = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": PROMPT}]
    for call in calls:  # Every call has the same id, as in real logs.
        function = {"name": call.tool, "arguments": json.dumps(call.args)}
        tool_calls = [{"id": "call_0", "type": "function", "function": function}]
        messages.append({"role": "assistant", "content": None, "tool_calls": tool_calls})
        messages.append(
            {"role": "tool", "tool_call_id": "call_0", "content": call.result, "is_error": call.is_error}
        )
    return [*messages, {"role": "assistant", "content": answer}]


def render_responses_items(calls, answer):
    items = [{"role": "user", "content": PROMPT}, {"type": "reasoning", "summary": []}]
    for index, call in enumerate(calls):
        ids = {"call_id": f"call_{index}"}
        items.append(
            {"type": "function_call", "id": "fc", "name": call.tool, "arguments": json.dumps(call.args)} | ids
        )
        items.append({"type": "function_call_output", "output": call.result, "is_error": call.is_error} | ids)
    return [
        *items,
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": answer}]},
    ]


def render_anthropic_messages(calls, answer):
    messages = [{"role": "user", "content": PROMPT}]
    for index, call in enumerate(calls):
        tool_use = {"type": "tool_use", "id": f"toolu_{index}", "name": call.tool, "input": call.args}
        messages.append({"role": "assistant", "content": [{"type": "text", "text": "One moment."}, tool_use]})
        content = [{"type": "text", "text": call.result}]
        result = {
            "type": "tool_result",
            "tool_use_id": f"toolu_{index}",
            "content": content,
            "is_error": call.is_error,
        }
        messages.append({"role": "user", "content": [result]})
    blocks = [{"type": "thinking", "thinking": "It was refunded."}, {"type": "text", "text": answer}]
    return {"messages": [*messages, {"role": "assistant", "content": blocks}]}


def render_atif(calls, answer):
    steps = [{"source": "user", "message": PROMPT}]
    for call in calls:
        result = {"source_call_id": "c", "content": call.result, "extra": {"is_error": call.is_error}}
        tool_calls = [{"tool_call_id": "c", "function_name": call.tool, "arguments": call.args}]
        steps.append(
            {"source": "agent", "message": "", "tool_calls": tool_calls, "observation": {"results": [result]}}
        )
    return {"schema_version": "ATIF-v1.8", "steps": [*steps, {"source": "agent", "message": answer}]}


def render_spans(attribute_sets, failed_indexes=()):
    spans = [
        {
            "traceId": "1" * 32,
            "spanId": f"{index + 1:016x}",
            "name": "span",
            "startTimeUnixNano": str((2 * index + 1) * 10**9),
            "endTimeUnixNano": str((2 * index + 2) * 10**9),
            "attributes": encode_attributes(attributes),
            "status": {"code": 2 if index in failed_indexes else 0},
        }
        for index, attributes in enumerate(attribute_sets)
    ]
    return {"resourceSpans": [{"scopeSpans": [{"spans": spans[::-1]}]}]}


def build_genai_model_span(output_parts, input_messages=()):
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.input.messages": json.dumps(input_messages),
        "gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": output_parts}]),
    }


def render_genai_spans(calls, answer):
    attribute_sets = [
        {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": call.tool,
            "gen_ai.tool.call.arguments": json.dumps(call.args),
            "gen_ai.tool.call.result": call.result,
        }
        for call in calls
    ]
    attribute_sets.append(build_genai_model_span([{"type": "text", "content": answer}]))
    return render_spans(attribute_sets, [index for index, call in enumerate(calls) if call.is_error])


def render_openinference_spans(calls, answer):
    attribute_sets = [
        {
            "openinference.span.kind": "TOOL",
            "tool.name": call.tool,
            "input.value": json.dumps(call.args),
            "output.value": call.result,
        }
        for call in calls
    ]
    prefix = "llm.output_messages.0.message"
    attribute_sets.append(
        {"openinference.span.kind": "LLM", f"{prefix}.role": "assistant", f"{prefix}.content": answer}
    )
    return render_spans(attribute_sets, [index for index, call in enumerate(calls) if call.is_error])


TRACE_RENDERERS = [
    render_chat_messages,
    render_responses_items,
    render_anthropic_messages,
    render_atif,
    render_genai_spans,
    render_openinference_spans,
]
