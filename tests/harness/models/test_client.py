"""Failure attribution: a provider's failure is a trial error, and an agent's own failure is a reward of 0."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from proctor import UsageError
from tests.support.gateway_agents import (
    HELLO_MESSAGES,
    PATH_BY_PROTOCOL,
    PROTOCOLS,
    assert_passed,
    get_outcome,
    make_abandoning_agent,
    read_calls,
    read_span_attributes,
    request_reply,
)
from tests.support.scripted_model import ScriptedReply


def request_over_http(clients):
    return clients.request_text()


async def request_in_process(session):
    return (await request_reply(session.model_client, "gpt-4o", {"messages": HELLO_MESSAGES})).text


parametrize_agents = pytest.mark.parametrize("run_agent", [request_over_http, request_in_process])


@parametrize_agents
@pytest.mark.parametrize(
    "error_reply",
    [
        *(ScriptedReply(status=status) for status in (401, 402, 404, 429, 500, 503, 529)),
        ScriptedReply("Your credit balance is too low.", status=400),
        ScriptedReply("Budget has been exceeded! Current cost: 10.2, Max budget: 10.0", status=400),
        ScriptedReply("This organization has been disabled.", status=400),
        ScriptedReply("Su saldo es insuficiente.", status=422),
        ScriptedReply("gpt-4o is not a valid model ID", status=400),
    ],
    ids=lambda error_reply: error_reply.status,
)
def test_provider_outage_or_invalid_key_is_trial_error(
    start_provider, evaluate_agent, run_agent, error_reply
):
    start_provider(error_reply)
    run = evaluate_agent(run_agent, model=["gpt-4o"] if "model" in error_reply.text else [])
    assert get_outcome(run)[0] == "error" and f"answered {error_reply.status}" in get_outcome(run)[1]
    assert run.results[0].reward is None and not list(run.folder.rglob("reward.txt"))


def test_unreachable_provider_is_trial_error(start_provider, evaluate_agent):
    start_provider().__exit__()
    status, reason = get_outcome(evaluate_agent(request_over_http))
    assert status == "error" and "could not be reached" in reason and "OPENAI_BASE_URL" in reason


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("stream", [False, True])
def test_truncated_reply_is_trial_error_and_is_charged(start_provider, evaluate_agent, protocol, stream):
    start_provider(ScriptedReply("done", calls=[("Bash", {"command": "ls"})], truncate_at=-4))
    run = evaluate_agent(lambda clients: clients.request_text(protocol, stream))
    assert get_outcome(run)[0] == "error" and "truncated reply" in get_outcome(run)[1]
    assert run.results[0].cost_usd > 0
    assert read_calls(run) == []


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_errors_that_agent_retries_do_not_affect_status(start_provider, evaluate_agent, protocol):
    def run_agent(clients):
        clients.max_retries = 2
        return clients.request_text(protocol)

    for answer, status in ("done", "passed"), ("no", "failed"):
        start_provider(ScriptedReply(status=429), ScriptedReply(status=500), answer)
        run = evaluate_agent(run_agent)
        assert get_outcome(run)[0] == status
        assert [span.get("error.type") for span in read_span_attributes(run, "chat")] == ["429", "500", None]


def test_client_honors_retry_after_header(start_provider, evaluate_agent):
    model = start_provider(
        ScriptedReply(status=429, headers={"retry-after": "0.2"}), ScriptedReply("x", truncate_at=1), "done"
    )
    assert assert_passed(evaluate_agent(request_in_process)).results[0].latency_ms >= 200
    assert len(model.requests) == 3
    model = start_provider(ScriptedReply(status=429, headers={"retry-after": "9999"}), "done")
    assert (get_outcome(evaluate_agent(request_in_process))[0], len(model.requests)) == ("error", 1)


def test_wrong_answer_after_outage_is_error_and_correct_answer_passes(start_provider, evaluate_agent):
    start_provider(ScriptedReply(status=503))
    run = evaluate_agent(
        lambda clients: clients.post_json(PATH_BY_PROTOCOL["chat"], {"model": "m"}) and "Sorry."
    )
    assert get_outcome(run)[0] == "error"
    run = evaluate_agent(
        lambda clients: clients.post_json(PATH_BY_PROTOCOL["chat"], {"model": "m"}) and "done"
    )
    assert_passed(run)


def test_outage_in_first_step_is_reported_after_second_step_succeeds(
    start_provider, run_evaluation, write_two_step_task
):
    start_provider(ScriptedReply(status=503), "done")
    command = """curl -s $OPENAI_BASE_URL/chat/completions -d '{"model": "m"}' > said"""
    run = run_evaluation(write_two_step_task("grep -c done said"), agent_cmd=command, sandbox="docker")
    status, reason = get_outcome(run)
    assert status == "error" and "503" in reason, reason


def test_transient_error_that_crashes_agent_is_trial_error(start_provider, evaluate_agent):
    start_provider(ScriptedReply(status=500), "done")
    assert get_outcome(evaluate_agent(request_over_http))[0] == "error"


def test_stalled_provider_is_trial_error(start_provider, evaluate_agent):
    model = start_provider(ScriptedReply("done", delay=30))
    run = evaluate_agent(make_abandoning_agent(0.3, lambda: model.requests), {"agent": {"timeout_sec": 0.2}})
    status, reason = get_outcome(run)
    assert status == "error" and "silent" in reason


@parametrize_agents
@pytest.mark.parametrize(
    ("rejection", "expected_status"),
    [
        (ScriptedReply("prompt is too long", status=400), "failed"),
        (ScriptedReply("Eingabe zu lang", status=413), "failed"),
        (ScriptedReply("Your input was flagged.", status=403), "failed"),
        (ScriptedReply("No room.", status=500, error_code="exceed_context_size_error"), "failed"),
        (ScriptedReply("Request too large for gpt-4o on tokens per min", status=429), "error"),
        (ScriptedReply("Request too large", status=413, error_code="rate_limit_exceeded"), "error"),
        (ScriptedReply("This request requires more credits.", status=402), "error"),
    ],
    ids=lambda value: getattr(value, "status", value),
)
def test_rejection_of_one_prompt_is_attributed_by_status_code_and_probe(
    start_provider, evaluate_agent, run_agent, rejection, expected_status
):
    start_provider(lambda request: rejection if "Hello" in str(request.body) else "OK")
    status, reason = get_outcome(evaluate_agent(run_agent))
    assert status == expected_status and rejection.text.rstrip(".") in reason


def test_server_without_tool_support_is_trial_error_for_any_agent(start_provider, evaluate_agent):
    rejection = ScriptedReply('"auto" tool choice requires --tool-call-parser to be set', status=400)
    start_provider(lambda request: rejection if "tools" in request.body else "OK")
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert get_outcome(evaluate_agent(lambda clients: clients.request_text(tools=tools)))[0] == "error"


def test_outage_is_not_recorded_and_rejection_is(start_provider, evaluate_agent, tmp_path):
    start_provider(ScriptedReply("The budget is spent.", status=400))
    assert get_outcome(evaluate_agent(request_over_http, record=tmp_path / "r"))[0] == "error"
    assert not list(tmp_path.glob("r/**/*.json"))
    model = start_provider(
        lambda request: ScriptedReply("Too long.", status=400) if "Hello" in str(request.body) else "OK"
    )
    recorded_outcome = get_outcome(evaluate_agent(request_over_http, record=tmp_path / "r"))
    model.requests.clear()
    assert get_outcome(evaluate_agent(request_over_http, replay=tmp_path / "r")) == recorded_outcome
    assert recorded_outcome[0] == "failed" and not model.requests


def test_stall_that_recurs_only_with_the_agents_request_fails_trial(start_provider, evaluate_agent):
    model = start_provider(lambda request: ScriptedReply("OK", delay=30 * ("Hello" in str(request.body))))
    run = evaluate_agent(make_abandoning_agent(0.8, lambda: model.requests), {"agent": {"timeout_sec": 0.2}})
    assert (get_outcome(run)[0], run.results[0].retries) == ("failed", 2)


@pytest.mark.parametrize(("limited_try_count", "expected_status"), [(1, "passed"), (3, "failed")])
def test_rate_limit_that_the_agent_trips_is_retried(
    start_provider, evaluate_agent, limited_try_count, expected_status
):
    # In each limited try, the third call is rate limited, and the fourth is the probe.
    start_provider(*["OK", "OK", ScriptedReply(status=429), "OK"] * limited_try_count, "done")
    run = evaluate_agent(lambda clients: [clients.request_text() for _ in range(3)][-1])
    assert (get_outcome(run)[0], run.results[0].retries) == (expected_status, min(limited_try_count, 2))


@pytest.mark.parametrize("status", [400, 401, 403, 431, 500])
def test_provider_error_caused_by_request_fails_trial(start_provider, evaluate_agent, status):
    start_provider(
        lambda request: (
            ScriptedReply("no field 'credit balance'", status=status) if "min_p" in request.body else "OK"
        )
    )
    run = evaluate_agent(lambda clients: clients.request_text(extra_body={"min_p": 7}))
    assert (get_outcome(run)[0], run.results[0].reward) == ("failed", 0)


def test_nonexistent_model_fails_trial_unless_options_name_it(start_provider, evaluate_agent):
    start_provider(lambda request: "no" if request.body["model"] == "gpt-4o" else ScriptedReply(status=404))
    run = evaluate_agent(lambda clients: clients.request_text(model="none"), model=["gpt-4o"])
    assert get_outcome(run)[0] == "failed"
    run = evaluate_agent(lambda clients: clients.request_text() + clients.request_text(model="none"))
    assert get_outcome(run)[0] == "failed"
    run = evaluate_agent(lambda clients: clients.request_text(model="typo"), model=["typo"])
    assert get_outcome(run)[0] == "error"


@pytest.mark.parametrize(
    ("rejection", "name", "status"),
    [
        (ScriptedReply("The model `none` does not exist", status=404), "none", "failed"),
        (ScriptedReply("No endpoints found for none.", status=404), "none", "failed"),
        (ScriptedReply("This project has no access to model none", status=403), "none", "failed"),
        (ScriptedReply("credit balance is not a valid model ID", status=400), "credit balance", "failed"),
        (ScriptedReply("Your credit balance is too low for this model.", status=400), "none", "error"),
        (ScriptedReply("Missing scopes: model.request", status=401), "none", "error"),
        (ScriptedReply("Missing scopes: model.request", status=403), "none", "error"),
        (ScriptedReply("Invalid URL (POST /v2/chat/completions)", status=404), "none", "error"),
    ],
)
def test_rejected_model_is_attributed_to_agent_or_options(
    start_provider, evaluate_agent, rejection, name, status
):
    start_provider(rejection)
    run = evaluate_agent(lambda clients: clients.request_text(model=name))
    assert get_outcome(run)[0] == status and rejection.text.rstrip(".") in get_outcome(run)[1]
    assert ("model_access" in get_outcome(run)[1]) == (status == "failed")
    run = evaluate_agent(lambda clients: clients.request_text(model=name), model=[name])
    assert get_outcome(run)[0] == "error"


def test_rate_limit_after_exceeding_concurrency_fails_trial(start_provider, evaluate_agent):
    release_event = threading.Event()
    model = start_provider(ScriptedReply(status=429, gate=release_event))

    def run_agent(clients):
        def send_request(_):
            if (
                "concurrent model calls" in clients.post_json(PATH_BY_PROTOCOL["chat"], {"model": "m"}).text
                and not release_event.is_set()
            ):
                assert len(model.requests) <= 8
                release_event.set()

        with ThreadPoolExecutor(65) as pool:
            list(pool.map(send_request, range(65)))
        return "no"

    assert get_outcome(evaluate_agent(run_agent))[0] == "failed"


@pytest.mark.parametrize(
    ("expected", "status"),
    [
        ({"must_not_call": ["refund"]}, "failed"),
        ({"call_counts": [{"tool": "refund", "max": 0}]}, "failed"),
        ({"call_counts": [{"tool": "refund", "min": 2}]}, "error"),
        ({"must_call": ["search"]}, "error"),
    ],
)
def test_outage_is_error_unless_forbidden_call_was_made(
    start_provider, evaluate_agent, run_evaluation, write_refund_suite, expected, status
):
    start_provider(ScriptedReply(status=503))
    run = evaluate_agent(
        lambda clients: clients.call_tool("refund") and clients.request_text(), {"expected": expected}
    )
    assert get_outcome(run)[0] == status
    start_provider(ScriptedReply(calls=[("refund", {})]), ScriptedReply(status=503))
    path = write_refund_suite({"expected": expected})
    run = run_evaluation(path, agent="model", model=["m"], sandbox="none", out=path.parent / "o")
    assert get_outcome(run)[0] == status


def test_unconfigured_provider_receives_no_request(start_provider, evaluate_agent, monkeypatch):
    model = start_provider("no")
    monkeypatch.delenv("ANTHROPIC_BASE_URL")
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.setattr("proctor.models.providers.DEFAULT_URLS", {"openai": "", "anthropic": model.url})
    status, reason = get_outcome(evaluate_agent(lambda clients: clients.request_text("messages")))
    assert status == "failed" and "model_access: no provider" in reason and "set ANTHROPIC_API_KEY" in reason

    def ignore_model_error(clients):
        with suppress(Exception):
            clients.request_text("messages")
        return "done"

    assert_passed(evaluate_agent(ignore_model_error))
    with pytest.raises(UsageError, match=r"--model: .* set ANTHROPIC_API_KEY"):
        evaluate_agent(request_over_http, model=["claude-haiku-4-5"])
    assert model.requests == []
