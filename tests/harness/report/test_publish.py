"""The published files of a run, and the escaping of untrusted strings in Markdown and the terminal."""

import csv
import json
import re

from markdown_it import MarkdownIt

from proctor import Run
from proctor.report.markdown import render_markdown
from proctor.report.publish import EXPORT_FORMATS
from proctor_verifier.evidence import Check
from tests.support.run_builders import CONTROL_CHARACTER_PATTERN, UNTRUSTED_STRINGS


def test_markdown_flags_unfinished_run(build_run):
    run = build_run({"a": "P"})
    assert "The run" not in render_markdown(run)
    run.record.finished_at = None
    assert "**The run has not finished.**" in render_markdown(run)


def test_markdown_escapes_untrusted_strings(run_with_untrusted_strings):
    content = render_markdown(run_with_untrusted_strings)
    tokens = MarkdownIt("commonmark").enable("table").parse(content)
    inline_tokens = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline_tokens} == {"text", "code_inline", "strong_open", "strong_close"}
    assert not re.search(
        "@team|img|Heading|invalid", "".join(token.content for token in inline_tokens if token.type == "text")
    )
    assert any("<img src=x onerror=alert(1)>" in child.content for child in inline_tokens)
    html_blocks = [token.content.strip() for token in tokens if token.type == "html_block"]
    assert html_blocks == ["<details><summary>Breakdown</summary>", "</details>"]
    assert not CONTROL_CHARACTER_PATTERN.search(content)


def test_markdown_is_truncated_to_comment_size_limit(build_run):
    tasks = {f"t{index}": "F" for index in range(30)}
    result_fields = {
        name: {"checks": [Check(str(index), False, "語" * 900) for index in range(5)]} for name in tasks
    }
    content = render_markdown(build_run(tasks, result_fields=result_fields, agents=["a", "b", "c"]))
    assert len(content.encode()) < 65_536 and "and 10 more" in content
    assert all(line.count("`") % 2 == 0 for line in content.split("\n"))


def test_terminal_output_escapes_untrusted_strings(write_answer_suite, run_without_sandbox, run_main):
    content = " ".join(UNTRUSTED_STRINGS)
    oracle = {"answer": content, "calls": [{"tool": "t", "args": {content: content}}]}
    write_answer_suite(
        {"a": ""},
        case_fields={"a": {"oracle": oracle, "tags": [content], "prompt": content}},
        tools={"t": {"error": content}},
    )
    outputs = [run_without_sandbox("s.json", "--out", "r")[1], run_main("results", "r", "a", "-v")[1]]
    assert r"\x1b[2J" in outputs[1] and "forged" in outputs[1]
    for output in outputs:
        assert not CONTROL_CHARACTER_PATTERN.search(output)
        assert not re.search(r"(?m)^\s*::|##vso\[|##\[", output)


def test_run_writes_every_export_format(write_answer_suite, run_without_sandbox, run_main, tmp_path):
    write_answer_suite({"a": "yes", "b": "no"})
    assert run_without_sandbox("s.json", "--attempts", 2, "--out", "r")[0] == 1
    rows = list(csv.DictReader((tmp_path / "r/results.csv").read_text().splitlines()))
    assert [(row["task"], row["attempt"], row["reward"]) for row in rows] == [
        ("a", "1", "1.0"),
        ("a", "2", "1.0"),
        ("b", "1", "0.0"),
        ("b", "2", "0.0"),
    ]
    summary = json.loads((tmp_path / "r/summary.json").read_text())
    assert (summary["exit_code"], summary["agents"][0]["rates"]["pass_rate"]) == (1, 0.5)
    assert (tmp_path / "r/report.html").stat().st_size
    for format_name, (name, _) in EXPORT_FORMATS.items():
        assert run_main("results", "r", "--format", format_name) == (0, (tmp_path / "r" / name).read_text())


def test_report_failure_preserves_results_and_other_exports(
    write_answer_suite, run_without_sandbox, tmp_path, monkeypatch
):
    monkeypatch.setattr("proctor.report.html.render.write_html_report", lambda run: 1 / 0)
    write_answer_suite({"a": "yes"})
    exit_code, output = run_without_sandbox("s.json", "--out", "r")
    assert exit_code == 0 and "Cannot write r/report.html" in output
    assert Run.open(tmp_path / "r").results[0].reward == 1 and (tmp_path / "r/junit.xml").exists()
