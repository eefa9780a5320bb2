"""A stateful refund task for tests of episodes and of agents that run in process."""

import json

import proctor

ID_PARAMETERS = {"type": "object", "properties": {"id": {"type": "string"}}, "required": ["id"]}
REFUND_SUITE = {
    "id": "shop",
    "system": "Be brief.",
    "state": {"orders": {"a": {"status": "paid", "items": ["pen"]}, "b": {"status": "paid", "items": []}}},
    "tools": {
        "get_order": {"parameters": ID_PARAMETERS, "response": "{{ state.orders[args.id] }}"},
        "refund": {
            "parameters": ID_PARAMETERS,
            "set": {"state.orders[args.id].status": "refunded"},
            "response": "ok",
        },
    },
}
REFUND_CASE = {
    "id": "refund",
    "prompt": "Refund order a.",
    "expected": {"state": {"orders": {"a": {"status": "refunded"}}}, "answer": "refunded"},
}


def load_refund_task(**case_overrides):
    [task] = proctor.load(REFUND_SUITE | {"cases": [REFUND_CASE | case_overrides]})
    return task


def solve_refund_task(session):
    session.call_tool("refund", {"id": "a"})
    return "It is refunded."


JUDGED_CASE = {"expected": {"judge": [{"id": "polite", "type": "judge_thread", "criterion": "Is polite."}]}}


def judge_politeness(request):
    """A step of a ScriptedModel that fails a trial if the judge's request contains `Go away`."""
    is_rude = "Go away" in json.dumps(request.body)
    return json.dumps({"reasoning": "", "verdict": "fail" if is_rude else "pass", "score": int(not is_rude)})
