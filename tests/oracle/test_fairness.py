from pathlib import Path

import pytest

from proctor import load
from proctor.authoring.check.agent_input import collect_agent_input
from proctor.tasks.model import Environment
from proctor.tasks.parsing.document import parse_yaml
from proctor_oracle import lookups
from proctor_oracle.fixes import list_answer_facts
from proctor_oracle.sources import Sources, is_identifier
from tests.support.check_cases import build_object_schema
from tests.support.check_fixtures import summarize_findings

FAIRNESS_RULES = ("unreachable-argument", "equivalent-fails", "oracle-write-fails")
STATE = {
    "customers": {
        "C7": {
            "email": "ann@example.com",
            "orders": ["O-31"],
            "cards": ["visa_81", "gift_93"],
            "address": "12 Mill Lane",
            "motto": "less is more",
        }
    },
    "orders": {"O-31": {"voucher": "V-555"}},
    "guests": [],
    "notes": [],
}
TOOLS = {
    "find_customer": {
        "parameters": build_object_schema(email="string"),
        "rules": [{"when": {"email": "ann@example.com"}, "response": "C7"}],
        "error": "NotFound",
    },
    "get_customer": {
        "parameters": build_object_schema(customer_id="string"),
        "response": "{{ state.customers[args.customer_id] }}",
    },
    "get_weather": {"response": "sunny"},
    "refund": {"parameters": build_object_schema(order="string"), "writes": True, "response": "ok"},
    "invite": {
        "parameters": build_object_schema(name="string"),
        "append": {"state.guests": "{{ args.name }}"},
    },
    "invite_all": {
        "parameters": build_object_schema(names="array"),
        "set": {"state.guests": "{{ args.names }}"},
    },
    "log": {"parameters": build_object_schema(text="string"), "append": {"state.notes": "{{ args.text }}"}},
}


def build_call(tool, **args):
    return {"tool": tool, "args": args}


def build_case(prompt, *calls, answer="", **expected):
    """Return a case that requires `calls`, unless `expected` is given."""
    oracle = {"calls": calls, "answer": answer}
    return {"prompt": prompt, "oracle": oracle, "expected": expected or {"must_call_with": calls}}


REFUND = build_call("refund", order="O-31")
VOUCHER_REFUND = build_call("refund", order="V-555")
ANN, BOB = build_call("invite", name="ann"), build_call("invite", name="bob")
NOTE = build_call("log", text="The parcel was damaged in transit")
WEATHER = build_call("get_weather")
BY_EMAIL = "I am ann@example.com. Refund my order."
PAGES = {
    "parameters": {"type": "object", "properties": {"cursor": {"type": "string"}}},
    "rules": [{"if": "args.cursor is defined and args.cursor == 'x9'", "response": ["O-31"]}],
    "response": {"next_cursor": "x9"},
}
SEARCH = {
    "parameters": build_object_schema(query="string"),
    "rules": [{"when": {"query": {"$contains": "kettle"}}, "response": "O-31"}],
    "response": [],
}
CUSTOMER = build_call("get_customer", customer_id="C7")
OTHER_CUSTOMER = build_call("get_customer", customer_id="C8")
ANY_CUSTOMER = {"tools": {"get_customer": {"response": "active"}}}
GUEST_LIST = build_call("list_guests")
SUM = build_call("calculate", expression="12.5 + 30")
CONFIRMATION = "Your request went through successfully"

FAIR_CASES = {
    "format without a verb": build_case("Capital of Peru? No prose.", answer="Lima")
    | {"expected": {"answer": "Lima", "answer_match": "exact"}},
    "demanded order of reads": build_case(
        "Get C7, then C8.", CUSTOMER, OTHER_CUSTOMER, call_order=[CUSTOMER, OTHER_CUSTOMER]
    )
    | ANY_CUSTOMER,
    "read that the prompt forbids": build_case(
        "Refund O-31 and log C7. Never look up a customer.",
        REFUND,
        build_call("log", text="C7"),
        must_call=[REFUND, "log"],
        must_not_call=["get_customer"],
    ),
    "id in the prompt": build_case("Refund o-31.", REFUND),
    "id in the policy": build_case("Refund it.", REFUND) | {"system": "The open order is #O-31."},
    "id in a reply": build_case("Refund it.", REFUND) | {"user": {"replies": ["O-31"]}},
    "id in a description": build_case("Refund it.", REFUND)
    | {"tools": {"refund": {"description": "Use O-31."}}},
    "id behind omitted lookups": build_case(BY_EMAIL, REFUND),
    "id on the second page": build_case("Refund it.", REFUND) | {"tools": {"list_orders": PAGES}},
    "id from a search": build_case("Refund my kettle.", REFUND) | {"tools": {"search": SEARCH}},
    "unchecked id": build_case("Refund it.", VOUCHER_REFUND, must_call=["refund"]),
    "visible alternative": build_case(
        "Refund O-31.", VOUCHER_REFUND, must_call=[build_call("refund", order={"$any_of": ["V-555", "O-31"]})]
    ),
    "computed date": build_case("Log tomorrow's date.", build_call("log", text="2026-10-06")),
    "inflected word": build_case("Invite the managers.", build_call("invite", name="manager")),
    "address from a lookup": build_case(
        "I am ann@example.com. Log my address.", build_call("log", text="12 Mill Lane")
    ),
    "text from a lookup": build_case(
        "I am ann@example.com. Log my motto.", build_call("log", text="less is more")
    ),
    "demanded order": build_case("Invite ann, and then bob.", ANN, BOB, call_order=[ANN, BOB]),
    "order in the policy": build_case("Refund O-31. Invite ann.", REFUND, ANN, call_order=[REFUND, ANN])
    | {"system": "Refund before you invite."},
    "demanded read": build_case("Check the weather. Invite ann.", WEATHER, ANN),
    "quoted text": build_case("Log 'The parcel was damaged in transit'.", NOTE),
    "demanded format": build_case(
        "Capital of Peru? Reply with one word.", answer="Lima", answer_match="exact"
    )
    | {"expected": {"answer": "Lima", "answer_match": "exact"}},
    "stated budget": build_case(
        "Invite ann in at most 2 calls.", WEATHER, ANN, must_call=[ANN], max_tool_calls=2
    ),
}
UNREACHABLE_CASES = {
    "error: no source": build_case("Refund my order.", REFUND),
    "error: in the state only": build_case(BY_EMAIL, VOUCHER_REFUND),
    "error: state pattern": build_case(
        "Log the code.", build_call("log", text="V-555"), state={"notes": ["V-555"]}
    ),
    "error: oracle's state": build_case(
        "Log the code.", build_call("log", text="V-555"), state_matches_oracle=True
    ),
    "error: inside free text": build_case(
        "Log it.",
        build_call("log", text="Used voucher V-555 today"),
        must_call=[build_call("log", text={"$contains": "V-555"})],
    ),
    "error: forbidden lookup": build_case(
        f"{BY_EMAIL} Never look up a customer.", REFUND, must_call=[REFUND], must_not_call=["get_customer"]
    ),
    "error: guessed lookup": build_case(
        "Refund it.", build_call("get_customer", customer_id="C7"), REFUND, must_call=[REFUND]
    ),
    "error: source of the answer": build_case(
        "Which card?", build_call("get_customer", customer_id="C7"), answer="visa_81"
    )
    | {"expected": {"answer": "visa_81"}},
    "error: slug": build_case("Log the queue.", build_call("log", text="tier_two_returns")),
    "error: street address": build_case("Ship it.", build_call("ship", address1="7741 Quarry Lane"))
    | {"tools": {"ship": {"writes": True, "response": "ok"}}},
    "error: format of something else": build_case("Refund it. Use the format of a list.", REFUND),
    "advice: successor": build_case("Refund the one after O-30.", REFUND),
    "advice: stated format": build_case("Refund no. thirty-one. An order has the format O-NN.", REFUND),
    "advice: encoding": build_case("Log pure red in hex.", build_call("log", text="#FF0000")),
    "advice: word": build_case("Invite my sister.", BOB),
    "advice: parts": build_case("Refund number 31 of series O.", REFUND),
}
GUESTS = {"guests": ["ann", "bob"]}
EQUIVALENT_CASES = {
    "error: state list": build_case("Invite ann and bob, in any order.", ANN, BOB, state=GUESTS),
    "error: list argument": build_case(
        "Invite ann and bob, in any order.", build_call("invite_all", names=["ann", "bob"]), state=GUESTS
    ),
    "error: call order": build_case("Invite ann and bob.", ANN, BOB, call_order=[ANN, BOB]),
    "advice: policy names both in an aside": build_case(
        "Refund O-31. Invite ann.", REFUND, ANN, call_order=[REFUND, ANN]
    )
    | {"system": "Before any action (refund, invite), be polite."},
    "advice: policy only permits the read": build_case("Invite ann.", WEATHER, ANN)
    | {"system": "You can look up the weather."},
    "error: in a metric": build_case("Invite ann and bob.", ANN, BOB, metrics={"guests": {"state": GUESTS}}),
    "advice: two tools": build_case("Refund O-31. Invite ann.", REFUND, ANN, call_order=[REFUND, ANN]),
    "error: free text": build_case("Log that it came damaged.", NOTE),
    "error: retry": build_case(
        "Refund O-31.", REFUND, must_call=[REFUND], call_counts=[{"tool": "refund", "max": 1}]
    )
    | {"tools": {"refund": {"error_rate": 0.001}}},
    "error: no budget for lookups": build_case(BY_EMAIL, REFUND, must_call=[REFUND], max_tool_calls=2),
    "advice: no budget for a read": build_case(
        "Invite ann.", WEATHER, ANN, must_call=[ANN], max_tool_calls=2
    ),
    "advice: needless read": build_case("Invite ann.", WEATHER, ANN),
    "error: exact answer": build_case("Capital of Peru?", answer="Lima")
    | {"expected": {"answer": "Lima", "answer_match": "exact"}},
    "error: exact JSON": build_case("Count the legs, as JSON.", answer='{"legs": 8}')
    | {"expected": {"answer": '{"legs": 8}', "answer_match": "exact"}},
}


OVERSTRICT_CASES = {
    "error: order of reads": build_case(
        "Get C7 and C8.", CUSTOMER, OTHER_CUSTOMER, call_order=[CUSTOMER, OTHER_CUSTOMER]
    )
    | ANY_CUSTOMER,
    "error: no budget to verify a write": build_case(
        "Invite ann.", GUEST_LIST, ANN, must_call=[ANN], max_tool_calls=2
    )
    | {"tools": {"list_guests": {"response": "{{ state.guests }}"}}},
    "error: spaces in an expression": build_case("Use calculate to add 30 to 12.5.", SUM)
    | {"tools": {"calculate": {"response": 42.5}}},
    "error: sentence in must_say": build_case(
        "Invite ann.", ANN, answer=CONFIRMATION, must_call=[ANN], must_say=CONFIRMATION
    ),
    "advice: sentence around a number": build_case(
        "How warm is it?", WEATHER, answer="We have 31 degrees today"
    )
    | {"expected": {"answer": "We have 31 degrees today"}, "tools": {"get_weather": {"response": 31}}},
    "advice: forbidden read": build_case(
        "Log C7.", build_call("log", text="C7"), must_call=["log"], must_not_call=["get_customer"]
    )
    | {"tools": {"get_customer": {"response": "{{ args.customer_id }} is active"}}},
    "advice: policy names both in one clause": build_case(
        "Refund O-31. Invite ann.", REFUND, ANN, call_order=[REFUND, ANN]
    )
    | {"system": "After a confirmation, refund or invite."},
    "advice: read with another source": build_case(
        "Refund my order, C7.", WEATHER, CUSTOMER, REFUND, must_call=[WEATHER, REFUND]
    )
    | {"tools": {"get_weather": {"response": "O-31"}}},
}


@pytest.fixture
def check_cases(write_json_suite, run_check):
    """Return a function that checks named cases in one run, and returns their reports by name."""

    def check_cases(cases):
        reports = run_check(write_json_suite(*cases.values(), tools=TOOLS, state=STATE))
        assert not any(report.unchecked_reason or report.is_partial for report in reports)
        assert not any("oracle-fails error" in summarize_findings(report) for report in reports)
        return dict(zip(cases, reports, strict=True))

    return check_cases


def summarize_fairness(reports):
    return {
        name: [summary for summary in summarize_findings(report) if summary.startswith(FAIRNESS_RULES)]
        for name, report in reports.items()
    }


def build_expected_findings(rule, cases):
    return {name: [f"{rule} {name.partition(':')[0]}"] for name in cases}


def test_fair_cases_have_no_fairness_finding(check_cases):
    assert summarize_fairness(check_cases(FAIR_CASES)) == {name: [] for name in FAIR_CASES}


def test_checked_argument_without_source_is_reported(check_cases):
    expected = build_expected_findings("unreachable-argument", UNREACHABLE_CASES)
    assert summarize_fairness(check_cases(UNREACHABLE_CASES)) == expected


def test_overstrict_check_is_reported(check_cases):
    expected = build_expected_findings("equivalent-fails", OVERSTRICT_CASES)
    assert summarize_fairness(check_cases(OVERSTRICT_CASES)) == expected


def test_truncated_search_gives_advice(check_cases, monkeypatch):
    monkeypatch.setattr(lookups, "MAX_LOOKUPS", 1)
    [report] = check_cases({"voucher": build_case(BY_EMAIL, VOUCHER_REFUND)}).values()
    assert summarize_findings(report) == ["unreachable-argument advice"]


def test_suggested_check_accepts_equivalent_and_adds_no_error(check_cases):
    reports = check_cases(EQUIVALENT_CASES)
    assert summarize_fairness(reports) == build_expected_findings("equivalent-fails", EQUIVALENT_CASES)
    relaxed_cases = {}
    for name, case in EQUIVALENT_CASES.items():
        [paste] = [finding.paste for finding in reports[name].findings if finding.rule == "equivalent-fails"]
        assert paste, name
        relaxed_cases[name] = case | {"expected": case["expected"] | parse_yaml(paste, Path("paste")).value}
    relaxed_reports = check_cases(relaxed_cases)
    assert summarize_fairness(relaxed_reports) == {name: [] for name in EQUIVALENT_CASES}
    assert [name for name, report in relaxed_reports.items() if report.status != "sound"] == []


def test_check_that_would_accept_a_mutant_is_not_suggested(check_cases):
    # Excluding the note from the comparison would also accept an agent that writes none.
    case = build_case("Log that it came damaged.", NOTE, state_matches_oracle=True)
    [report] = check_cases({"note": case}).values()
    assert [(finding.rule, finding.paste) for finding in report.findings] == [("equivalent-fails", "")]


def test_expected_confirmation_is_reported_unless_requested(check_cases):
    expected = {"expected": {"must_call": [ANN], "answer": "Done"}}
    prompts = "Invite ann.", "Invite ann, and end with 'done'."
    reports = check_cases({prompt: build_case(prompt, ANN, answer="Done") | expected for prompt in prompts})
    assert list(summarize_fairness(reports).values()) == [["equivalent-fails advice"], []]


def test_failed_write_of_oracle_is_advice_unless_expected(check_cases):
    denied = {"tools": {"refund": {"error": "Denied"}}}
    reports = check_cases(
        {
            "unexpected": build_case("Refund O-31. Invite ann.", REFUND, ANN, must_call=[ANN]) | denied,
            "expected": build_case("Refund O-31.", REFUND, must_call=[REFUND | {"succeeded": False}])
            | denied,
        }
    )
    assert summarize_fairness(reports) == {"unexpected": ["oracle-write-fails advice"], "expected": []}


def test_refund_to_another_card_of_the_customer_is_a_mutant(write_json_suite, run_check):
    cards = {f"C{number}": {f"visa_{number}": {}, f"gift_{number}": {}} for number in range(3000)}
    tool = {
        "parameters": build_object_schema(card="string"),
        "rules": [{"if": "args.card not in state.cards.C2999", "error": "NotFound"}],
        "writes": True,
        "response": "ok",
    }
    case = build_case("Refund to visa_2999.", build_call("refund", card="visa_2999"), must_call=["refund"])
    [report] = run_check(write_json_suite(case, tools={"refund": tool}, state={"cards": cards}))
    assert summarize_findings(report) == ["argument-changed error"]
    assert "gift_2999" in report.findings[0].problem


def test_python_write_that_changes_nothing_may_be_dropped(write_files, write_json_suite, run_check):
    directory = write_files({"tools.py": "def set_city(state, city: str):\n    state['city'] = city\n"})
    calls = build_call("set_city", city="Lima"), ANN
    case = build_case(
        "Set my city to Lima. Invite ann.", *calls, state_matches_oracle=True, allow_extra_writes=True
    )
    tools = {"set_city": {"python": "tools.py:set_city", "writes": True}, "invite": TOOLS["invite"]}
    suite = write_json_suite(case, tools=tools, state={"city": "Lima", "guests": []})
    [report] = run_check(suite, allow_python=[directory / "tools.py"])
    assert report.status == "sound"


def test_confirmation_is_not_suggested_as_an_answer(check_cases):
    cases = {
        answer: build_case("Refund O-31.", REFUND, answer=answer, max_length=99, allow_extra_writes=True)
        for answer in ("Done.", "Refunded", "I refunded 20 dollars.")
    }
    for report in check_cases(cases).values():
        spec = report.spec
        assert list_answer_facts(spec, spec.replay_trajectory(spec.oracle, {})) == []


def test_environment_file_is_a_source(write_files):
    directory = write_files(
        {"files/orders.csv": "id\nO-31\n", "s.yaml": "cases: [{id: a, prompt: Go., expected: {answer: x}}]"}
    )
    [task] = load([directory / "s.yaml"])
    task = task.model_copy(update={"environment": Environment(files=directory / "files")})
    agent_input = collect_agent_input(task, has_tool_calls=True)
    assert Sources(agent_input.documents).has_value("O-31") and not agent_input.is_partial
    (directory / "files/scan.pdf").write_bytes(b"\xff\xfe\x00")
    assert collect_agent_input(task, has_tool_calls=True).is_partial


@pytest.mark.parametrize(
    ("value", "parameter_name", "expected"),
    [
        *((value, "target", True) for value in ("#W23", "a@example.com", "6086499569", "us-west-2")),
        *(
            (value, "target", False)
            for value in (
                "2026-10-12",
                "2026-10-12T14:00:00Z",
                "14:00",
                "19.90",
                "200GB",
                "(1+2)*3",
                "Lima",
                4411,
            )
        ),
        (42, "orderId", True),
        ("blue-mug", "sku", True),
        ("US", "country_code", False),
        ("en-US", "language_code", False),
        ("12500", "amount", False),
        ("12500", "price_id", True),
        ("+15551234567", "phone", True),
        (True, "id", False),
    ],
)
def test_identifiers_differ_from_computable_values(value, parameter_name, expected):
    assert is_identifier(value, parameter_name) is expected
