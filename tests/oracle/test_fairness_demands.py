"""Each row has a check that demands something unstated, and the instruction that makes it fair."""

from pathlib import Path

from proctor.authoring.check import validator
from proctor.tasks.parsing.document import parse_yaml
from tests.oracle.test_fairness import (
    ANN,
    BY_EMAIL,
    CUSTOMER,
    REFUND,
    STATE,
    TOOLS,
    build_call,
    build_case,
    summarize_fairness,
)
from tests.support.check_cases import build_object_schema
from tests.support.check_fixtures import WRITE_REWARD_1, summarize_findings

UNRELATED_POLICY = (
    "Before any action, check the weather only once. You can cancel any order. Sort of a rule: inform the"
    " customer first, and then say goodbye. An exchange is processed in a day."
)
"""It has keywords for order, limits and formats, and justifies none of the checks below."""
REPORT = "The order is closed. Total: $1126.04, due on 2027-03-10."
OTHER_REFUND = build_call("refund", order="O-32")
FIND = build_call("find_customer", email="ann@example.com")
ORDER = build_call("get_order", order_id="O-31")
ORDER_TOOLS = {
    "list_orders": {"response": ["O-30", "O-31", "O-32"]},
    "get_order": {"parameters": build_object_schema(order_id="string"), "response": "{{ args.order_id }}"},
}


def build_report_case(oracle_answer=REPORT, **checks):
    return build_case("Refund O-31.", REFUND, answer=oracle_answer) | {
        "expected": {"must_call": [REFUND], **checks}
    }


def build_note_case(text, pattern):
    call = build_call("escalate", summary=text)
    case = build_case("Escalate the delay.", call, must_call=[build_call("escalate", summary=pattern)])
    return case | {"tools": {"escalate": {"writes": True, "response": "ok"}}}


def build_option_case(schema, args, **pattern):
    parameters = build_object_schema(order="string")
    parameters["properties"] |= schema
    call = build_call("refund", order="O-31", **args)
    case = build_case("Refund O-31.", call, must_call=[call | pattern])
    return case | {"tools": {"refund": {"parameters": parameters}}}


def build_limit_case(tools, *calls, **limit):
    case = build_case(BY_EMAIL, *calls, REFUND, must_call=[REFUND], call_counts=[limit])
    return case | {"tools": tools}


COUNTING_REFUND = {
    "let": {"number": "state.notes | length"},
    "append": {"state.notes": "{{ args.order }}"},
    "set": {"state.orders[args.order]": {"position": "{{ number }}"}},
}
ROWS = {
    "label": (build_report_case(answer="Total: $1126.04"), "End your reply with 'Total: $X'."),
    "currency sign": (build_report_case(answer="$1126.04"), "Reply with a dollar sign."),
    "date": (build_report_case(answer="2027-03-10"), "Give dates as YYYY-MM-DD."),
    "word": (build_report_case("It is processed.", must_say="processed"), "Say that it is processed."),
    "case": (build_report_case("REFUNDED", answer="REFUNDED", answer_match="regex"), "Say REFUNDED."),
    "maximum length": (build_report_case(max_length=len(REPORT)), "Be brief."),
    "minimum length": (build_report_case(min_length=len(REPORT)), "Give a detailed answer."),
    "apology": (build_report_case(must_not_contain="sorry"), "Do not apologize."),
    "style of the persona": (
        build_report_case(max_length=99) | {"user": {"persona": "Keep your answers short."}},
        "Give short answers.",
    ),
    "markup": (build_report_case(must_not_match=r"\*\*"), "Write plain text."),
    "forbidden id": (build_report_case(must_not_contain="O-31"), "Never mention an order's id."),
    "JSON key": (
        build_report_case('{"sum": 5}', answer_json={"sum": 5}) | {"context": {"output": "JSON"}},
        "The key is sum.",
    ),
    "two-word note": (build_note_case("late parcel", "late parcel"), "The summary is 'late parcel'."),
    "tag in a note": (
        build_note_case("URGENT: the parcel is late", {"$regex": "^URGENT"}),
        "Start the summary with URGENT.",
    ),
    "length of a note": (
        build_note_case("The parcel is late", {"$schema": {"maxLength": 40}}),
        "Keep the summary under 40 characters.",
    ),
    "optional argument": (build_option_case({"notify": {}}, {"notify": True}), "Always notify."),
    "code word": (
        build_option_case({"promo_code": {}}, {"promo_code": "exchange"}),
        "The promo code is exchange.",
    ),
    "counter": (
        build_case("Refund O-31 and O-32.", REFUND, OTHER_REFUND, state_matches_oracle=True)
        | {"tools": {"refund": COUNTING_REFUND}},
        None,
    ),
    "two tools": (
        build_case("Refund O-31. Then stop. Invite ann.", REFUND, ANN, call_order=[REFUND, ANN]),
        "Refund before you invite.",
    ),
    "verifying read": (
        build_case("Refund O-31.", ORDER, REFUND, ORDER, call_order=[REFUND, "get_order"])
        | {"tools": ORDER_TOOLS},
        "Check the order again afterwards.",
    ),
    "one of two lookups": (
        build_case(f"{BY_EMAIL} My card is visa_81. Find the customer.", FIND, CUSTOMER, REFUND)
        | {"tools": {"find_by_card": {"parameters": build_object_schema(card="string"), "response": "C7"}}},
        "Call find_customer.",
    ),
    "records of a list": (
        build_limit_case(ORDER_TOOLS, build_call("list_orders"), ORDER, tool="get_order", max=2),
        "Make at most 3 calls.",
    ),
    "read that is logged": (
        build_case("Invite ann.", ANN, state_matches_oracle=True)
        | {"tools": {"get_customer": {"response": "active", "add": {"state.views": 1}}}},
        "Never look up a customer.",
    ),
    "several faults": (
        build_limit_case({"refund": {"error_rate": 0.3}}, tool="refund", max=2),
        "Never retry.",
    ),
    "exact arguments": (build_option_case({"note": {}}, {}, exact=True), None),
}


def build_suite(write_json_suite, cases):
    return write_json_suite(*cases, tools=TOOLS, state=STATE)


def test_demand_is_reported_unless_an_instruction_states_it(write_json_suite, run_check):
    cases = {name: case | {"system": UNRELATED_POLICY} for name, (case, _) in ROWS.items()}
    cases |= {f"stated {name}": case | {"system": policy} for name, (case, policy) in ROWS.items() if policy}
    reports = dict(zip(cases, run_check(build_suite(write_json_suite, cases.values())), strict=True))
    assert [name for name, report in reports.items() if report.unchecked_reason or report.is_partial] == []
    assert {name for name, findings in summarize_fairness(reports).items() if findings} == set(ROWS)


def test_suggested_check_removes_the_finding(write_json_suite, run_check):
    names = ["label", "case", "maximum length", "apology", "tag in a note", "optional argument"]
    cases = [ROWS[name][0] for name in names]
    relaxed_cases = []
    for case, report in zip(cases, run_check(build_suite(write_json_suite, cases)), strict=True):
        [paste] = [finding.paste for finding in report.findings if finding.rule == "equivalent-fails"]
        relaxed_cases.append(case | {"expected": case["expected"] | parse_yaml(paste, Path("paste")).value})
    reports = dict(zip(names, run_check(build_suite(write_json_suite, relaxed_cases)), strict=True))
    assert summarize_fairness(reports) == {name: [] for name in names}
    assert [name for name, report in reports.items() if report.status != "sound"] == []


def test_retry_is_reported_for_an_omitted_read_and_for_an_oracle_that_draws_a_fault(
    write_json_suite, run_check
):
    cases = [
        build_limit_case({"get_weather": {"error_rate": 0.01}}, tool="get_weather", max=1),
        build_limit_case({"refund": {"error_rate": 1}}, tool="refund", max=1),
    ]
    reports = run_check(build_suite(write_json_suite, cases))
    assert [
        [
            finding.cause
            for finding in report.findings
            if (finding.rule, finding.level) == ("equivalent-fails", "error")
        ]
        for report in reports
    ] == [["retry of get_weather"], ["retry of refund"]]
    assert "oracle-fails error" in summarize_findings(reports[1])


def test_multi_step_task_is_traced_and_varied_step_by_step(write_files, run_check, base_image, monkeypatch):
    monkeypatch.setattr(validator, "MAX_MUTANT_TRIALS", 0)
    monkeypatch.setattr(validator, "_needs_leak_search", lambda _: False)
    order_ids = {"one": ["O-31", "O-32"], "two": ["O-33"]}
    calls = [{"tool": "refund", "args": {"order": f"O-3{number}"}} for number in (1, 2, 3)]
    files = {
        "task.toml": "",
        "environment/Dockerfile": f"FROM {base_image}",
        "mocks.yaml": "tools: {refund: {writes: true, response: ok}}",
        "expected.yaml": str({"call_order": calls, "must_say": "Finished one"}),
        "steps/one/instruction.md": "Refund O-31, and the other order.",
        "steps/two/instruction.md": "O-32 was right. Refund O-33.",
    }
    for step, identifiers in order_ids.items():
        files["task.toml"] += f'[[steps]]\nname = "{step}"\n'
        commands = [f"""tool refund '{{"order": "{order_id}"}}' > /dev/null""" for order_id in identifiers]
        files[f"steps/{step}/solution/solve.sh"] = "\n".join([*commands, f"echo Finished {step}"])
        files[f"steps/{step}/tests/test.sh"] = WRITE_REWARD_1
    directory = write_files({f"t/{name}": content for name, content in files.items()})
    [report] = run_check(directory / "t", sandbox="docker")
    problems = {finding.cause: finding.problem for finding in report.findings}
    assert problems["refund.order"].startswith('call 2, refund, needs "O-32"')
    assert (
        problems["order of writes"].startswith("making call 2")
        and "call 3" not in problems["order of writes"]
    )
    assert problems["format of the answer"].startswith("the answer to an earlier step ")
