"""Searching a directory for tasks."""

import pytest

from proctor.tasks.loader import load
from tests.support.task_files import MINIMAL_CASE


def test_directory_search_ignores_non_suite_files(write_file, get_load_error, tmp_path):
    suite = {"cases": [MINIMAL_CASE]}
    for name in (".git/s.json", "out/s.json", "node_modules/s.json"):
        write_file(name, suite)
    write_file("out/run.json", {"started_at": "2026-10-12"})
    write_file("agent.yaml", "command: ./run\nprompt: Be good.")
    write_file("chart.yaml", "{{ not: yaml")
    write_file("covid.json", {"cases": 12, "deaths": 0})
    write_file("vectors.json", {"cases": [{"input": 1, "expected": 2}]})
    write_file("baseline.json", {"run_id": "r", "cases": [{"id": "a", "checks": []}]})
    write_file("log.jsonl", [{"prompt": "x"}])
    (tmp_path / "loop").symlink_to(tmp_path)
    assert "found no tasks" in get_load_error(tmp_path)
    write_file("a/desk.json", {"cases": [{"id": 1, "messages": ["My order is late"]}]})
    write_file("a/suite.json", suite | {"state": "desk.json"})
    assert [task.key for task in load([tmp_path])] == ["a/a"]


@pytest.mark.parametrize(
    "text",
    [
        "cases:\n- id: a\n prompt: x",
        "id: s\ncases:",
        "csaes:\n- {id: a, prompt: x, expected: {answer: x}}",
        "cases:\n  a: {prompt: x}",
        "cases:\n- {id: a, promt: x, expected: {answer: x}}",
        "- {id: a, prompt: x, expected: {answer: x}}",
        "cases:\n- {id: a, prompt: x, expected: {answer: x}}".encode("utf-16"),
    ],
)
def test_directory_search_reports_invalid_suite(write_file, get_load_error, tmp_path, text):
    write_file("good.json", {"cases": [MINIMAL_CASE]})
    write_file("deep/bad.yml", text)
    assert get_load_error(tmp_path).startswith("deep/bad.yml:")
