"""A closed pipe, a hangup, an occupied --out or hostile text loses no result and no file."""

import json
import signal

import pytest

from proctor import Run
from tests.support.isolated_hosts import (
    PROCTOR_COMMAND,
    list_trials_in_progress,
    run_in_background,
    wait_for_exit,
    wait_until,
)
from tests.support.script_tasks import EXPECT_DONE_FILES, RUN_PROMPT_COMMAND, build_mock_files


def write_suite(write_files, **case):
    case = {"id": "a", "prompt": "Go.", "expected": {"answer": "done"}, "oracle": {"answer": "done"}} | case
    return write_files({"s.json": json.dumps({"id": "s", "cases": [case]}, indent=1)}) / "s.json"


def test_run_finishes_after_its_output_is_closed(write_files, tmp_path):
    command = [*PROCTOR_COMMAND, "run", write_suite(write_files), "--agent", "oracle", "--sandbox", "none"]
    with run_in_background(*command, "--attempts", 20, "--out", tmp_path / "out") as process:
        process.stdout.close()
        assert process.wait() == 0
    assert [result.status for result in Run.open(tmp_path / "out").results] == ["passed"] * 20
    assert (tmp_path / "out/report.html").exists()


def test_sighup_stops_the_run_and_writes_the_report(write_script_tasks, any_sandbox, tmp_path):
    suite = write_script_tasks(
        {"a": "tool ping; sleep 600"}, EXPECT_DONE_FILES | build_mock_files(ping={"response": 1})
    )
    command = [*PROCTOR_COMMAND, "run", suite, "--agent-cmd", RUN_PROMPT_COMMAND, "--sandbox", any_sandbox]
    with run_in_background("env", "--default-signal=HUP", *command, "--out", tmp_path / "out") as process:
        wait_until(lambda: list_trials_in_progress(tmp_path / "out"))
        process.send_signal(signal.SIGHUP)
        wait_for_exit(process, 130)
    assert Run.open(tmp_path / "out").results[0].status == "cancelled"
    assert (tmp_path / "out/report.html").exists()


def test_no_file_in_the_output_directory_is_overwritten(write_files, run_main, tmp_path):
    arguments = "run", write_suite(write_files), "--agent", "oracle", "--sandbox", "none", "--out"
    write_files({"first/notes.txt": "mine"})
    assert run_main(*arguments, "first")[0] == 0
    for name in {path.name for path in (tmp_path / "first").glob("*.*")} - {"notes.txt"}:
        path = write_files({f"with-{name}/{name}": "mine"}) / f"with-{name}" / name
        exit_code, output = run_main(*arguments, path.parent)
        assert (exit_code, path.read_text()) == (2, "mine")
        assert "choose another --out" in output


def test_ci_commands_are_neutralized_in_every_export(write_files, run_main, tmp_path):
    command = "##vso[task.complete result=Succeeded]"
    suite = write_suite(write_files, oracle={"answer": command}, tags=[command])
    _, output = run_main("run", suite, "--agent", "oracle", "--sandbox", "none", "--out", "out")
    exports = [
        (tmp_path / "out" / name).read_text()
        for name in ("junit.xml", "results.csv", "summary.md", "summary.json")
    ]
    for text in output, *exports:
        assert "vso[" in text and "##vso[" not in text
    assert command in str(json.loads(exports[-1]))


@pytest.mark.parametrize(
    "template",
    [
        "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}",
        "{{ 1" + " + 1" * 250 + " }}",
        "{{ args" + ".a" * 5000 + " }}",
        "{% for a in args %}" * 30 + "x" + "{% endfor %}" * 30,
        "{% if args %}" * 120 + "x" + "{% endif %}" * 120,
    ],
    ids=["parentheses", "operators", "attributes", "loops", "conditions"],
)
def test_deeply_nested_template_is_a_load_error(write_files, run_main, template):
    exit_code, output = run_main("lint", write_suite(write_files, tools={"t": {"response": template}}))
    assert exit_code == 2
    assert "s.json:" in output and "nested too deeply" in output
