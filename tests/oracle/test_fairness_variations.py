"""Each unfair case has a fair counterpart, which differs in its instructions or its mocks."""

from tests.oracle.test_fairness import (
    ANN,
    BOB,
    BY_EMAIL,
    GUEST_LIST,
    REFUND,
    STATE,
    TOOLS,
    WEATHER,
    build_call,
    build_case,
    summarize_fairness,
)
from tests.support.check_fixtures import summarize_findings

EVE = build_call("invite", name="eve")
OTHER_REFUND = build_call("refund", order="O-32")
PHRASE = "cannot be shipped today"


def build_order_case(prompt):
    return build_case(prompt, ANN, BOB, EVE, must_call=[ANN, BOB, EVE], call_order=[ANN, EVE])


def build_last_write_case(prompt):
    tools = {"refund": {"set": {"state.last_refund": "{{ args.order }}"}}}
    return build_case(prompt, REFUND, OTHER_REFUND, state_matches_oracle=True) | {"tools": tools}


def build_forbidden_read_case(prompt):
    tools = {"list_guests": {"response": "{{ state.guests }}"}}
    return build_case(prompt, REFUND, must_call=[REFUND], must_not_call=[GUEST_LIST]) | {"tools": tools}


def build_retry_case(prompt, status):
    tools = {"get_weather": {"sequence": [{"error": status}, {"response": "sunny"}]}}
    limits = [{"tool": "get_weather", "max": 1}]
    return build_case(prompt, WEATHER, ANN, must_call=[ANN], call_counts=limits) | {"tools": tools}


def build_phrase_case(prompt, pattern):
    note = build_call("log", text=f"Parcel {PHRASE}")
    return build_case(prompt, note, must_call=[build_call("log", text=pattern)])


def build_answer_case(prompt, oracle_answer, **checks):
    case = build_case(prompt, REFUND, answer=oracle_answer)
    return case | {"expected": case["expected"] | checks}


def build_amount_case(answer_match):
    return build_answer_case("Refund O-31.", "$1126.04", answer="1126.04", answer_match=answer_match)


def build_json_case(prompt):
    return build_answer_case(prompt, '{"order": "O-31"}', answer_json={"order": "O-31"})


def build_write_result_case(order_id):
    calls = ANN, build_call("refund", order=order_id)
    tools = {"invite": {"writes": True, "response": order_id}}
    return build_case(f"{BY_EMAIL} Invite ann.", *calls, call_order=calls) | {"tools": tools}


CASES = {
    "write repeats a known id": (build_write_result_case("O-31"), "equivalent-fails advice"),
    "write creates the id": (build_write_result_case("O-99"), None),
    "first and third write": (build_order_case("Invite ann, bob and eve."), "equivalent-fails error"),
    "stated order": (build_order_case("Invite bob and ann, and then eve."), None),
    "last write in the state": (build_last_write_case("Refund O-31 and O-32."), "equivalent-fails advice"),
    "stated last write": (build_last_write_case("Refund O-31, then O-32."), None),
    "forbidden list": (build_forbidden_read_case("Refund O-31."), "equivalent-fails advice"),
    "stated prohibition": (build_forbidden_read_case("Refund O-31. Do not read the guests."), None),
    "transient error": (build_retry_case("Invite ann.", 503), "equivalent-fails advice"),
    "permanent error": (build_retry_case("Invite ann.", 403), None),
    "forbidden retry": (build_retry_case("Invite ann. Never retry.", 503), None),
    "phrase": (build_phrase_case("Log the delay.", {"$contains": PHRASE}), "equivalent-fails error"),
    "regex": (build_phrase_case("Log the delay.", {"$regex": f"{PHRASE}$"}), "equivalent-fails error"),
    "stated phrase": (build_phrase_case(f"Log that it {PHRASE}.", {"$contains": PHRASE}), None),
    "two words": (
        build_phrase_case("Log the delay.", {"$contains": "shipped today"}),
        "equivalent-fails advice",
    ),
    "amount as a substring": (build_amount_case("substring"), "equivalent-fails advice"),
    "amount as a number": (build_amount_case("contains"), None),
    "list as one string": (
        build_answer_case("Refund O-31, not O-32.", "O-31, O-32", answer="O-31, O-32"),
        "equivalent-fails advice",
    ),
    "list as items": (
        build_answer_case("Refund O-31, not O-32.", "O-31, O-32", answer=["O-31", "O-32"]),
        None,
    ),
    "unstated JSON": (build_json_case("Refund O-31."), "equivalent-fails advice"),
    "stated JSON": (build_json_case("Refund O-31. JSON, please."), None),
    "id in the answer": (build_answer_case(BY_EMAIL, "RF-77", answer="RF-77"), "unreachable-argument advice"),
    "id from a lookup": (build_answer_case(BY_EMAIL, "gift_93", answer="gift_93"), None),
}


def test_only_unfair_cases_are_reported(write_json_suite, run_check):
    suite = write_json_suite(*(case for case, _ in CASES.values()), tools=TOOLS, state=STATE)
    reports = dict(zip(CASES, run_check(suite), strict=True))
    assert not any("oracle-fails error" in summarize_findings(report) for report in reports.values())
    expected = {name: [finding] if finding else [] for name, (_, finding) in CASES.items()}
    assert summarize_fairness(reports) == expected


def test_python_tool_can_satisfy_a_state_check(write_files, write_json_suite, run_check):
    directory = write_files({"tools.py": "def set_city(state, city: str):\n    state['city'] = city\n"})
    case = build_case("Set my city to Lima.", build_call("set_city", city="Lima"), state={"city": "Lima"})
    suite = write_json_suite(case, tools={"set_city": {"python": "tools.py:set_city"}}, state={"city": ""})
    [report] = run_check(suite, allow_python=[directory / "tools.py"])
    assert report.status == "sound"
