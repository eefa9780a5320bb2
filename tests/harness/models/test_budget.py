"""Cost limits for a run and for a month."""

import asyncio
import sqlite3
import subprocess
import sys
from collections import Counter

import pytest

from proctor import Options, UsageError
from proctor.models.budget import LEDGER_FILE_NAME
from proctor.models.pool import ProviderPool
from tests.support.gateway_agents import (
    HELLO_MESSAGES,
    PATH_BY_PROTOCOL,
    assert_passed,
    get_outcome,
    make_abandoning_agent,
    read_span_attributes,
    request_reply,
)
from tests.support.scripted_model import ScriptedReply

ONE_DOLLAR_REPLY = ScriptedReply("done", usage=(1, 1000))
REQUEST_BODY = {"messages": HELLO_MESSAGES, "max_tokens": 1000}


@pytest.fixture
def prices_path(write_files):
    """A price file in which ONE_DOLLAR_REPLY from the model `m` costs one US dollar."""
    return (
        write_files({"prices.yaml": "m: {input: 0, output: 1000}\nfree: {input: 0, output: 0}"})
        / "prices.yaml"
    )


def make_calling_agent(call_count):
    async def run_agent(session):
        for _ in range(call_count):
            await request_reply(session.model_client, "m", REQUEST_BODY)
        return "done"

    return run_agent


def list_statuses(run):
    return [result.status for result in run.results]


def test_cost_limit_cancels_running_trial_and_skips_remaining_trials(
    start_provider, evaluate_agent, prices_path
):
    model = start_provider(ONE_DOLLAR_REPLY)
    run = evaluate_agent(
        lambda clients: clients.request_text(model="m") + " " + clients.request_text(model="m"),
        case_count=4,
        jobs=1,
        max_cost=3,
        prices=prices_path,
    )
    assert list_statuses(run) == ["passed", "cancelled", "skipped", "skipped"]
    assert [result.cost_usd for result in run.results] == [2, 1, None, None]
    assert len(model.requests) == 3 and "--max-cost" in run.results[2].reason and run.exit_code == 3


def test_concurrent_calls_do_not_exceed_cost_limit(start_provider, evaluate_agent, prices_path):
    model = start_provider(ScriptedReply("done", usage=(1, 1000), delay=0.05))

    async def run_agent(session):
        await asyncio.gather(*(request_reply(session.model_client, "m", REQUEST_BODY) for _ in range(20)))

    run = evaluate_agent(run_agent, case_count=4, max_cost=5, prices=prices_path)
    assert set(list_statuses(run)) <= {"cancelled", "skipped"}
    assert len(model.requests) == 5


def test_unused_reservations_do_not_cancel_trials(start_provider, evaluate_agent, prices_path):
    start_provider(ScriptedReply("done", usage=(1, 1), delay=0.01))
    run = evaluate_agent(make_calling_agent(3), case_count=4, max_cost=0.5, prices=prices_path)
    assert list_statuses(run) == ["passed"] * 4


@pytest.mark.parametrize("is_ledger_missing", [False, True])
def test_resumed_run_counts_earlier_cost(
    start_provider, evaluate_agent, prices_path, tmp_path, is_ledger_missing
):
    model = start_provider(ONE_DOLLAR_REPLY)
    options = {"case_count": 5, "jobs": 1, "prices": prices_path, "out": tmp_path / "runs/one"}
    evaluate_agent(make_calling_agent(1), max_cost=2, **options)
    if is_ledger_missing:  # CI may restore only the run directory.
        (tmp_path / "runs" / LEDGER_FILE_NAME).unlink()
    run = evaluate_agent(make_calling_agent(1), max_cost=3, resume=True, **options)
    assert (Counter(list_statuses(run)), len(model.requests)) == ({"passed": 3, "skipped": 2}, 3)


def test_monthly_limit_counts_earlier_runs_without_limit(
    start_provider, evaluate_agent, prices_path, tmp_path
):
    start_provider(ONE_DOLLAR_REPLY)
    assert_passed(evaluate_agent(make_calling_agent(2), prices=prices_path))
    run = evaluate_agent(make_calling_agent(2), prices=prices_path, max_monthly_cost=3)
    assert get_outcome(run)[0] == "cancelled"
    run = evaluate_agent(make_calling_agent(1), prices=prices_path, max_monthly_cost=3)
    assert get_outcome(run)[0] == "skipped"
    with sqlite3.connect(tmp_path / "runs" / LEDGER_FILE_NAME) as database:
        database.execute("UPDATE spend SET month = '2001-01'")
    assert_passed(evaluate_agent(make_calling_agent(2), prices=prices_path, max_monthly_cost=3))


SPENDING_SCRIPT = """
import asyncio, os, pathlib, sys
from proctor import Options
from proctor.models.pool import ProviderPool
from proctor.models.requests import ModelRequest

async def main(prices_path, run_directory, mode):
    async with ProviderPool(Options(prices=pathlib.Path(prices_path), max_monthly_cost=10)) as pool:
        pool.open_ledger(pathlib.Path(run_directory), run_directory)
        if mode == "die":
            await pool.budget.reserve_cost(10)
            os._exit(0)
        print(flush=True)
        sys.stdin.read()
        client = pool.create_client()
        calls = [client.request_reply(ModelRequest.from_model_name("m", {"max_tokens": 1000})) for _ in range(10)]
        await asyncio.gather(*calls, return_exceptions=True)
asyncio.run(main(*sys.argv[1:]))
"""


def test_monthly_limit_is_enforced_across_processes(start_provider, prices_path, tmp_path):
    model = start_provider(ScriptedReply("done", usage=(1, 1000), delay=0.2))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", SPENDING_SCRIPT, prices_path, tmp_path / run_name, "spend"], **pipes
        )
        for run_name in "ab"
    ]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    assert [process.wait() for process in processes] == [0, 0]
    assert len(model.requests) == 10


def test_reservation_of_killed_run_counts_as_spent(prices_path, tmp_path):
    subprocess.run([sys.executable, "-c", SPENDING_SCRIPT, prices_path, tmp_path / "a", "die"], check=True)
    pool = ProviderPool(Options(max_monthly_cost=10))
    pool.open_ledger(tmp_path / "b", "b")
    assert "$10.0000 of $10" in pool.budget.exhausted_reason


def test_corrupt_ledger_is_error_only_with_cost_limit(
    start_provider, evaluate_agent, prices_path, write_files
):
    start_provider(ONE_DOLLAR_REPLY)
    write_files({f"runs/{LEDGER_FILE_NAME}": "not a database" * 100})
    assert_passed(evaluate_agent(make_calling_agent(1), prices=prices_path))
    with pytest.raises(UsageError, match="cannot update the cost ledger"):
        evaluate_agent(make_calling_agent(1), prices=prices_path, max_monthly_cost=5)


def test_model_with_unknown_price_is_rejected_only_with_cost_limit(
    start_provider, evaluate_agent, prices_path
):
    model = start_provider(ONE_DOLLAR_REPLY)
    with pytest.raises(UsageError, match=r"price of m is unknown.*--prices"):
        evaluate_agent(make_calling_agent(1), model=["m"], max_cost=1)
    run = evaluate_agent(lambda clients: clients.request_text(model="m"), model=["gpt-4o"], max_cost=1)
    assert get_outcome(run)[0] == "failed"
    assert model.requests == []
    (result,) = assert_passed(evaluate_agent(make_calling_agent(1))).results
    assert (result.cost_usd, result.output_tokens) == (None, 1000)
    run = evaluate_agent(lambda clients: clients.request_text(model="free"), prices=prices_path, max_cost=0)
    assert_passed(run)


@pytest.mark.parametrize("protocol", PATH_BY_PROTOCOL)
@pytest.mark.parametrize("stream", [False, True])
def test_reply_without_usage_is_charged_by_estimate(
    start_provider, evaluate_agent, prices_path, protocol, stream
):
    start_provider(ScriptedReply("done " * 600, usage=None))
    run = evaluate_agent(
        lambda clients: clients.post_json(PATH_BY_PROTOCOL[protocol], {"model": "m", "stream": stream}).text,
        prices=prices_path,
    )
    assert_passed(run)
    assert run.results[0].cost_usd >= 1 and read_span_attributes(run, "chat")[0]["proctor.usage.estimated"]


def test_abandoned_call_is_charged(start_provider, evaluate_agent, prices_path):
    model = start_provider(ScriptedReply("done", delay=30))
    run = evaluate_agent(make_abandoning_agent(0.1, lambda: model.requests), prices=prices_path)
    assert run.results[0].cost_usd >= 0.01


def test_timeout_while_waiting_for_reservation_is_trial_error(start_provider, evaluate_agent, prices_path):
    model = start_provider(ONE_DOLLAR_REPLY)

    async def run_agent(session):
        await session.model_client.budget.reserve_cost(1)  # Simulates another trial's call.
        return await make_abandoning_agent(0.2, lambda: True)(session)

    run = evaluate_agent(run_agent, {"agent": {"timeout_sec": 0.1}}, max_cost=1, prices=prices_path)
    status, reason = get_outcome(run)
    assert status == "error" and "budget reservation" in reason and not model.requests
