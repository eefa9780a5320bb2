"""Helpers that build a mock engine from tool specs."""

from proctor_mocks.engine import MockEngine
from proctor_mocks.tools import Tool


def build_engine(seed="s", latency_scale=1.0, **specs):
    """Return an engine without state, with one tool for each keyword in `specs`."""
    tools = {name: Tool.model_validate(spec) for name, spec in specs.items()}
    return MockEngine(tools, seed=seed, latency_scale=latency_scale)


def call_single_tool(spec, args=None, state=None):
    """Call the tool `spec` once with `args`, in a new engine with `state`, and return the outcome."""
    return MockEngine({"t": Tool.model_validate(spec)}, state, seed="s").call_tool("t", args or {})
