"""The relay in a Python server's program."""

import pytest

from proctor.gateway.mcp.stdio_redirect import _build_relay


@pytest.mark.parametrize(
    "preamble",
    [
        b"",
        b"\xef\xbb\xbf#!/usr/bin/env python3\r\n",
        b'# License\n"""Notes.\n\nMore.\n"""\n\nfrom __future__ import (\n    annotations,\n)\n',
        b"'''Notes.'''\nfrom __future__ import annotations  # Comment\n",
    ],
)
def test_redirected_python_program_can_be_imported(preamble):
    content = preamble + b"VALUE = 1\n"
    original, relay, offset = _build_relay("/server.py", content, "localhost:1")
    assert (original, offset) == (b"", len(preamble))
    namespace = {"__name__": "server"}
    exec(content[:offset] + relay + content[offset:], namespace)
    assert namespace["VALUE"] == 1
