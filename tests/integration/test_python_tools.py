"""Python tools and the simulated user's own tools, in real runs."""

import asyncio
import json
from contextlib import ExitStack
from pathlib import Path

import pytest

import proctor
from proctor.agents.base import AgentResult
from proctor.agents.reference import NopAgent
from proctor.results.store import load_evidence
from proctor.runner.run import run_tasks

LIBRARY = Path(__file__).parents[2] / "tasks/library"
TOOLS = '''
import os
from typing import Literal
from proctor import ToolError
from rates import FEE

def pay(state, amount: int, mode: Literal["ok", "reject", "raise", "exit"] = "ok"):
    """Pay.

    Args:
        amount: In
            cents.
    """
    state["paid"].append(amount + FEE)
    print("This is not a reply.")
    if mode == "reject":
        raise ToolError("Conflict: No.")
    if mode == "exit":
        os._exit(1)
    return {"ok": state["paid"]}[mode]

def find_file(state, path: str):
    return os.path.exists(path)
'''
SUITE = """
state: {paid: []}
tools:
  pay: {python: "tools.py:pay"}
  find_file: {python: "tools.py:find_file"}
cases:
  - id: sound
    prompt: Pay.
    expected: {state_matches_oracle: true}
    oracle: {calls: [{tool: pay, args: {amount: 5}}]}
  - id: oracle-raises
    prompt: Pay.
    expected: {must_call: [pay]}
    oracle: {calls: [{tool: pay, args: {amount: 5, mode: raise}}]}
  - id: cannot-load
    prompt: Pay.
    tools: {pay: {python: "broken.py:pay"}}
    expected: {must_call: [pay]}
"""


class ScriptedAgent(NopAgent):
    runs_on_host = True

    def __init__(self, calls):
        self.calls = calls

    async def run_task(self, context):
        for name, arguments in self.calls:
            await context.gateway_session.call_tool(name, arguments, "host")
        return AgentResult("Done.")


def run_calls(tasks, calls, output_directory, **options):
    options = proctor.Options(out=output_directory, **options)
    run = asyncio.run(run_tasks(tasks, [ScriptedAgent(calls)], options, publish=False))
    return {result.task: result for result in run.results}


@pytest.fixture
def suite_path(tmp_path):
    files = {"tools.py": TOOLS, "rates.py": "FEE = 1", "broken.py": "import absent\ndef pay(state): pass"}
    for name, content in (files | {"suite.yaml": SUITE}).items():
        (tmp_path / name).write_text(content)
    return tmp_path / "suite.yaml"


def test_schema_comes_from_hints_and_docstring(suite_path):
    tool = proctor.load(suite_path)[0].tools["pay"]
    assert (tool.description, tool.parameters["required"]) == ("Pay.", ["amount"])
    assert tool.parameters["properties"]["amount"] == {"type": "integer", "description": "In cents."}


def test_failed_calls_are_rolled_back_in_a_sandbox(suite_path, tmp_path):
    calls = [("pay", {"amount": 5, "mode": mode}) for mode in ("reject", "raise", "exit", "ok")]
    calls.append(("find_file", {"path": str(suite_path)}))
    results = run_calls(proctor.load(suite_path), calls, tmp_path / "run")
    assert results["sound"].status == "passed", results["sound"].why
    recorded = load_evidence(tmp_path / "run" / results["sound"].folder).calls
    assert [call.error.status for call in recorded[:3]] == [409, 500, 500]
    assert [call.result for call in recorded[3:]] == [[6], False]
    assert results["oracle-raises"].status == results["cannot-load"].status == "error"
    assert "KeyError: 'raise'" in results["oracle-raises"].reason
    assert "No module named 'absent'" in results["cannot-load"].reason


def test_tools_run_on_the_host_only_if_allowed_by_name(suite_path, tmp_path):
    tasks, calls = proctor.load(suite_path)[:1], [("pay", {"amount": 5})]
    result = run_calls(tasks, calls, tmp_path / "denied", sandbox="none")["sound"]
    assert result.status == "skipped" and "--allow-python" in result.reason
    results = run_calls(
        tasks, calls, tmp_path / "allowed", sandbox="none", allow_python=[tmp_path / "tools.py"]
    )
    assert results["sound"].status == "passed"


@pytest.mark.parametrize(
    ("first_call", "failed_checks"),
    [
        (("ask_user", {"message": "Pay the fine."}), []),
        (("ask_user", {"message": "Pay."}), ["turn 1: must_say: fine"]),
        (("pay_fines", {"member": "M-1"}), ["no_unlisted_calls", "state_matches_oracle", "turn 1: reached"]),
    ],
)
def test_user_opens_calls_its_tools_and_checks_the_turn(tmp_path, first_call, failed_checks):
    task = proctor.load(LIBRARY)[2]
    calls = [first_call, ("lend_book", {"member": "M-1", "title": "Emma"})]
    result = run_calls([task], calls, tmp_path / "run")[task.id]
    assert task.prompt == "My card is M-1. Can I borrow Emma?"
    assert [check.name for check in result.checks if not check.passed] == failed_checks
    assert result.reward == (not failed_checks)


GLOBALS_TOOLS = """
import itertools, os, random, signal
from counters import ids

TICKETS = itertools.count(1)
GENERATOR = random.Random()
CACHE = {}

def draw(state):
    state["account"]["draws"] += 1
    state["ticket"] = next(TICKETS)
    first_account = CACHE.setdefault("account", state["account"])
    return [state["ticket"], next(ids.COUNTER), state["account"]["draws"], GENERATOR.random(), first_account]

def crash(state):
    os._exit(1)

def spin(state):
    signal.setitimer(signal.ITIMER_PROF, 0.01)  # Shortens the limit's own timer.
    while True:
        pass
"""


@pytest.fixture
def globals_task(tmp_path):
    (tmp_path / "counters").mkdir()
    (tmp_path / "counters/__init__.py").touch()
    (tmp_path / "counters/ids.py").write_text("import itertools\nCOUNTER = itertools.count(1)")
    (tmp_path / "tools.py").write_text(GLOBALS_TOOLS)
    suite = {
        "state": {"account": {"draws": 0}},
        "tools": {name: {"python": f"tools.py:{name}"} for name in ("draw", "crash", "spin")},
        "cases": [{"id": "draw", "prompt": "Draw.", "oracle": {"calls": [{"tool": "draw"}] * 3}}],
        "expected": {"state_matches_oracle": True},
    }
    (tmp_path / "suite.json").write_text(json.dumps(suite))
    return proctor.load(tmp_path / "suite.json")[0]


def test_module_globals_belong_to_one_trial_and_survive_a_restart(globals_task, tmp_path):
    options = proctor.Options(sandbox="none", allow_python=[tmp_path / "tools.py"])
    with proctor.Episode(globals_task, options=options) as episode:
        expected = [episode.call_tool("draw", {}).value for _ in range(3)]
        assert episode.grade("Done.").reward == 1
    assert [value[:3] for value in expected] == [[1, 1, 1], [2, 2, 2], [3, 3, 3]]
    with ExitStack() as stack:
        *episodes, crashing = [
            stack.enter_context(proctor.Episode(globals_task, options=options)) for _ in range(3)
        ]
        for index, value in enumerate(expected):
            assert [episode.call_tool("draw", {}).value for episode in episodes] == [value, value]
            if index == 1:
                assert crashing.call_tool("crash", {}).error.status == 500
        assert crashing.call_tool("spin", {}).error.status == 429
        assert "call_limits" in [check.name for check in crashing.grade("Done.").checks if not check.passed]


def test_episode_accepts_the_loans_in_either_order():
    with proctor.Episode(proctor.load(LIBRARY)[0]) as episode:
        assert episode.call_tool("lend_book", {"member": "M-1", "title": "Emma"}).value["id"] == "L-2"
        episode.call_tool("lend_book", {"member": "M-1", "title": "Dune"})
        assert episode.grade("Done.").reward == 1
