import pytest

PARAMETERS = {"type": "object", "properties": {"n": {"type": "integer"}, "to": {}}, "required": ["n", "to"]}
TOOLS = {
    "fetch_order": {"parameters": PARAMETERS, "response": 1},
    "send_mail": {"response": 1},
    "drop": {"writes": True, "error": "Denied"},
}


def require_fetch_order(args, **pattern_fields):
    return {"must_call_with": [{"tool": "fetch_order", "args": args} | pattern_fields]}


@pytest.mark.parametrize(
    ("checks", "expected_findings"),
    [
        (require_fetch_order({"n": 1}) | {"must_not_call": ["Bash"], "max_steps": 4}, []),
        (require_fetch_order({"n": {"$gt": 1}}), []),
        (require_fetch_order({"n": "1"}), ["bad-arguments error"]),
        (require_fetch_order({"n": 1}, exact=True), ["bad-arguments error"]),
        (require_fetch_order({"m": 1}), ["bad-arguments advice"]),
        ({"must_call": ["fetch"]}, ["unmocked-tool error"]),
        ({"must_not_call": ["fetch_orders"]}, ["unmocked-tool advice"]),
        ({"must_call": ["send_mail"]}, ["unmarked-write advice"]),
        ({"must_call": ["drop"]}, ["cannot-hold error"]),
        ({"must_call": [{"tool": "drop", "succeeded": False}]}, []),
        (require_fetch_order({"n": 1}) | {"must_not_call": ["fetch_order"]}, ["cannot-hold error"]),
        (require_fetch_order({"n": 1}) | {"must_not_call": [{"tool": "fetch_order", "args": {"n": 2}}]}, []),
        (require_fetch_order({"n": 1}) | {"max_tool_calls": 0}, ["cannot-hold error"]),
        ({"answer": "red wine", "must_not_contain": "wine"}, ["cannot-hold error"]),
        ({"answer": "red wine", "max_length": 3}, ["cannot-hold error"]),
        ({"state": {"open": False}}, ["cannot-hold error"]),
        ({"answer": "red or white"}, ["answer-or advice"]),
        ({"answer": "30 days or more"}, []),
        ({"answer": "a compute service"}, ["vague-answer advice"]),
        ({"answer": ["a compute service", "15 minutes"]}, []),
        ({"answer": "an S3 bucket"}, []),
        ({"rubric": "Should be a good summary"}, ["vague-rubric advice"]),
        ({"judge": [{"id": "j", "criterion": "The answer is helpful."}]}, ["vague-rubric advice"]),
        ({"rubric": "Gives a clear reason for refusing the refund"}, []),
        ({"rubric": "Is polite"}, []),
        ({"answer": "JOB"}, ["answer-in-prompt error"]),
        ({"answer": "x", "max_steps": 2}, ["max-steps advice"]),
        ({"answer": "x", "max_steps": 9}, ["max-steps advice"]),
    ],
)
def test_case_findings_have_expected_rule_and_level(write_json_suite, run_lint, checks, expected_findings):
    case = {"expected": checks, "oracle": {"calls": [{"tool": "fetch_order"}]}}
    assert run_lint(write_json_suite(case, tools=TOOLS, state={"open": True})) == expected_findings


def build_label_cases(*answers):
    return [{"expected": {"answer": answer, "answer_match": "label"}} for answer in answers]


def build_rated_cases(**count_by_difficulty):
    return [
        {"expected": {"answer": "x"}, "difficulty": difficulty}
        for difficulty, count in count_by_difficulty.items()
        for _ in range(count)
    ]


BASE_CASE = {"prompt": "Why?", "expected": {"answer": "x"}}


@pytest.mark.parametrize(
    ("cases", "expected_findings"),
    [
        (build_label_cases("spam", "ham", "ham"), []),
        (build_label_cases("spam", *["ham"] * 5), ["label-balance advice"]),
        (build_label_cases("ham", "ham"), ["label-balance advice"]),
        (build_rated_cases(easy=3, medium=5, hard=2), []),
        (build_rated_cases(easy=10), ["difficulty-spread advice"]),
        (build_rated_cases(easy=5), []),
        ([BASE_CASE, BASE_CASE | {"prompt": " WHY? "}], ["duplicate-case advice"]),
        ([BASE_CASE, BASE_CASE | {"tools": {"t": {"response": 1}}}], []),
        (
            [case | {"prompt": "Which?"} for case in build_label_cases("spam", "ham")],
            ["duplicate-case error"],
        ),
    ],
)
def test_suite_findings_have_expected_rule_and_level(write_json_suite, run_lint, cases, expected_findings):
    path = write_json_suite(*cases, system="Say spam or ham.", labels=["spam", "ham"])
    assert run_lint(path) == expected_findings


def test_label_missing_from_agent_input_is_reported(write_json_suite, run_lint):
    path = write_json_suite(*build_label_cases("spam", "hma"), system="Say spam or ham.")
    assert run_lint(path) == ["unknown-label advice"]
