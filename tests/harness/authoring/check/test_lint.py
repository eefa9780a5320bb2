import re

import pytest

from proctor import Options
from proctor.authoring.check.commands import lint_paths
from proctor.authoring.check.report import compute_exit_code
from tests.support.check_fixtures import GRADE_BY_STATUS, WRITE_REWARD_1

SUITE_TEMPLATE = """
    {top}
    cases:
      - id: a
        prompt: One?
        expected: {{answer: this or that}}
        {inside}
      {above}
      - id: b
        prompt: Two?
        expected: {{answer: this or that}} {beside}
      - {{id: c, prompt: Three?, expected: {{answer: this or that}}}}
"""


@pytest.mark.parametrize(
    ("position", "reported_ids"), [("top", ""), ("inside", "bc"), ("above", "ac"), ("beside", "ac")]
)
def test_ignore_comment_applies_to_its_case_or_whole_file(write_files, position, reported_ids):
    comments = dict.fromkeys(("top", "inside", "above", "beside"), "")
    comments[position] = "# proctor: ignore max-steps, answer-or (intentional)"
    directory = write_files({"s.yaml": SUITE_TEMPLATE.format(**comments)})
    reports = lint_paths([directory / "s.yaml"], Options())
    assert [report.task.id for report in reports if report.findings] == list(reported_ids)
    assert compute_exit_code(reports, strict=True) == bool(reported_ids)


def test_metadata_ignores_rule_and_reports_unknown_rule(write_json_suite, run_lint):
    case = {"expected": {"answer": "a or b"}, "metadata": {"proctor_ignore": ["answer-or", "answer-ro"]}}
    assert run_lint(write_json_suite(case)) == ["unknown-rule advice"]


def test_lint_command_accepts_bom_and_crlf_and_escapes_control_characters(write_files, run_cli):
    script = f"\ufeff#!/bin/bash\r\npip install \x1b[2J\r\npytest | tee log\r\n{GRADE_BY_STATUS}\r\n".encode()
    test_source = "assert 1  # proctor: ignore bare-assert"
    write_files({"t/task.md": "Do it.", "t/verifier/test.sh": script, "t/verifier/test_a.py": test_source})
    process = run_cli("lint", "t")
    assert re.findall(r"(?m)^\S+ \w+ \[.*\]", process.stdout) == [
        "t/verifier/test.sh:4: error [lost-status]",
        "t/verifier/test.sh:2: advice [verify-download]",
    ]
    assert process.returncode == 1 and "\x1b" not in process.stdout
    assert run_cli("lint", "t", "--ignore", "lost-status,verify-download", "--strict").returncode == 0
    assert "did you mean lost-status" in run_cli("lint", "t", "--ignore", "lost-state").stderr


def test_step_reward_written_by_shared_helper_is_accepted(write_files, run_lint):
    files = {
        "t/task.toml": '[[steps]]\nname = "one"',
        "t/environment/Dockerfile": "FROM debian",
        "t/tests/helpers.sh": f"win() {{ {WRITE_REWARD_1}; }}",
        "t/steps/one/instruction.md": "Do it.",
        "t/steps/one/tests/test.sh": "source /tests/helpers.sh\nwin",
    }
    assert run_lint(write_files(files) / "t") == []


def test_private_file_embedded_in_prompt_is_reported(write_files, run_lint):
    solution = "sort -u names.txt | head -3 > top.txt"
    files = {"t/task.md": f"Find the top.\n\n    {solution}", "t/oracle/solve.sh": solution}
    assert run_lint(write_files(files | {"t/verifier/expected.yaml": "files: [top.txt]"})) == [
        "leaked-file error"
    ]
