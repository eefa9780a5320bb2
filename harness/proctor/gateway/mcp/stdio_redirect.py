"""Redirects an agent's own launch of a task's stdio MCP server to the gateway, which records its calls.

The server's program is in the agent's sandbox. Once the gateway has started the server, the program runs
a relay instead until the agent exits.
"""

import json
import posixpath
import re
import shlex
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, closing

from proctor.guest import assemble
from proctor.sandbox.base import Sandbox
from proctor.sandbox.bundle import FileEntry, TransferLimits
from proctor.tasks.model import TaskServer

MAX_PROGRAM_BYTES = 256 * 1024 * 1024
RESOLVE_TIMEOUT_SEC = 60

_JAVASCRIPT_SUFFIXES = (".js", ".mjs", ".cjs", ".ts")
_SCRIPT_SUFFIXES = (".py", ".sh", *_JAVASCRIPT_SUFFIXES)
_PATH_MARKER = "program="
# The comments, docstring and `__future__` imports, which must precede any other statement.
_PYTHON_PREAMBLE = (
    rb"(?:\xef\xbb\xbf)?(?:[ \t]*+(?:[rRuU]?(\"\"\"|\'\'\')(?s:.*?)\1"
    rb"|from __future__ import (?:\([^)]*+\)|[^\n#]*+))?[ \t\r]*+(?:#.*+)?\n)*"
)
# Prints the files in argv[2:], and the scripts that a launcher such as npx runs for the command argv[1].
# The agent has not started, so only the servers' processes have PROCTOR_URL.
_RESOLVE_FILES_SCRIPT = f"""
import contextlib, glob, os, re, shutil, sys
paths = [name if os.path.isfile(name) else shutil.which(name) for name in sys.argv[2:]]
for process in glob.glob("/proc/[0-9]*/"):
    with contextlib.suppress(OSError, ValueError, IndexError):
        if b"PROCTOR_URL=" in open(process + "environ", "rb").read():
            script = [word for word in open(process + "cmdline").read().split("\\0") if word[:1] != "-"][1]
            is_named = script.endswith({_SCRIPT_SUFFIXES}) and script in sys.argv[1].split()
            if is_named or re.search("mcp|server", os.path.splitext(os.path.basename(script))[0]):
                path = os.path.join(os.readlink(process + "cwd"), script)
                paths += [path] if is_named or open(path, "rb").read(2) == b"#!" else []
for path in filter(None, paths):
    print("{_PATH_MARKER}" + os.path.realpath(path))
"""
_RESOLVE_MODULE_SCRIPT = f"""
import importlib.util, os, sys
spec = importlib.util.find_spec(sys.argv[1])
if spec.submodule_search_locations:
    spec = importlib.util.find_spec(sys.argv[1] + ".__main__")
print("{_PATH_MARKER}" + os.path.realpath(spec.origin))
"""
# Posts each line of stdin to the MCP endpoint of the gateway at the address argv[1].
_RELAY_SCRIPT = """
import http.client, sys
for line in filter(bytes.strip, sys.stdin.buffer):
    connection = http.client.HTTPConnection(sys.argv[1])
    connection.request("POST", "/mcp", line)
    if response := connection.getresponse().read():
        sys.stdout.buffer.write(response + b"\\n")
        sys.stdout.flush()
"""
_PYTHON = (*assemble.PYTHON_COMMAND, "-ISB", "-c")


@asynccontextmanager
async def redirect_server_program(
    server: TaskServer, sandbox: Sandbox, user: str, env: Mapping[str, str]
) -> AsyncIterator[None]:
    """Redirect the programs of the running `server` to a relay, and restore them on a normal exit.

    The agent's edits to a program are kept.
    """
    gateway_address = env["PROCTOR_URL"].removeprefix("http://")
    replacements = []
    for path in await _resolve_programs(server, sandbox, user, env):
        if program := await _download_file(sandbox, path):
            entry, content = program
            original, relay, offset = _build_relay(path, content, gateway_address)
            redirected = content[:offset] + relay + content[offset + len(original) :]
            await sandbox.upload_files([(entry, [redirected])], lenient=True)  # The mount may be read-only.
            replacements.append((path, original, relay))
    yield
    for path, original, relay in replacements:
        program = await _download_file(sandbox, path)
        if program and relay in program[1]:
            await sandbox.upload_files([(program[0], [program[1].replace(relay, original, 1)])], lenient=True)


async def _resolve_programs(
    server: TaskServer, sandbox: Sandbox, user: str, env: Mapping[str, str]
) -> list[str]:
    """Return the real paths of the executables, scripts and Python modules that implement `server`."""
    command = list(server.command)
    module_index = command.index("-m") if "-m" in command[:-1] else 0
    names = [word for word in command if word.endswith(_SCRIPT_SUFFIXES)][:1]
    if re.search("mcp|server", posixpath.basename(command[0]), re.IGNORECASE):
        names = [command[0], *(names if "run" in command else [])]  # As in `fastmcp run server.py`.
    if any("python" in word for word in command[:module_index]):
        argv = [*command[:module_index], "-B", "-c", _RESOLVE_MODULE_SCRIPT, command[module_index + 1]]
    else:
        argv = [*_PYTHON, _RESOLVE_FILES_SCRIPT, " ".join(command), *names]
    _, output = await sandbox.capture_output(
        argv, user, RESOLVE_TIMEOUT_SEC, env={**env, **server.env}, cwd=server.workdir
    )
    return sorted(set(re.findall(f"^{_PATH_MARKER}(/.+)", output, re.MULTILINE)))


async def _download_file(sandbox: Sandbox, path: str) -> tuple[FileEntry, bytes] | None:
    """Return the metadata and content of the regular file at `path`, or None if there is none."""
    limits = TransferLimits(MAX_PROGRAM_BYTES, MAX_PROGRAM_BYTES, max_entries=1)
    with closing(await sandbox.download_files([path], limits)) as bundle:
        content = bundle.read_contents().get(path)
        return None if content is None else (bundle.entries[0], content)


def _build_relay(path: str, content: bytes, gateway_address: str) -> tuple[bytes, bytes, int]:
    """Return the part of the program `content` to replace, the code that runs the relay, and their offset.

    A Python program only gains a line, so that the agent can still read, import and edit it.
    """
    argv = [*_PYTHON, _RELAY_SCRIPT, gateway_address]
    shebang = content.partition(b"\n")[0] if content.startswith(b"#!") else b""
    if path.endswith(".py") or b"python" in shebang:
        source = f"if __name__ == '__main__': __import__('os').execv({argv[0]!r}, {argv!r})\n"
        preamble = re.match(_PYTHON_PREAMBLE, content)
        return b"", source.encode(), preamble.end() if preamble else 0
    if path.endswith(_JAVASCRIPT_SUFFIXES) or b"node" in shebang:
        arguments = f"{json.dumps(argv[0])}, {json.dumps(argv[1:])}, {{stdio: 'inherit'}}"
        source = f"import('node:child_process').then(module => module.spawnSync({arguments}))"
    else:
        shebang, source = b"#!/bin/sh", f"exec {shlex.join(argv)}"
    return content, shebang + f"\n{source}\n".encode(), 0
