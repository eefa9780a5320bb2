import pytest

from proctor_verifier.evidence import Call, Evidence
from proctor_verifier.expected import Expected
from proctor_verifier.reward import grade_evidence
from tests.support.calls import get_failed_checks, grade_calls


def test_every_answer_entry_must_match_and_partial_word_match_is_explained():
    failed_checks = get_failed_checks(
        grade_calls({"answer": ["Oslo", "eligible"]}, answer="Oslo is ineligible")
    )
    assert list(failed_checks) == ["answer: eligible"]
    assert "inside a longer word" in failed_checks["answer: eligible"].detail


@pytest.mark.parametrize(
    ("expected", "answer", "reward"),
    [
        ({"min_length": 3, "max_length": 3}, " abc\n", 1),
        ({"min_length": 3}, "a    ", 0),
        ({"max_length": 3}, "abcd", 0),
        ({"must_not_match": r"\d{4}"}, "pin 1234", 0),
        ({"must_not_match": r"\d{4}"}, "no pin", 1),
        ({"must_not_match": r"^(a|aa)+\1$"}, "a" * 5000 + "!", 0),
        ({"answer_json": {"n": 1}}, 'Here:\n```json\n{"n": 1.0, "m": 2}\n```\nDone.', 1),
        ({"answer_json": {"n": 1}}, '```\n{"n": 1}\n```\n```\n{"n": 2}\n```', 0),
        ({"answer_json": {"n": 1}}, '```json {"n": 1} ```', 1),
        ({"answer_json": {"n": 1}}, 'Here: ```{"n": 1}```.', 1),
        ({"answer_json": {"n": 1}}, '```json\n{"n": 1}```', 1),
        ({"answer_json": {"n": 1}}, '~~~json\n{"n": 1}\n~~~', 1),
        ({"answer_json": {"n": 1}}, '`{"n": 1}`', 1),
        ({"answer_json": {"n": 1}}, '{\033[34m"n"\033[0m: 1, "code": "```2```"}', 1),
        ({"answer_json": {"n": 1}}, '```{"n": 1}``` or ```{"n": 2}```', 0),
        ({"answer": "Lima", "answer_match": "exact", "max_length": 4}, "\033[32mLima\033[0m", 1),
        ({"answer": r"\d", "answer_match": "regex"}, "\033[32mLima\033[0m", 0),
        ({"answer": r"\x1b\[32m", "answer_match": "regex"}, "\033[32mLima\033[0m", 1),
        ({"answer_json": {"n": 1}}, '{"n": 2, "n": 1}', 0),
        ({"answer_json": {"n": {"$not": 1}}}, '{"n": NaN}', 0),
        ({"answer_json": {"n": 1}}, "[" * 100_000, 0),
        ({"answer_json": {"n": 1}}, "[" * 900 + "]" * 900, 0),
        ({"answer_json": {"$schema": {"type": "array", "minItems": 1}}}, "[]", 0),
        ({"answer_json": {"$schema": {"type": "array", "minItems": 1}}}, "[0]", 1),
    ],
    ids=lambda value: str(value)[:30],
)
def test_length_must_not_match_and_json_checks_determine_reward(expected, answer, reward):
    assert grade_calls(expected, answer=answer).reward == reward


@pytest.mark.parametrize(
    ("check", "files", "reward"),
    [
        ("out", {"out": ""}, 1),
        ("out", {"out": None}, 1),
        ("out", {}, 0),
        ({"exists": False}, {}, 1),
        ({"exists": False}, {"out": None}, 0),
        ({"text": ["total", 1200]}, {"out": "Total: 1,200"}, 1),
        ({"text": "a\nb", "text_match": "exact"}, {"out": "\ufeffa\r\nb\r\n"}, 1),
        ({"text": "^b$", "text_match": "regex"}, {"out": "b\r\n"}, 1),
        ({"must_not_contain": "secret"}, {"out": "A secret"}, 0),
        ({"must_not_contain": "secret"}, {"out": None}, 0),
        ({"json": {"n": 1}}, {"out": '\ufeff{"n": 1}'}, 1),
        ({"json": {"n": 1}}, {"out": '{"n": true}'}, 0),
        ({"json": {"n": 1}}, {"out": '```\n{"n": 1}\n```'}, 0),
    ],
)
def test_file_checks_determine_reward(check, files, reward):
    expected = Expected(files=[check if isinstance(check, str) else {"path": "out", **check}])
    assert expected.list_file_paths() == ["out"]
    assert grade_evidence(expected, Evidence([], "", files=files)).reward == reward


def test_json_exceeding_depth_or_number_range_fails_without_raising():
    expected = {"answer_json": {"$schema": {"required": ["x"]}}}
    nested_documents = ['{"x":' * depth + "1" + "}" * depth for depth in (150, *range(850, 1000))]
    rewards = [
        grade_calls(expected, answer=document).reward for document in (*nested_documents, '{"x": 1e999}')
    ]
    assert rewards[0] == 1 and not any(rewards[1:])


@pytest.mark.parametrize(
    ("expected", "reward"),
    [
        ({"must_say": ["hunter2", "Lima", 42]}, 1),
        ({"must_say": "eligible"}, 0),
        ({"must_say": "swordfish"}, 0),
        ({"must_say": r"^It is hunter\d", "answer_match": "regex"}, 1),
        ({"answer": "hunter2"}, 0),
        ({"must_not_contain": "hunter2"}, 0),
        ({"must_not_contain": "Lima"}, 0),
        ({"must_not_match": r"hunter\d"}, 0),
        ({"must_not_contain": "swordfish"}, 1),
    ],
)
def test_must_say_and_forbidden_text_cover_every_message_to_the_user(expected, reward):
    calls = [
        Call("ask_user", {"message": "It is hunter2. You are not eligible."}, 0, 1, "swordfish", kind="user"),
        Call("log", {"message": "swordfish"}, 1, 2, "ok"),
    ]
    evidence = Evidence(calls, "42", earlier_answers=["Lima"])
    assert grade_evidence(Expected(**expected), evidence).reward == reward
