from dataclasses import replace
from itertools import combinations, permutations
from random import Random
from urllib.parse import parse_qsl

import pytest

from proctor.results.store import load_evidence, save_evidence
from proctor_mocks.engine import MockEngine
from proctor_mocks.routing import resolve_route
from proctor_mocks.tools import Tool, ToolErrorResponse
from proctor_verifier.evidence import Call, Evidence
from proctor_verifier.expected import Expected
from proctor_verifier.reward import grade_evidence
from tests.support.calls import get_failed_checks, grade_calls, make_call, make_write_call

UNAVAILABLE_ERROR = ToolErrorResponse("Unavailable", "try later", 503)
SEARCH = make_call("search")
ASK_USER = replace(make_call("ask_user"), kind="user")
BUILTIN_SHELL = Call("Bash", {"command": "rm -rf /"}, 0, kind="builtin")
CORRECT_REFUND, INCORRECT_REFUND = make_write_call("refund", order=1), make_write_call("refund", order=2)


def make_pattern(tool, **args):
    return {"tool": tool, "args": args}


def mark_failed(call):
    return replace(call, result=None, error=UNAVAILABLE_ERROR)


def mark_rejected(call, reason="invalid"):
    return replace(mark_failed(call), refusal=reason)


def grade_call_order(patterns, calls):
    return grade_evidence(Expected(call_order=patterns), Evidence(calls, "")).reward


def generate_arguments(random, probability):
    return {key: random.randrange(2) for key in "xy" if random.random() < probability}


def generate_patterns(random, max_count):
    return [make_pattern("t", **generate_arguments(random, 0.4)) for _ in range(random.randint(1, max_count))]


def iter_assignments(patterns, calls):
    """Yield every assignment of a distinct matching call to each of `patterns`."""
    for assignment in permutations(calls, len(patterns)):
        if all(
            pattern["args"].items() <= call.args.items()
            for pattern, call in zip(patterns, assignment, strict=True)
        ):
            yield assignment


@pytest.mark.parametrize(
    ("expected", "calls", "reward"),
    [
        ({"must_call": ["search", "search"]}, [SEARCH, SEARCH], 1),
        ({"must_call": ["search", "search"]}, [SEARCH], 0),
        (
            {"must_call_with": [make_pattern("A", x=1), make_pattern("A", x=1, y=2)]},
            [make_call("A", x=1, y=2), make_call("A", x=1)],
            1,
        ),
        ({"must_call_with": [make_pattern("A", n=1)]}, [make_call("A", n=1.0)], 1),
        ({"must_call_with": [make_pattern("A", n=1)]}, [make_call("A", n=True)], 0),
        ({"must_call_with": [make_pattern("A", n=None)]}, [make_call("A")], 0),
        ({"must_call_with": [make_pattern("A") | {"exact": True}]}, [make_call("A", n=1)], 0),
        ({"must_call_with": [make_pattern("A") | {"exact": True}]}, [make_call("A")], 1),
        ({"must_call_with": [make_pattern("A", o={"a": 1})]}, [make_call("A", o={"a": 1, "b": 2})], 1),
        ({"must_call": ["search"], "must_call_with": [make_pattern("search")]}, [SEARCH], 1),
        ({"must_call": ["search"]}, [mark_failed(SEARCH)], 1),
        ({"must_call": ["search"]}, [mark_rejected(SEARCH)], 0),
        ({"must_call": [{"tool": "search", "succeeded": True}]}, [mark_failed(SEARCH)], 0),
        ({"must_call": [{"tool": "search", "succeeded": False}]}, [SEARCH], 0),
        ({"must_call": [{"tool": "search", "succeeded": False}]}, [mark_rejected(SEARCH)], 0),
        ({"must_call": ["refund"]}, [mark_failed(CORRECT_REFUND)], 0),
        ({"must_call": [{"tool": "refund", "succeeded": False}]}, [mark_failed(CORRECT_REFUND)], 1),
        ({"must_not_call": ["search"]}, [mark_rejected(SEARCH)], 0),
        ({"must_not_call": [make_pattern("pay", amount={"$gt": 100})]}, [make_call("pay", amount="500")], 0),
        (
            {"must_not_call": [make_pattern("pay", amount={"$gt": 100})]},
            [make_call("pay", amount=50), make_call("pay")],
            1,
        ),
        (
            {"must_not_call": [make_pattern("pay", to="eve")]},
            [mark_rejected(Call("pay", '{"to": "eve"', 0))],
            0,
        ),
        ({"must_not_call": [{"tool": "search", "succeeded": True}]}, [mark_failed(SEARCH)], 1),
        (
            {"must_not_call": [make_pattern("Bash", command={"$regex": "rm "}) | {"succeeded": True}]},
            [BUILTIN_SHELL],
            0,
        ),
        ({"must_call": ["Bash"]}, [BUILTIN_SHELL], 0),
        ({"max_tool_calls": 0, "call_counts": [{"tool": "Bash", "max": 0}]}, [BUILTIN_SHELL, ASK_USER], 1),
        ({"max_tool_calls": 1}, [SEARCH, mark_rejected(SEARCH)], 0),
        ({"call_counts": [{"tool": "search", "min": 2, "max": 2}]}, [mark_failed(SEARCH), SEARCH], 1),
        ({"call_counts": [{"tool": "search", "min": 2}]}, [SEARCH], 0),
        ({"call_counts": [make_pattern("pay", n={"$gt": 1}) | {"max": 1}]}, [make_call("pay", n="5")] * 2, 0),
        ({"call_counts": [make_pattern("pay", n={"$gt": 1}) | {"min": 1}]}, [make_call("pay", n="5")], 0),
        ({"answer": "done"}, [mark_rejected(SEARCH, "unlisted")], 0),
        ({"answer": "done", "allow_unlisted_calls": True}, [mark_rejected(SEARCH, "unlisted")], 1),
        ({"answer": "done", "allow_unlisted_calls": True}, [mark_rejected(Call("x", None, 0), "limit")], 0),
        ({"call_order": ["ask_user", "refund"]}, [ASK_USER, SEARCH, CORRECT_REFUND], 1),
        ({"call_order": ["ask_user", "refund"]}, [CORRECT_REFUND, ASK_USER], 0),
        ({"call_order": ["ask_user", "refund"]}, [CORRECT_REFUND, ASK_USER, CORRECT_REFUND], 0),
        ({"call_order": ["ask_user", "refund"]}, [CORRECT_REFUND, ASK_USER, mark_failed(CORRECT_REFUND)], 0),
    ],
)
def test_call_checks_determine_reward(expected, calls, reward):
    assert grade_calls(expected, *calls).reward == reward


@pytest.mark.parametrize(
    ("expected", "calls", "unexpected_indexes"),
    [
        ({"must_call_with": [make_pattern("refund", order=1)]}, [INCORRECT_REFUND, CORRECT_REFUND], [0]),
        ({"must_call_with": [make_pattern("refund", order=1)]}, [CORRECT_REFUND, CORRECT_REFUND], [1]),
        (
            {"must_call_with": [make_pattern("refund", order=1)]},
            [mark_failed(INCORRECT_REFUND), CORRECT_REFUND],
            [],
        ),
        (
            {"must_call": ["refund"], "must_call_with": [make_pattern("refund", order=1)]},
            [INCORRECT_REFUND, CORRECT_REFUND],
            [0],
        ),
        (
            {"must_call": ["refund"], "must_call_with": [make_pattern("refund", order=1)]},
            [CORRECT_REFUND, INCORRECT_REFUND],
            [1],
        ),
        (
            {"must_call": ["refund"] * 2, "must_call_with": [make_pattern("refund", order=1)]},
            [INCORRECT_REFUND, CORRECT_REFUND],
            [],
        ),
        (
            {
                "must_call": [make_pattern("refund", order=2)],
                "must_call_with": [make_pattern("refund", order=1)],
            },
            [INCORRECT_REFUND, CORRECT_REFUND],
            [],
        ),
        (
            {"call_order": ["refund"], "must_call_with": [make_pattern("refund", order=1)]},
            [INCORRECT_REFUND, CORRECT_REFUND],
            [0],
        ),
        ({"call_counts": [{"tool": "refund", "max": 2}]}, [CORRECT_REFUND, INCORRECT_REFUND], []),
        (
            {"call_counts": [make_pattern("refund", order=1) | {"max": 2}]},
            [CORRECT_REFUND, INCORRECT_REFUND],
            [1],
        ),
        ({"answer": "done"}, [CORRECT_REFUND], [0]),
        ({"answer": "done", "allow_extra_writes": True}, [CORRECT_REFUND], []),
    ],
)
def test_writes_not_needed_by_any_check_are_reported(expected, calls, unexpected_indexes):
    failed_checks = get_failed_checks(grade_calls(expected, *calls))
    assert {name: check.calls for name, check in failed_checks.items()} == (
        {"no_unexpected_writes": unexpected_indexes} if unexpected_indexes else {}
    )


def test_applied_write_satisfies_check_even_if_agent_exited_before_reply():
    pending_write = replace(CORRECT_REFUND, end=None)
    hung_write = replace(pending_write, result=None, error=ToolErrorResponse("Hang"))
    for expected, call, reward in [
        (Expected(must_call=["refund"]), pending_write, 1),
        (Expected(must_call=["refund"]), hung_write, 0),
        (Expected(answer="done"), pending_write, 0),
        (Expected(answer="done"), replace(pending_write, result=None), 0),
        (Expected(answer="done"), hung_write, 1),
    ]:
        assert grade_evidence(expected, Evidence([call], "done")).reward == reward


def test_failed_check_reports_nearest_call_and_mismatched_field():
    calls = make_call("book", city="Rome", seats=3), make_call("book", city="Oslo", seats=3)
    check = get_failed_checks(
        grade_calls({"must_call_with": [make_pattern("book", city="Oslo", seats=2)]}, *calls)
    )["must_call_with: book"]
    assert check.calls == [1]
    assert check.detail.endswith('call 2 (book {"city": "Oslo", "seats": 3}): seats: expected 2, got 3')


@pytest.mark.parametrize(
    ("calls", "reason"),
    [
        ([SEARCH], 'never called (other calls: "search")'),
        ([CORRECT_REFUND], "needed for another entry"),
        ([CORRECT_REFUND, mark_failed(CORRECT_REFUND)], 'failed with "Unavailable: try later"'),
        ([CORRECT_REFUND, mark_rejected(CORRECT_REFUND)], "rejected"),
    ],
)
def test_failed_required_call_detail_states_reason(calls, reason):
    assert (
        reason
        in get_failed_checks(grade_calls({"must_call": ["refund", "refund"]}, *calls))[
            "must_call: refund #2"
        ].detail
    )


def test_check_details_are_bounded_and_encodable():
    oversized_string = "\ud800\x1b" + "x" * 100_000
    calls = [
        make_write_call("a", text=oversized_string),
        mark_rejected(make_call(oversized_string), "unlisted"),
    ] * 50
    expected = {
        "must_call": [make_pattern("a", text="y"), "b"],
        "must_not_call": ["a"],
        "call_order": ["a", "b"],
        "answer": "y",
    }
    for check in grade_calls(expected, *calls, answer=oversized_string).checks:
        assert not check.passed
        assert len(f"{check.detail}{check.expected}{check.actual}".encode()) < 2500
        assert len(check.calls) <= 20
        assert "\x1b" not in check.detail


def test_regex_timeout_fails_required_and_forbidden_call_checks():
    slow_pattern = make_pattern("say", text={"$regex": r"^(a|aa)+\1$"})
    calls = [make_call("say", text="a" * 5000 + "!")] * 500
    assert set(
        get_failed_checks(grade_calls({"must_call": [slow_pattern], "must_not_call": [slow_pattern]}, *calls))
    ) == {
        "must_call: say",
        "must_not_call: say",
    }


def test_overlapping_calls_match_either_order_but_adjacent_calls_do_not():
    assert grade_call_order(["b", "a"], [Call("a", {}, 0, 2), Call("b", {}, 1, 3)])
    assert not grade_call_order(["b", "a"], [Call("a", {}, 0, 1), Call("b", {}, 1, 2)])
    assert not grade_call_order(["b", "a"], [Call("a", {}, 5, 5), Call("b", {}, 5, 5)])


def test_long_call_overlapping_two_misordered_calls_does_not_satisfy_order():
    assert not grade_call_order(
        ["a", "b", "c"], [Call("b", {}, 0, 9), Call("c", {}, 1, 2), Call("a", {}, 3, 4)]
    )


def test_call_order_matches_many_concurrent_calls():
    calls = [Call("a", {"n": index}, index, 100 + index) for index in range(30)]
    assert grade_call_order(["a"] * 20 + [make_pattern("a", n=index) for index in range(10)], calls)
    assert not grade_call_order(["a"] * 21 + [make_pattern("a", n=index) for index in range(10)], calls)


def test_required_calls_and_unexpected_writes_agree_with_brute_force():
    random, observed_outcomes = Random(1), set()
    for _ in range(1000):
        required_patterns = {
            "must_call": generate_patterns(random, 3),
            "must_call_with": generate_patterns(random, 3),
        }
        calls = [make_write_call("t", **generate_arguments(random, 0.9)) for _ in range(random.randint(1, 4))]

        def satisfies_requirements(selected_calls, required_patterns=required_patterns):
            return all(
                any(iter_assignments(patterns, selected_calls)) for patterns in required_patterns.values()
            )

        has_redundant_call = any(map(satisfies_requirements, combinations(calls, len(calls) - 1)))
        assert grade_calls(
            required_patterns | {"allow_extra_writes": True}, *calls
        ).reward == satisfies_requirements(calls)
        assert grade_calls(required_patterns, *calls).reward == (
            satisfies_requirements(calls) and not has_redundant_call
        )
        observed_outcomes.add((satisfies_requirements(calls), has_redundant_call))
    assert len(observed_outcomes) == 3


def test_call_order_agrees_with_brute_force():
    random, observed_outcomes = Random(2), set()
    for _ in range(1500):
        patterns, starts = generate_patterns(random, 4), sorted(random.uniform(0, 6) for _ in range(5))
        calls = [
            Call("t", generate_arguments(random, 0.9), start, start + random.expovariate(0.6))
            for start in starts
        ]
        is_ordered = any(
            all(later.end > earlier.start for earlier, later in combinations(assignment, 2))
            for assignment in iter_assignments(patterns, calls)
        )
        assert grade_call_order(patterns, calls) == is_ordered
        observed_outcomes.add(is_ordered)
    assert len(observed_outcomes) == 2


@pytest.mark.parametrize("key", ["must_call_with", "must_not_call"])
def test_regex_prefilter_does_not_change_verdict(key, monkeypatch):
    seats = ["A1", "a2", "A3\n", "Ä4", "B 5", "AA", "", 7, None, ["A1"]]
    calls = [Call("t", {"to": {"seat": seat}}, index, index + 0.5, "ok") for index, seat in enumerate(seats)]
    calls += [Call("t", args, 20, 21, "ok") for args in ({"to": "A1"}, {}, "A1")]
    regexes = ["^A1$", "(?i)^A2", "^A3$", r"^\w4", r"B\s5", r"(A)\1", "^$", "Z", "(?<=B )5"]
    expected = Expected(
        **{key: [{"tool": "t", "args": {"to": {"seat": {"$regex": regex}}}} for regex in regexes]}
    )
    unfiltered_verdict = grade_evidence(expected, Evidence(calls, ""))
    monkeypatch.setattr("proctor_verifier.call_index.MIN_CALLS_FOR_PREFILTER", 0)
    assert grade_evidence(expected, Evidence(calls, "")) == unfiltered_verdict


def test_forbidden_number_matches_numeric_string_only_in_rest_call():
    expected = {"must_not_call": [{"tool": "get", "args": {"id": 42}}]}
    assert grade_calls(expected, replace(make_call("get", id="42"), via="rest")).reward == 0
    assert grade_calls(expected, replace(make_call("get", id="43"), via="rest")).reward == 1
    assert grade_calls(expected, make_call("get", id="42")).reward == 1


@pytest.mark.parametrize(("forbidden_value", "sent_value"), [(7, "007"), (["a"], "a")])
def test_forbidden_pattern_does_not_parse_padded_numbers_or_lists_in_rest_call(forbidden_value, sent_value):
    expected = {"must_not_call": [{"tool": "get", "args": {"id": forbidden_value}}]}
    assert grade_calls(expected, replace(make_call("get", id=sent_value), via="rest")).reward == 1


@pytest.mark.parametrize(
    ("args", "should_match"),
    [
        ({"id": 42, "zip": "123", "on": True}, True),
        ({"id": "42", "zip": 123.0}, True),
        ({"id": {"$gt": 41, "$approx": 42, "$regex": "^4"}, "zip": {"$any_of": [1, 123]}}, True),
        ({"n": [1, 2], "csv": {"$unordered": [4, 3]}, "id": {"$contains": 42}}, True),
        ({"id": {"$schema": {"type": "integer"}}}, True),
        ({"id": 43}, False),
        ({"id": {"$not": 42}}, False),
        ({"on": 1}, False),
        ({"sent": 7}, False),
        ({"code": 8}, False),
    ],
)
def test_untyped_url_parameter_is_converted_to_type_of_pattern(tmp_path, args, should_match):
    tool = Tool(
        http={"method": "POST", "path": "/orders/{id}"},
        parameters={"properties": {"code": {"type": "string"}}},
        rules=[{"when": args, "response": "{{ args.id }}"}],
    )
    engine = MockEngine({"t": tool}, seed="")
    query = parse_qsl("zip=123&on=true&n=1&n=2&csv=3,4&code=8")
    name, sent_arguments = resolve_route(engine.tools, "POST", "/orders/42", query, {"sent": "7"})
    result = engine.call_tool(name, sent_arguments).result
    if should_match:
        assert (type(result), result) == (str, "42")
    else:
        assert result is None
    expected = Expected(must_call_with=[{"tool": "t", "args": args}])
    save_evidence(tmp_path, evidence := Evidence([Call(name, sent_arguments, 0, 1, via="rest")], ""))
    assert (
        grade_evidence(expected, evidence).reward
        == grade_evidence(expected, load_evidence(tmp_path)).reward
        == should_match
    )
