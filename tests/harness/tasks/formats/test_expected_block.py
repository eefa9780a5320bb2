"""The checks of a case, with those that it inherits."""

from proctor.tasks.loader import load
from proctor_verifier.evidence import Evidence
from proctor_verifier.reward import grade_evidence


def test_cases_inherit_suite_checks(write_file, get_load_error):
    text = """
        expected: {answer: 1.10, max_tool_calls: 2}
        cases:
          - {id: a, prompt: p}
          - {id: b, prompt: p, expected: {max_tool_calls: 5}}
        """
    first, second = (task.expected for task in load([write_file("s.yaml", text)]))
    assert (first.max_tool_calls, second.max_tool_calls) == (2, 5)
    assert first.answer == second.answer and "1.10" in first.answer
    message = get_load_error(write_file("s.yaml", text.replace("answer", "anser")))
    assert message == "s.yaml:1: unknown key 'anser'; did you mean 'answer'?"


def test_unquoted_decimal_answer_is_compared_numerically(write_file):
    [task] = load([write_file("s.yaml", "id: s\ncases: [{id: a, prompt: Hi, expected: {answer: 79.9}}]")])
    assert grade_evidence(task.expected, Evidence([], "I refunded 79.90.")).reward == 1
    assert grade_evidence(task.expected, Evidence([], "I refunded 79.95.")).reward == 0
