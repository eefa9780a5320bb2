"""A suspended harness or a starved CPU does not cost a correct agent its reward, nor save an incorrect one."""

import os
import signal
import time

from tests.support.isolated_hosts import (
    PROCTOR_COMMAND,
    list_trials_in_progress,
    load_trials,
    run_in_background,
    wait_for_exit,
    wait_until,
)
from tests.support.script_tasks import (
    EXPECT_DONE_FILES,
    FAILED,
    PASSED,
    RUN_PROMPT_COMMAND,
    assert_outcomes,
    build_mock_files,
    build_python_command,
)


def test_timeout_during_sigstop_is_retried(write_script_tasks, any_sandbox, tmp_path):
    scripts = {"correct": "tool ping >&2; sleep 1; tool ping >&2; echo done", "hangs": "tool ping; sleep 600"}
    files = EXPECT_DONE_FILES | build_mock_files(ping={"response": 1})
    suite = write_script_tasks(scripts, files, agent={"timeout_sec": 3})
    command = [*PROCTOR_COMMAND, "run", suite, "--agent-cmd", RUN_PROMPT_COMMAND, "--sandbox", any_sandbox]
    with run_in_background(*command, "--out", tmp_path / "out") as process:
        wait_until(lambda: "correct" in list_trials_in_progress(tmp_path / "out"))
        process.send_signal(signal.SIGSTOP)
        time.sleep(4)
        process.send_signal(signal.SIGCONT)
        wait_for_exit(process, 1)
    assert_outcomes(load_trials(tmp_path / "out"), FAILED, correct=PASSED)


def test_waiting_for_a_cpu_does_not_count_towards_the_timeout(run_scripts, any_sandbox):
    pin_command = f"taskset -pc {min(os.sched_getaffinity(0))} $$ >&2\n"
    work = build_python_command("import time", "while time.process_time() < 0.4: pass", "print('done')")
    correct_scripts = {f"correct-{index}": work for index in range(3)}
    scripts = correct_scripts | {
        "burns": "for n in $(seq 12); do while :; do :; done & done; wait",
        "hangs": "sleep 600",
    }
    scripts = {name: pin_command + script for name, script in scripts.items()}
    trials = run_scripts(any_sandbox, scripts, options={"jobs": len(scripts)}, agent={"timeout_sec": 1})
    assert_outcomes(trials, FAILED, **dict.fromkeys(correct_scripts, PASSED))
    for name in "burns", "hangs":
        assert "timed out" in trials[name].result.reason
