"""Fixtures and helpers for tests of the authoring commands."""

import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

PROCTOR_COMMAND = [sys.executable, "-m", "proctor"]

ORDERS_SUITE = """
tools:
  get_order:
    description: Look an order up.
    parameters: {type: object, properties: {id: {type: string}}, required: [id]}
    http: {method: GET, path: "/orders/{id}"}
    response: "{{ state[args.id] }}"
  cancel: {set: {"state[args.id].status": cancelled}}
  stuck: {hang: true}
state: {A: {status: open}}
system: Be brief.
cases:
  - id: status
    prompt: What is the status of order A?
    agent: {timeout_sec: 0.01}
    expected: {must_call: [get_order], must_not_call: [stuck], answer: open}
  - id: cancel
    prompt: Cancel order A.
    expected: {state: {A: {status: cancelled}}, answer: cancelled}
    oracle:
      calls:
        - {tool: get_order, args: {id: A}}
        - {tool: get_order, args: {id: 7}}
        - {tool: cancel, args: {id: A}}
        - {tool: get_order, args: {id: A}}
      answer: I have cancelled it.
"""


@pytest.fixture
def orders_suite(write_files):
    return write_files({"orders.yaml": ORDERS_SUITE}) / "orders.yaml"


@contextmanager
def run_mcp_command(*arguments):
    """Start a `proctor` command that prints `MCP: URL`, and yield the URL. On exit, send it SIGINT."""
    command = [*PROCTOR_COMMAND, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[1]
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
