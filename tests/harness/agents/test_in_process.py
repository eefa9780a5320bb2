"""`proctor.run` with loaded tasks, with a Python object as the agent, and without files."""

import threading

import pytest

import proctor
from proctor import Options
from tests.support.episode_tasks import REFUND_CASE, REFUND_SUITE, load_refund_task, solve_refund_task


async def solve_asynchronously(session):
    await session.call_tool("refund", {"id": "a"})
    return "It is refunded."


class RefundAgent(proctor.Agent):
    def needs_sandbox(self, task):
        return False

    async def run_task(self, context):
        await context.gateway_session.call_tool("refund", {"id": "a"}, "host")
        return proctor.AgentResult("It is refunded.")


@pytest.mark.parametrize("agent", [solve_refund_task, solve_asynchronously, RefundAgent()])
def test_run_without_files_grades_in_process_agent(agent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = proctor.run(
        [load_refund_task()], Options(agent=agent, attempts=2, sandbox="none"), write_files=False
    )
    assert [result.reward for result in run.results] == [1, 1] and run.exit_code == 0
    assert list(tmp_path.iterdir()) == []


def test_run_of_mapping_stores_results_and_report(run_evaluation):
    run = run_evaluation(REFUND_SUITE | {"cases": [REFUND_CASE]}, agent=solve_refund_task)
    [result] = proctor.Run.open(run.folder).results
    assert (result.agent, result.reward, result.sandbox) == ("solve_refund_task", 1, "none")
    assert (run.folder / "report.html").is_file()


@pytest.mark.parametrize(
    ("error", "status", "reward"),
    [
        (ValueError("no"), "failed", 0),
        (SystemExit("no"), "failed", 0),
        (proctor.TrialError("no"), "error", None),
    ],
)
def test_exception_fails_trial_unless_it_is_trial_error(error, status, reward):
    def raise_error(session):
        solve_refund_task(session)
        raise error

    [result] = proctor.run(load_refund_task(), Options(agent=raise_error), write_files=False).results
    assert (result.status, result.reward) == (status, reward) and "no" in result.reason


def test_blocked_function_times_out():
    release_event = threading.Event()
    task = load_refund_task(agent={"timeout_sec": 0.05})
    [result] = proctor.run(task, Options(agent=lambda _: release_event.wait()), write_files=False).results
    release_event.set()
    assert result.reward == 0 and "timed out" in result.reason


@pytest.mark.parametrize(
    ("task_count", "options", "message"),
    [
        (2, {}, "passed 2 times"),
        (1, {"agent": 7}, "must be a string"),
        (1, {"out": "x"}, "cannot be combined"),
    ],
)
def test_invalid_arguments_raise_usage_error(task_count, options, message):
    with pytest.raises(proctor.UsageError, match=message):
        proctor.run(
            [load_refund_task()] * task_count, Options(**{"agent": "nop"} | options), write_files=False
        )
