"""Loading suite files."""

import json

import pytest

from proctor.tasks.loader import load
from tests.support.task_files import MINIMAL_CASE, SUITE_WITH_DEFAULTS


def test_cases_inherit_suite_defaults(write_file):
    first, second = load([write_file("s.yaml", SUITE_WITH_DEFAULTS)])
    assert (first.key, first.line, second.key) == ("desk/1.10", 18, "desk/007")
    assert (first.system, first.now, first.description) == ("Be brief.", "2026-10-12", "")
    assert (first.attempts, first.required_passes, first.thresholds.pass_rate) == (3, 2, 0.5)
    assert first.state == {"orders": {"1": "open"}}
    assert first.expected.answer == ["1.10"]
    assert first.expected.allow_extra_writes and not second.expected.allow_extra_writes
    assert (second.attempts, second.required_passes, second.tags) == (1, 1, ["all", "own"])
    assert (second.agent.timeout_sec, second.agent.env) == (30, {"A": "1", "B": "true"})
    assert second.environment.memory_mb == 512
    assert second.expected.labels == ["yes", "no"]
    assert second.expected.judge_guidance == "Any language.\n\nBe strict."
    assert (second.prompt, [message.content for message in second.messages]) == ("Three", ["One", "Two"])
    search = second.tools["search"]
    assert (search.description, search.response, search.rules) == ("Finds.", "case", [])


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ({"expected": {"must_not_calls": ["x"]}}, "did you mean 'must_not_call'?"),
        ({"tools": {"t": {"rules": [{"wen": {}, "response": 1}]}}}, "did you mean 'when'?"),
        ({"agent": {"timeout": 1}}, "did you mean 'timeout_sec'?"),
        ({"expected": {"answer": "(", "answer_match": "regex"}}, "("),
        ({"tools": {"t": {"parameters": {"type": "objekt"}}}}, "tools.t.parameters"),
        ({"expected": None}, "has no check"),
        ({"expected": {"max_steps": 3}}, "has no check"),
        ({"expected": "x"}, "write a mapping"),
        ({"prompt": " "}, "has no prompt"),
        (
            {"prompt": None, "messages": [{"role": "assistant", "content": "x"}]},
            "last message has role 'assistant'",
        ),
        ({"attempts": 2, "required_passes": 3}, "`required_passes` (3) exceeds `attempts` (2)"),
        ({"state": "absent.json"}, "does not exist"),
        ({"state": "s.yaml"}, "this file itself"),
        *(
            ({"id": case_id}, "not a portable directory name")
            for case_id in ["../x", "..", "", "a\\b", "NUL", "a.", "a\n", "é" * 101]
        ),
        ({"id": "A"}, "duplicate id"),
    ],
)
def test_invalid_case_is_reported_at_its_line(write_file, get_load_error, override, expected_message):
    text = f"cases:\n- {json.dumps(MINIMAL_CASE)}\n- {json.dumps(MINIMAL_CASE | {'id': 'b'} | override)}\n"
    message = get_load_error(write_file("s.yaml", text))
    assert message.startswith("s.yaml:3: ") and expected_message in message and "\n" not in message
