"""Loading test_cases.json."""

from proctor.tasks.loader import load
from tests.support.answers import is_passing_answer


def test_keyword_case_accepts_oracle(write_file, tmp_path):
    write_file(
        "test_cases.json", [{"prompt": "Say it.", "expected_substring": "def", "oracle": {"answer": "def"}}]
    )
    assert load([tmp_path])[0].oracle.answer == "def"


def test_keyword_case_checks_substring_and_length(write_file, tmp_path):
    case = {"id": "fib", "prompt": "Write it.", "expected_substring": "def", "min_length": 5, "max_length": 9}
    write_file("quality/test_cases.json", [case])
    [task] = load([tmp_path])
    assert task.key == "quality/fib"
    answers = {"unDEFined": True, "def": False, "def too long": False, "other": False}
    assert {answer: is_passing_answer(task, answer) for answer in answers} == answers
