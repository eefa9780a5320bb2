import jsonschema
import pytest
from pydantic import ValidationError

from proctor_verifier.expected import Expected


@pytest.mark.parametrize(
    ("fields", "is_empty"),
    [
        (
            {"allow_extra_writes": True, "labels": ["a"], "max_steps": 3, "min_length": 0, "answer": None},
            True,
        ),
        ({"judge": [{"id": "a", "criterion": "Polite.", "optional": True}]}, True),
        ({"judge": [{"id": "a", "type": "faithfulness", "min_score": 0}]}, True),
        ({"max_tool_calls": 0}, False),
        ({"answer": 0}, False),
        ({"answer_json": False}, False),
        ({"rubric": "Polite."}, False),
    ],
)
def test_is_empty_only_if_no_check_always_runs_and_can_fail(fields, is_empty):
    assert Expected(**fields).is_empty() is is_empty


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"must_not_calls": ["a"]}, "must_not_calls"),
        ({"answer": " "}, "is empty"),
        ({"answer": "(", "answer_match": "regex"}, "is invalid"),
        ({"must_not_match": "("}, "is invalid"),
        ({"answer": ["a", "b"], "answer_match": "exact"}, "use a single entry"),
        ({"answer": "c", "answer_match": "label", "labels": ["a", "b"]}, "not among"),
        ({"must_call": [{"tool": "a", "exact": True}]}, "requires `args`"),
        ({"must_call": [{"tool": "a", "args": [1]}]}, "argument names"),
        ({"call_counts": ["a"]}, "requires `min`"),
        ({"call_counts": [{"tool": "a", "min": 2, "max": 1}]}, "is greater than"),
        ({"min_length": 2, "max_length": 1}, "is greater than"),
        ({"files": [{"path": "a", "exists": False, "text": "x"}]}, "no content to check"),
        ({"may_change": "/a"}, "is not set"),
        ({"may_change": "a", "nothing_else_changed": True}, "start with /"),
        ({"judge": [{"id": "a"}]}, "requires `criterion`"),
        ({"judge": [{"id": "a", "type": "answer_correctness"}]}, "requires `expected`"),
        ({"judge": [{"id": "a", "criterion": "x"}] * 2}, "ids must be unique"),
    ],
)
def test_invalid_check_raises_validation_error(fields, message):
    with pytest.raises(ValidationError, match=message):
        Expected(**fields)


def test_json_schema_accepts_shorthand_forms():
    shorthand = {"answer": 5, "labels": ["a", 1], "must_call": ["a", {"tool": "b"}], "files": ["out"]}
    is_valid = jsonschema.Draft202012Validator(Expected.model_json_schema()).is_valid
    assert is_valid(shorthand)
    assert not is_valid({"call_counts": ["a"]})
