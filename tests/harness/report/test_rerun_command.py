"""The rerun command reproduces a trial."""

import shlex

from proctor import Run
from proctor.report.rerun_command import build_rerun_command
from proctor.results.store import load_evidence


def test_rerun_command_reproduces_injected_faults_of_one_trial(
    write_answer_suite, run_without_sandbox, run_main
):
    tools = {"t": {"response": 1, "error_rate": 0.5}}
    oracle = {"calls": [{"tool": "t"}] * 24, "answer": "yes"}
    write_answer_suite(
        {"it's [a]": "", "b": "yes"}, case_fields={"it's [a]": {"oracle": oracle}}, tools=tools, attempts=3
    )
    run_without_sandbox("s.json", "--out", "r")
    run = Run.open("r")
    arguments = shlex.split(build_rerun_command(run.record, "oracle", run.record.tasks[0], 2))
    assert run_main(*arguments[1:], "--out", "again")[0] == 0
    repeated_run = Run.open("again")

    def list_call_failures(stored_run):
        trials = [trial for trial in stored_run.results if trial.task != "b"]
        return [
            [call.failed for call in load_evidence(stored_run.folder / result.folder).calls]
            for result in trials
        ]

    assert len(repeated_run.results) == 1
    original_failures = list_call_failures(run)
    assert list_call_failures(repeated_run) == [original_failures[1]]
    assert original_failures[1] != original_failures[0]
