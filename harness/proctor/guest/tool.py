"""The `tool` command, and the replay of an oracle's tool calls."""

import os
import sys

from . import wire
from .client import proctor

RESULT_PREFIX = b'{"result":'
USAGE = """usage: tool NAME ['JSON']   call a tool; with - as the JSON, read it from standard input
       tool --list          show the tools and their parameters"""


def main() -> None:
    arguments = sys.argv[1:]
    if arguments == ["--list"]:
        import json

        print(json.dumps(proctor.tools(), indent=2, ensure_ascii=False))
    elif arguments in (["--help"], ["-h"]):
        print(USAGE)
    elif not arguments or arguments[0][:1] in ("", "-"):
        print(USAGE, file=sys.stderr)
        sys.exit(2)
    else:
        # Unquoted or extra arguments are still sent, so that the gateway records the attempted call.
        body = sys.stdin.buffer.read() if arguments[1:] == ["-"] else os.fsencode(" ".join(arguments[1:]))
        output, error_message = _call_tool(arguments[0], body, "shell")
        sys.stdout.buffer.write(output)
        sys.exit(error_message)


def _call_tool(name: str, arguments: bytes, via: str) -> tuple[bytes, str | None]:
    """Return the result as a line of JSON and None, or no output and an error message."""
    status, body = proctor.send_request(name, arguments, via)
    try:
        if not body.startswith(RESULT_PREFIX):  # A result is not parsed, which avoids importing json.
            proctor.parse_response(status, body)
    except (proctor.ToolError, ValueError) as error:
        return b"", str(error)
    return body[len(RESULT_PREFIX) : -1] + b"\n", None


def replay_oracle_calls() -> None:
    """Make each call in /oracle/calls.json, then print the oracle's answer."""
    with open("/oracle/calls.json", "rb") as file:
        oracle = wire.decode_json(file.read())
    for call in oracle["calls"]:
        _, error_message = _call_tool(call["tool"], wire.encode_json(call["args"]), "python")
        if error_message:
            print(f"{call['tool']}: {error_message}", file=sys.stderr)
    print(oracle["answer"], end="", flush=True)
