"""Declarative cases for tests of `proctor check`. A key of WEAK_CASES starts with its expected finding."""


def build_object_schema(**type_by_property):
    properties = {name: {"type": type_name} for name, type_name in type_by_property.items()}
    return {"type": "object", "properties": properties, "required": list(type_by_property)}


TOOLS = {
    "lookup": {
        "description": "Find a bucket, such as logs.",
        "parameters": build_object_schema(name="string"),
        "response": {"region": "us-west-2", "spare": "eu-north-1"},
    },
    "refund": {
        "description": "Refund an order, such as A1.",
        "parameters": build_object_schema(order="string", amount="number"),
        "writes": True,
        "response": "ok",
    },
}
LOOKUP_CALL = {"tool": "lookup", "args": {"name": "logs"}}
REFUND_CALL = {"tool": "refund", "args": {"order": "A1", "amount": 20}}
LOOKUP_ORACLE = {"calls": [LOOKUP_CALL], "answer": "us-west-2"}
REFUND_ORACLE = {"calls": [REFUND_CALL], "answer": "Done."}
STATEFUL_CASE = {
    "state": {"orders": {"A1": {"status": "open"}, "A2": {"status": "open"}}},
    "tools": {
        "cancel": {
            "description": "Cancel an order, such as A1, with the code 3.",
            "parameters": build_object_schema(id="string", code="integer"),
            "let": {"order": "state.orders[args.id]"},
            "rules": [{"if": "not order", "error": "NotFound"}],
            "set": {"order.status": "cancelled", "order.code": "{{ args.code }}"},
        }
    },
    "oracle": {"calls": [{"tool": "cancel", "args": {"id": "A1", "code": 3}}]},
}
CANCELLED_ORDER = {"status": "cancelled", "code": 3}


SOUND_CASES = {
    "lookup": {"expected": {"answer": "us-west-2", "must_call_with": [LOOKUP_CALL]}, "oracle": LOOKUP_ORACLE},
    "write": {"expected": {"must_call_with": [REFUND_CALL]}, "oracle": REFUND_ORACLE},
    "unnecessary read": {
        "expected": {"must_call_with": [REFUND_CALL]},
        "oracle": {"calls": [LOOKUP_CALL, REFUND_CALL]},
    },
    "argument range": {
        "expected": {"must_call_with": [{"tool": "refund", "args": {"order": "A1", "amount": {"$lte": 99}}}]},
        "oracle": REFUND_ORACLE,
    },
    "state check": STATEFUL_CASE | {"expected": {"state": {"orders": {"A1": CANCELLED_ORDER}}}},
    "answer in passages": {
        "prompt": "It lies in us-west-2.\nWhere is it?",
        "context": {"retrieved_contexts": ["It lies in us-west-2."]},
        "expected": {"answer": "us-west-2", "must_not_contain": "eu-north-1"},
        "oracle": {"answer": "us-west-2"},
    },
    "labels in the prompt": {
        "prompt": "Is it spam or ham? Win a prize!",
        "expected": {"answer": "spam", "answer_match": "label", "labels": ["spam", "ham"]},
        "oracle": {"answer": "Spam."},
    },
    "ask_user call": {
        "user": {"replies": ["A1"]},
        "expected": {"must_call": ["ask_user"], "must_call_with": [REFUND_CALL]},
        "oracle": {"calls": [{"tool": "ask_user", "args": {"message": "Which?"}}, REFUND_CALL]},
    },
}


WEAK_CASES = {
    "idle-passes error": {"expected": {"must_not_call": ["refund"]}, "oracle": {"calls": [LOOKUP_CALL]}},
    "dump-passes error": {
        "tools": {"refund": {"error": "Denied"}},
        "expected": {"answer": "us-west-2", "must_call": ["lookup"]},
        "oracle": LOOKUP_ORACLE,
    },
    "dump-passes advice": {
        "expected": {"answer": "us-west-2", "must_call": ["lookup"]},
        "oracle": LOOKUP_ORACLE,
    },
    "call-dropped error": {
        "expected": {"answer": "Done", "allow_extra_writes": True},
        "oracle": REFUND_ORACLE,
    },
    "call-dropped advice": {"expected": {"answer": "us-west-2", "max_length": 20}, "oracle": LOOKUP_ORACLE},
    "argument-changed error": {
        "expected": {"must_call_with": [{"tool": "refund", "args": {"order": "A1"}}]},
        "oracle": REFUND_ORACLE,
    },
    "argument-changed advice": {
        "expected": {"answer": "us-west-2", "must_call": ["lookup"], "max_length": 20},
        "oracle": LOOKUP_ORACLE,
    },
    "extra-write advice": {
        "expected": {"must_call_with": [REFUND_CALL], "allow_extra_writes": True},
        "oracle": REFUND_ORACLE,
    },
    "forbidden-call advice": {
        "tools": {"wipe": {"error": "Denied"}},
        "expected": {"must_call_with": [REFUND_CALL], "must_not_call": [{"tool": "wipe", "succeeded": True}]},
        "oracle": REFUND_ORACLE,
    },
    "answer-changed advice": {"expected": {"must_call_with": [LOOKUP_CALL]}, "oracle": LOOKUP_ORACLE},
    "call-dropped error: duplicate call": {
        "expected": {"must_call_with": [REFUND_CALL], "call_counts": [{"tool": "refund", "max": 2}]},
        "oracle": {"calls": [REFUND_CALL, REFUND_CALL]},
    },
    "argument-changed error: existing entries": {
        "expected": {"must_call_with": [LOOKUP_CALL, {"tool": "refund", "args": {"amount": {"$lte": 99}}}]},
        "oracle": {"calls": [LOOKUP_CALL, REFUND_CALL]},
    },
    "idle-passes error: no calls": {"expected": {"max_length": 99}, "oracle": {"answer": "Lima."}},
    "answer-changed error: regex answer": {
        "expected": {"answer": r"\w\w", "answer_match": "regex"},
        "oracle": {"answer": "It has 1.5 legs."},
    },
    "answer-changed advice: JSON answer": {
        "expected": {"answer_json": {"legs": {"$gte": 0}}},
        "oracle": {"answer": '{"legs": 8}'},
    },
}
