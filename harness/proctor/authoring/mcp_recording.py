"""Extracts tool calls from MCP traffic, and keeps a draft suite of them up to date on disk."""

import asyncio
import itertools
import os
import time
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

from proctor.authoring.drafts import PROMPT_PLACEHOLDER, DraftCase
from proctor.authoring.yaml_writer import make_slug, require_yaml_suffix
from proctor.errors import UsageError
from proctor.gateway.quotas import LimitExceededError
from proctor.gateway.strict_json import parse_strict_json
from proctor.report.terminal import print_warning
from proctor.utils.atomic_write import write_atomically
from proctor.utils.phrases import format_count
from proctor_mocks.tool_definitions import parse_tool_definitions
from proctor_mocks.tools import Tool, ToolErrorResponse
from proctor_verifier.evidence import Call

RECORDING_COMMENTS = (
    "- These are real responses. Remove secrets and personal data before you commit them.",
    "- Add `writes: true` to any tool with a side effect that the server did not declare.",
)
SAVE_BACKOFF_FACTOR = 5
"""The minimum interval between saves, as a multiple of the duration of the last save."""


class McpRecording:
    """Observes JSON-RPC messages, and writes the calls to `path`, or to a numbered name if `path` exists.

    The `client_key` of a message distinguishes clients that may use the same request ids.
    """

    def __init__(self, path: Path, prompt: str | None) -> None:
        require_yaml_suffix(path)
        existing_ancestor = next(directory for directory in path.absolute().parents if directory.exists())
        if not os.access(existing_ancestor, os.W_OK):
            raise UsageError(f"cannot write {path}: {existing_ancestor} is read-only; choose another path")
        self._requested_path = path
        self._output_path: Path | None = None
        self._prompt = prompt or PROMPT_PLACEHOLDER
        self._pending_requests: dict[Hashable, tuple[dict[str, Any], float]] = {}
        self._tools: dict[str, Tool] = {}
        self._calls: list[Call] = []
        self._comments = list(RECORDING_COMMENTS)
        self._save_timer: asyncio.TimerHandle | None = None
        self._next_save_time = 0.0

    def record_client_message(self, payload: bytes, client_key: Hashable = None) -> None:
        for message in self._parse_messages(payload):
            if message.get("method") in ("tools/call", "tools/list"):
                self._pending_requests[client_key, repr(message.get("id"))] = message, time.monotonic()

    def record_server_message(self, payload: bytes, client_key: Hashable = None) -> None:
        for message in self._parse_messages(payload):
            request_key = client_key, repr(message.get("id"))
            if "method" in message or request_key not in self._pending_requests:
                continue
            request, start_time = self._pending_requests.pop(request_key)
            if request["method"] == "tools/list":
                self._add_tool_definitions(_coerce_to_dict(message.get("result")).get("tools"))
            elif call := _build_call(request, message, start_time):
                self._calls.append(call)
            self._schedule_save()

    def close(self) -> None:
        if self._save_timer:
            self._save_timer.cancel()
        self._save_draft()
        if self._calls:
            print_warning(f"Recorded {format_count(len(self._calls), 'call')} in {self._output_path}")
        else:
            print_warning(f"No tool was called, so {self._requested_path} was not written.")

    def _parse_messages(self, payload: bytes) -> list[dict[str, Any]]:
        """Return the messages in `payload`, which is one message or a batch."""
        try:
            value = parse_strict_json(payload)
        except (ValueError, LimitExceededError):
            if b'"jsonrpc"' in payload:
                self._add_comment(
                    "- A message was omitted: it was not strict JSON, or was nested too deeply."
                )
            return []
        messages = value if isinstance(value, list) else [value]
        return [_coerce_to_dict(message) for message in messages]

    def _add_comment(self, comment: str) -> None:
        if comment not in self._comments:
            self._comments.append(comment)

    def _add_tool_definitions(self, definitions: Any) -> None:
        """Add the tools of a `tools/list` result. An invalid definition is retried without its schema."""
        if not isinstance(definitions, list):
            return
        for definition in definitions:
            try:
                self._tools |= parse_tool_definitions([definition])
            except ValueError as error:
                self._add_comment(f"- Omitted: {error}")
                with suppress(ValueError):
                    self._tools |= parse_tool_definitions(
                        [_coerce_to_dict(definition) | {"inputSchema": None}]
                    )

    def _schedule_save(self) -> None:
        """Save the draft soon, because a client may kill its server, which is this process, at any time."""
        if not self._save_timer:
            delay_sec = self._next_save_time - time.monotonic()
            self._save_timer = asyncio.get_running_loop().call_later(delay_sec, self._save_checkpoint)

    def _save_checkpoint(self) -> None:
        self._save_timer = None
        start_time = time.monotonic()
        with suppress(OSError):  # The final save, in `close`, reports the error.
            self._save_draft()
        end_time = time.monotonic()
        self._next_save_time = end_time + SAVE_BACKOFF_FACTOR * (end_time - start_time)

    def _save_draft(self) -> None:
        if not self._calls:
            return
        self._requested_path.parent.mkdir(parents=True, exist_ok=True)
        if self._output_path is None:
            self._output_path = _create_unique_file(self._requested_path)
        calls = sorted(self._calls, key=lambda call: call.start)
        # A client need not call `tools/list` first.
        tools = self._tools or {call.tool: Tool() for call in calls}
        case_id = make_slug(self._output_path.stem)
        draft = DraftCase(case_id, {"prompt": self._prompt}, tools, calls, comments=self._comments)
        write_atomically(self._output_path, draft.render_yaml())


def _create_unique_file(path: Path) -> Path:
    """Create and return `path`, or else STEM-2, STEM-3 and so on: a client starts one server per session."""
    candidate = path
    numbers = itertools.count(2)
    while True:
        try:
            candidate.touch(exist_ok=False)
        except FileExistsError:
            candidate = path.with_stem(f"{path.stem}-{next(numbers)}")
        else:
            return candidate


def _coerce_to_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _build_call(request: dict[str, Any], response: dict[str, Any], start_time: float) -> Call | None:
    """Return the call for a `tools/call` exchange, or None if `response` is not the call's final result."""
    params = _coerce_to_dict(request.get("params"))
    arguments = _coerce_to_dict(params.get("arguments"))
    call = Call(str(params.get("name")), arguments, start_time, time.monotonic())
    error = response.get("error")
    if error is not None:
        call.error = ToolErrorResponse("ToolError", str(_coerce_to_dict(error).get("message", error)))
        return call
    result = _coerce_to_dict(response.get("result"))
    blocks = result.get("content")
    if not isinstance(blocks, list):  # The server requested more input, and the client will repeat the call.
        return None
    block_texts = [text for block in blocks if isinstance(text := _coerce_to_dict(block).get("text"), str)]
    text = "\n".join(block_texts)
    structured_content = result.get("structuredContent")
    is_wrapped_text = list(_coerce_to_dict(structured_content).values()) == [text]
    if result.get("isError"):
        call.error = ToolErrorResponse("ToolError", text or "The tool failed.")
    elif structured_content is not None and not is_wrapped_text:
        call.result = structured_content
    elif len(block_texts) < len(blocks):
        call.result = blocks
    else:
        call.result = _parse_text_result(text)
    return call


def _parse_text_result(text: str) -> Any:
    """Return the JSON object or array in `text`, or else `text` itself."""
    if text.startswith(("{", "[")):
        with suppress(ValueError, LimitExceededError):
            return parse_strict_json(text.encode())
    return text
