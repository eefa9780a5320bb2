"""Runs a `module:Class` agent inside the sandbox, with supereval's agent interface."""

import asyncio
import importlib
import importlib.util
import inspect
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import proctor


class ToolExecutor:
    def execute(self, tool_name: str, arguments: Any = None) -> Any:
        return proctor.call(tool_name, arguments)

    def available_tools(self) -> list[SimpleNamespace]:
        return [SimpleNamespace(**tool) for tool in proctor.tools()]


def install_supereval_shim() -> None:
    """Register a fake `supereval` package with the names that its agents import to describe their steps.

    The steps are ignored: only the calls that the gateway recorded are graded.
    """
    step_types = {kind: kind for kind in ("thought", "tool_call", "observation", "answer")}
    names: dict[str, Any] = dict.fromkeys(("Step", "ToolCall", "ToolSpec"), SimpleNamespace)
    names |= {"StepType": SimpleNamespace(**step_types), "AgentRunner": object, "ToolExecutor": ToolExecutor}

    class Trajectory(SimpleNamespace):
        def __init__(self, **fields: Any) -> None:
            totals = dict.fromkeys(("total_tokens", "total_cost_usd", "total_latency_ms"), 0)
            super().__init__(**{"steps": [], "final_answer": "", "error": None, **totals, **fields})

    module = ModuleType("supereval")
    vars(module).update(names, Trajectory=Trajectory, agent=module, models=module, runner=module)
    for suffix in ("", ".agent", ".agent.models", ".agent.runner"):
        sys.modules[f"supereval{suffix}"] = module


def main() -> None:
    module_name, class_name = sys.argv[1].split(":")
    sys.path[:1] = ["/agent", "/agent/src"]
    if not importlib.util.find_spec("supereval"):
        install_supereval_shim()
    agent = getattr(importlib.import_module(module_name), class_name)()
    result = agent.run(task=sys.stdin.buffer.read().decode(), tool_executor=ToolExecutor())
    if inspect.iscoroutine(result):
        result = asyncio.run(result)
    if isinstance(result, str):
        result = SimpleNamespace(final_answer=result)
    elif isinstance(result, dict):
        result = SimpleNamespace(**result)
    if not hasattr(result, "final_answer") and not hasattr(result, "error"):
        sys.exit(
            f"{class_name}.run returned {type(result).__name__}; "
            "return a string or an object with final_answer"
        )
    answer = getattr(result, "final_answer", None)
    with open("/logs/agent/answer.txt", "w", encoding="utf-8", errors="replace") as file:
        file.write("" if answer is None else str(answer))
    if error := getattr(result, "error", None):
        sys.exit(str(error))


if __name__ == "__main__":
    main()
