import json
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from proctor_mocks.patterns import Pattern
from proctor_mocks.regexes import search_regex
from proctor_mocks.values import compute_diff, is_json_equal

DETERMINISTIC_SETTINGS = settings(max_examples=100, derandomize=True, deadline=None, database=None)
KEYS = st.sampled_from("abc")
JSON_VALUES = st.recursive(
    st.sampled_from([None, True, False, 0, 1, 1.0, 2.5, "1", "a", ""]),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(KEYS, children, max_size=3),
    max_leaves=6,
)
OPERATORS = st.sampled_from(
    [{"$gt": 0}, {"$regex": "a"}, {"$absent": True}, {"$contains": 1}, {"$approx": 1}]
)
PATTERNS = st.recursive(
    JSON_VALUES | OPERATORS,
    lambda children: (
        st.dictionaries(KEYS, children, max_size=2)
        | st.fixed_dictionaries({"$not": children})
        | st.dictionaries(
            st.sampled_from(["$any_of", "$unordered"]), st.lists(children, min_size=1, max_size=2)
        )
    ),
    max_leaves=4,
)


def evaluate_pattern(raw_pattern, value, exact=False):
    """Return whether `value` matches `raw_pattern`, or None if the result is undecided."""
    pessimistic, optimistic = (
        Pattern(raw_pattern).matches(value, exact=exact, if_undecided=if_undecided)
        for if_undecided in (False, True)
    )
    return pessimistic if pessimistic == optimistic else None


@pytest.mark.parametrize(
    ("raw_pattern", "value", "expected"),
    [
        ({"n": 1}, {"n": 1.0}, True),
        ({"n": 1}, {"n": True}, False),
        ({"n": 1}, {"n": "1"}, False),
        ({"n": None}, {}, False),
        ({"n": None}, {"n": None}, True),
        ({"o": {"a": 1}}, {"o": {"a": 1, "b": 2}}, True),
        ([1, 2], [2, 1], False),
        ([1], [1, 2], False),
        ({"$eq": {"$a": [1]}}, {"$a": [1]}, True),
        ({"$eq": {"a": [1]}}, {"a": [True]}, False),
        ({"n": {"$absent": True}}, {"n": None}, False),
        ({"n": {"$absent": False}}, {"n": None}, True),
        ({"$gt": 100}, "500", None),
        ({"$gt": 0}, True, None),
        ({"n": {"$gt": 100}}, {}, False),
        ({"$not": {"$gt": 100}}, "500", None),
        ({"$any_of": [{"$gt": 100}, "500"]}, "500", True),
        ({"a": {"$gt": 100}, "b": 1}, {"a": "500", "b": 2}, False),
        ({"$gte": 1, "$lt": 2}, 2, False),
        ({"$gte": "2026-10-12"}, "2026-10-12T08:00", True),
        ({"$lt": "2026-10-12T12:00Z"}, "2026-10-12T13:00+02:00", True),
        ({"$lt": "2026-10-12"}, "10/13/2026", None),
        ({"$gte": "2026-10-12"}, "2026-10-13T09:00Z", True),
        ({"$gte": "2026-10-12T00:00Z"}, "2026-10-10", False),
        ({"$gte": "2026-10-12"}, "2026-10-12T09:00Z", None),
        ({"$gte": "2026-10-12"}, "0001-01-01T00:00+23:00", False),
        ({"$gte": "2026-10-12"}, "09:00", None),
        ({"$lte": "14:00"}, "09:30", True),
        ({"$regex": "b+"}, "abc", True),
        ({"$regex": "rm"}, ["rm"], None),
        ({"$contains": "b"}, "abc", True),
        ({"$contains": {"a": 1}}, [2, {"a": 1, "b": 2}], True),
        ({"$approx": 0.3}, 0.1 + 0.2, True),
        ({"$approx": {"value": 1.1, "abs": 0.1}}, 1.2, True),
        ({"$approx": {"value": 100, "rel": 0.01}}, 101.5, False),
        ({"$approx": 1}, 10**400, False),
        ({"$unordered": [{"x": 1}, {"x": 1, "y": 2}]}, [{"x": 1, "y": 2}, {"x": 1}], True),
        ({"$unordered": [1, 1]}, [1, 2], False),
        ({"$unordered": [1, {"$gt": 1}]}, ["2", 1], None),
        ({"$schema": {"type": "integer"}}, "1", False),
        ({"n": {"$schema": {}}}, {}, False),
        ({"$schema": {"uniqueItems": True}}, [1, True, "1", [1], [True]], True),
        ({"$schema": {"uniqueItems": True}}, [{"a": 1}, {"a": 1.0}], False),
        ({"$schema": {"pattern": r"^\p{L}+$"}}, "é", True),
        ({"$schema": {"multipleOf": 0.01}}, 19.99, True),
        ({"$schema": {"multipleOf": 0.01}}, 19.999, False),
        ({"$schema": {"multipleOf": 0.5}}, 10**400, True),
    ],
)
def test_pattern_evaluates_to_true_false_or_undecided(raw_pattern, value, expected):
    assert evaluate_pattern(raw_pattern, value) is expected


def test_exact_forbids_unlisted_keys_at_every_depth():
    assert evaluate_pattern({}, {}, exact=True) and not evaluate_pattern({}, {"a": 1}, exact=True)
    assert not evaluate_pattern({"a": [{"$any_of": [{"b": 1}]}]}, {"a": [{"b": 1, "c": 2}]}, exact=True)
    assert not evaluate_pattern({"$not": {"b": 1}}, {"b": 1, "c": 2}, exact=True)


def test_list_mismatches_names_each_field_and_bounds_its_output():
    pattern = Pattern({"query": "a", "items": [{"n": {"$gt": 1}}], "gone": None})
    assert pattern.list_mismatches({"query": "b", "items": [{"n": "5"}], "x": 1}, exact=True) == [
        'query: expected "a", got "b"',
        'items[0].n: expected {"$gt": 1}, got "5", which cannot be compared',
        "gone: expected null, got no value",
        "x: not expected, got 1",
    ]
    oversized_value = {f"{index}" * 500: "x" * 10_000 for index in range(100)}
    assert len("".join(Pattern({}).list_mismatches(oversized_value, exact=True))) < 3000


@pytest.mark.parametrize(
    ("raw_pattern", "message"),
    [
        ({"a": {"$regx": "a"}}, r"did you mean \$regex"),
        ({"$gt": 1, "a": 1}, "not both"),
        ({"$gt": "many"}, "a number"),
        ({"$regex": "("}, "is invalid"),
        ({"$any_of": []}, "one or more"),
        ({"$approx": {"value": 1, "tol": 2}}, "abs, rel"),
        ({"$schema": {"type": "text"}}, "invalid at type"),
        ({"$schema": {"items": {"pattern": "("}}}, "is invalid"),
        ({"$schema": {"$ref": "other.json"}}, "Remote schemas are not fetched"),
        (
            {"$schema": {"$ref": "#/components/a", "components": {"a": {"$ref": "#/b"}}}},
            "cannot resolve the reference '#/b'",
        ),
        ({1: 2}, "quotes"),
        (float("nan"), "not a JSON value"),
    ],
)
def test_invalid_pattern_raises_at_load_time(raw_pattern, message):
    with pytest.raises(ValueError, match=message):
        TypeAdapter(Pattern).validate_python(raw_pattern)


def test_pattern_round_trips_as_pydantic_field_type():
    adapter, raw_pattern = TypeAdapter(list[Pattern]), [{"a": {"$regex": "x"}}, None]
    patterns = adapter.validate_python(raw_pattern)
    assert json.loads(adapter.dump_json(patterns)) == raw_pattern
    assert pickle.loads(pickle.dumps(patterns)) == patterns
    assert adapter.json_schema()["type"] == "array"


@pytest.mark.parametrize("letter", "aé")
def test_regex_with_catastrophic_backtracking_returns_correct_result(letter):
    regex, string = r"^(\w|\w\w)+$", letter * 100_000
    assert (search_regex(regex, string + "!"), search_regex(regex, string)) == (False, True)
    recursive_schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "pattern": regex,
        "items": {"$ref": "#"},
    }
    assert evaluate_pattern({"$schema": recursive_schema}, [string + "!"]) is False
    key_schema = {"patternProperties": {regex: {}}, "additionalProperties": False}
    assert evaluate_pattern({"$schema": key_schema}, {string + "!": 1}) is False


def test_backtracking_regex_is_undecided_after_shared_time_limit():
    assert search_regex(r"(a)\1(?!b)", "aac") is True
    assert evaluate_pattern({"$contains": {"$regex": r"^(?=a)(a|aa)+$"}}, ["a" * 80 + "!"] * 5000) is None


def test_schema_validates_long_list_and_is_undecided_above_size_limit():
    assert (
        evaluate_pattern({"$schema": {"uniqueItems": True}}, [{"n": index} for index in range(30_000)])
        is True
    )
    assert evaluate_pattern({"$schema": {"items": {"type": "integer"}}}, [0] * 1_000_000) is None


@DETERMINISTIC_SETTINGS
@given(JSON_VALUES, JSON_VALUES)
def test_exact_literal_pattern_agrees_with_json_equality_and_diff(left, right):
    assert evaluate_pattern(left, json.loads(json.dumps(left)), exact=True)
    is_equal = json.dumps(json.loads(json.dumps(left), parse_int=float), sort_keys=True) == json.dumps(
        json.loads(json.dumps(right), parse_int=float), sort_keys=True
    )
    assert (
        is_json_equal(left, right)
        == evaluate_pattern(left, right, exact=True)
        == (not compute_diff(left, right))
        == is_equal
    )


@DETERMINISTIC_SETTINGS
@given(PATTERNS, JSON_VALUES, st.booleans())
def test_operators_satisfy_algebraic_identities(raw_pattern, value, exact):
    result = evaluate_pattern(raw_pattern, value)
    assert evaluate_pattern({"$not": raw_pattern}, value) is (None if result is None else not result)
    assert (
        evaluate_pattern({"$any_of": [raw_pattern, raw_pattern]}, value)
        is result
        is evaluate_pattern({"$unordered": [raw_pattern]}, [value])
    )
    assert bool(evaluate_pattern(raw_pattern, value, exact)) == (
        not Pattern(raw_pattern).list_mismatches(value, exact=exact)
    )
    assert result or not evaluate_pattern(raw_pattern, value, exact=True)
