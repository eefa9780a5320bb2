"""Executes planned tool calls on a mock engine, without a gateway and without latency."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from proctor_mocks.engine import MockEngine, MockError
from proctor_mocks.http_messages import HttpRequest, redact_headers
from proctor_mocks.values import compute_diff
from proctor_verifier.evidence import Call, OracleRun

ASK_USER_TOOL = "ask_user"


class CallPlan(Protocol):
    @property
    def tool(self) -> str: ...

    @property
    def args(self) -> Any: ...

    @property
    def headers(self) -> Mapping[str, str]: ...


def replay_calls(
    engine: MockEngine, plans: Iterable[CallPlan], has_user: bool, user_tools: Collection[str] = ()
) -> list[Call]:
    """Return the calls that the gateway would record for `plans`."""
    calls = []
    for index, plan in enumerate(plans):
        call = Call(plan.tool, plan.args, index, index + 0.5)
        call.headers = redact_headers(plan.headers)
        if has_user and plan.tool == ASK_USER_TOOL:
            calls.append(replace(call, kind="user", result=""))
            continue
        if plan.tool in user_tools:
            call.kind = "user_tool"
        outcome = engine.call_tool(plan.tool, plan.args, HttpRequest(plan.headers))
        call.set_outcome(outcome)
        if outcome.delay_sec == math.inf:
            call.end = None
        calls.append(call)
    return calls


def replay_oracle(
    engine: MockEngine, plans: Iterable[CallPlan], user_plans: Mapping[str, Sequence[CallPlan]] | None
) -> OracleRun:
    """Execute the oracle's `plans` on the unused `engine`. Raise MockError if a Python tool raises.

    `user_plans` has the scripted user's calls by the number of its reply. It is None if there is no user.
    """
    all_plans = []
    reply_count = 0
    for plan in plans:
        all_plans.append(plan)
        if user_plans and plan.tool == ASK_USER_TOOL:
            reply_count += 1
            all_plans += user_plans.get(str(reply_count), ())
    initial_state = engine.state
    engine.has_random_faults = False
    calls = replay_calls(engine, all_plans, has_user=user_plans is not None)
    if engine.first_exception:
        raise MockError(f"The oracle's calls raise an exception in {engine.first_exception}")
    stateful_tools = [name for name, tool in engine.tools.items() if tool.changes_any_state]
    return OracleRun(calls, compute_diff(initial_state, engine.state), stateful_tools)
