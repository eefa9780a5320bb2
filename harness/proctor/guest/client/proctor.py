"""Call a task's tools from inside its sandbox.

    import proctor
    proctor.call("search_kb", {"query": "my-data-bucket"})

The only requirement is Python 3.8 or later.
"""

from __future__ import annotations

# Importing http.client, or even json, takes longer than a call, and the `tool` command needs neither.
import _socket
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class ToolError(RuntimeError):
    """An error of a tool. A Python tool raises it, as in ToolError("NotFound: No such order.")."""

    def __init__(
        self, type: str, message: str = "", status: int = 0, retry_after: float | None = None
    ) -> None:
        super().__init__(type if message in (type, "") else f"{type}: {message}")
        self.type = type
        self.message = message
        self.status = status
        self.retry_after = retry_after


def tools() -> list[dict[str, Any]]:
    """Return the task's tools, each with its `name`, `description` and `parameters`."""
    status, body = send_request(None, b"", "python")
    return list(parse_response(status, body)["tools"])


def call(name: str, arguments: dict[str, Any] | None = None, /, **keyword_arguments: Any) -> Any:
    """Call the tool `name` with `arguments` and `keyword_arguments` merged, and return its result.

    Raise ValueError if the task has no such tool, and ToolError if the tool returns an error.
    """
    import json

    encoded_arguments = json.dumps({**(arguments or {}), **keyword_arguments}).encode()
    status, body = send_request(name, encoded_arguments, "python")
    return parse_response(status, body)["result"]


def task() -> dict[str, Any]:
    """Return the task's `prompt`, with `system`, `messages`, `now` and other context."""
    with open("/task.json", "rb") as file:
        return dict(parse_response(200, file.read()))


def send_request(tool_name: str | None, arguments: bytes, via: str) -> tuple[int, bytes]:
    """POST a tool call to the gateway, and return the HTTP status and the JSON body.

    If `tool_name` is None, request the list of tools. `via` is the interface recorded for the call.
    """
    quoted_name = "".join(f"%{byte:02X}" for byte in (tool_name or "").encode(errors="replace"))
    request_head = (
        f"POST /tools/{quoted_name} HTTP/1.0\r\n"
        f"Content-Length: {len(arguments)}\r\nProctor-Via: {via}\r\n\r\n"
    )
    host, port = os.environ["PROCTOR_URL"].rpartition("/")[2].split(":")
    socket = _socket.socket()
    try:
        socket.connect((host.encode(), int(port)))
        socket.sendall(request_head.encode() + arguments)
        response = b"".join(iter(lambda: socket.recv(1 << 20), b""))
    finally:
        socket.close()
    if not response:
        raise ConnectionError(f"the gateway closed the connection to {host}:{port} without a response")
    status = int(response[9:12])  # "HTTP/1.0 200 OK"
    return status, response.partition(b"\r\n\r\n")[2]


def parse_response(status: int, body: bytes) -> Any:
    """Decode the JSON in `body`. Raise ValueError for an unknown tool, and ToolError for other errors."""
    import json

    response = json.loads(body)
    if "error" not in response:
        return response
    error = response["error"]
    if error.get("unlisted"):
        raise ValueError(error["message"])
    raise ToolError(error["type"], error["message"], status, error.get("retry_after"))


def __getattr__(name: str) -> Any:
    """Import the framework adapters on first use, because most agents need none."""
    if not name.startswith("create_"):
        raise AttributeError(f"module 'proctor' has no attribute {name!r}")
    return getattr(__import__("proctor_frameworks"), name)
