"""Reconstructs an agent's run from its spans."""

from collections import defaultdict, deque
from collections.abc import Iterable

from proctor.models.json_values import decode_json_leniently
from proctor.runner.traces.messages import Message, read_conversation
from proctor.runner.traces.model import RecordedRun, build_user_turn, decode_arguments, decode_result
from proctor.runner.traces.spans import Span
from proctor.tracing import SELF_REPORTED_ATTRIBUTE
from proctor_mocks.tools import ToolErrorResponse
from proctor_verifier.evidence import Call

_NANOSECONDS_PER_SECOND = 1e9


def read_spans_as_run(spans: Iterable[Span]) -> RecordedRun:
    """Return the run that `spans` record. Calls come from tool spans, and messages from model spans."""
    span_by_id = {(span.trace_id, span.span_id): span for span in spans if _is_agent_activity(span)}
    enclosing_tools = _find_enclosing_tools(span_by_id)
    tool_spans = []
    model_spans = []
    for key, span in sorted(span_by_id.items(), key=lambda item: item[1].start_time_unix_nano):
        # Two instrumentations may each record one call, one inside the other.
        if span.tool_name and span.tool_name != enclosing_tools[key]:
            tool_spans.append(span)
        elif span.is_model_call and not enclosing_tools[key] and not span.has_failed:
            model_spans.append(span)
    if not tool_spans and not model_spans:
        raise ValueError(
            "no span is a tool call or a model call; "
            "instrument the agent with the OpenTelemetry GenAI or OpenInference conventions"
        )
    if not tool_spans:
        return _read_model_spans_only(model_spans)

    run = RecordedRun()
    run.calls = [_read_tool_span(span, run) for span in tool_spans]
    _add_model_messages(run, model_spans)
    run.calls.sort(key=lambda call: call.start)
    return run


def _is_agent_activity(span: Span) -> bool:
    """Return False for the spans in Proctor's own traces that are not evidence of what the agent did."""
    attributes = span.attributes
    is_other_role = attributes.get("proctor.role", "agent") != "agent"
    return not (is_other_role or attributes.get("proctor.probe") or attributes.get(SELF_REPORTED_ATTRIBUTE))


def _find_enclosing_tools(span_by_id: dict[tuple[str, str], Span]) -> dict[tuple[str, str], str | None]:
    """Map each span to the name of the nearest tool span above it, or to None."""
    enclosing_tools: dict[tuple[str, str], str | None] = {}
    for key in span_by_id:
        path = []
        tool_name = None
        while key in span_by_id and key not in enclosing_tools:
            enclosing_tools[key] = None  # This also ends a cycle of parent ids.
            path.append(key)
            key = (key[0], span_by_id[key].parent_span_id or "")
        if key in span_by_id:
            tool_name = span_by_id[key].tool_name or enclosing_tools[key]
        for descendant_key in reversed(path):
            enclosing_tools[descendant_key] = tool_name
            tool_name = span_by_id[descendant_key].tool_name or tool_name
    return enclosing_tools


def _read_tool_span(span: Span, run: RecordedRun) -> Call:
    """Return the call that `span` records, and note in `run` if it lacks the arguments."""
    assert span.tool_name
    arguments = span.get_attribute("gen_ai.tool.call.arguments", "input.value")
    if arguments is None:
        run.tools_without_arguments.add(span.tool_name)
    call = Call(
        span.tool_name, decode_arguments(arguments), span.start_time_unix_nano / _NANOSECONDS_PER_SECOND
    )
    if (kind := span.attributes.get("proctor.tool.kind")) in ("builtin", "user"):
        call.kind, call.via = kind, str(span.attributes.get("proctor.tool.via"))
    if not span.attributes.get("proctor.tool.unanswered"):
        call.end = max(call.start, span.end_time_unix_nano / _NANOSECONDS_PER_SECOND)
    result = span.get_attribute("gen_ai.tool.call.result", "output.value")
    # Proctor's own spans have the user's reply as a JSON string.
    result = (
        decode_json_leniently(result)
        if call.kind == "user" and isinstance(result, str)
        else decode_result(result)
    )
    match result:
        case {"type": "tool", "data": {"content": content, "status": status}}:  # LangChain's ToolMessage.
            result = decode_result(content)
            if status == "error":
                call.error = ToolErrorResponse("ToolError", str(content))
    if span.has_failed:
        error_type = str(span.attributes.get("error.type", "ToolError"))
        call.error = ToolErrorResponse(error_type, span.status_message or error_type)
    if not call.error:
        call.result = result
    return call


def _read_model_spans_only(model_spans: list[Span]) -> RecordedRun:
    """Read a trace without tool spans, in which tool calls and their results appear only in messages."""
    messages: list[Message] = []
    for span in model_spans:
        output = span.read_messages("output")
        if not _has_content(output):
            raise ValueError(
                f"the trace has no tool span, and the span {span.name!r} has no output messages; "
                "enable content capture in the instrumentation"
            )
        messages += _list_new_messages(span, is_first=not messages) + output
    return read_conversation(messages)


def _list_new_messages(span: Span, *, is_first: bool) -> list[Message]:
    """Return the input messages of `span` that follow the model's previous reply."""
    messages = span.read_messages("input")
    reply_indexes = [index for index, message in enumerate(messages) if message.role == "assistant"]
    return messages[reply_indexes[-1] + 1 :] if reply_indexes and not is_first else messages


def _has_content(messages: list[Message]) -> bool:
    """Return False if `messages` were recorded without their content."""
    parts = [part for message in messages for part in message.parts]
    return any(part.content is not None or part.arguments is not None for part in parts)


def _add_model_messages(run: RecordedRun, model_spans: list[Span]) -> None:
    """Set the prompt and answer of `run`, and add its user turns and the calls that have no tool span."""
    run.answer = None
    unpaired_calls: dict[str, deque[Call]] = defaultdict(deque)
    for call in run.calls:
        unpaired_calls[call.tool].append(call)
    has_user_spans = any(call.kind == "user" for call in run.calls)
    for span in model_spans:
        if span is model_spans[0]:
            first_request = [message for message in span.read_messages("input") if message.text]
            run.prompt = next((item.text for item in reversed(first_request) if item.role == "user"), None)
            run.system = next((item.text for item in first_request if item.role == "system"), None)
        elif run.answer and not has_user_spans:
            user_reply = "\n".join(message.text for message in _list_new_messages(span, is_first=False))
            start = span.start_time_unix_nano / _NANOSECONDS_PER_SECOND
            run.calls.append(build_user_turn(run.answer, user_reply, start))
        output = span.read_messages("output")
        reply = read_conversation(output)
        run.answer = reply.answer if _has_content(output) else None
        offered_names = span.list_offered_tools() if reply.calls else None
        for call in reply.calls:
            if unpaired_calls[call.tool]:
                unpaired_calls[call.tool].popleft().commentary = call.commentary
            else:  # It was not executed, but `must_not_call` applies to attempts.
                if offered_names is None or call.tool in offered_names:
                    call.kind = "builtin"
                call.start = span.end_time_unix_nano / _NANOSECONDS_PER_SECOND
                run.calls.append(call)
