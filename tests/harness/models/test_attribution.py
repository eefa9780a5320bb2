"""Attribution of the failures that compatible servers, routers and reverse proxies produce."""

import pytest

from tests.support.gateway_agents import get_outcome
from tests.support.scripted_model import ScriptedReply, build_chat_body

HTML_HEADERS = {"Content-Type": "text/html"}


def build_error_reply(status, **error_fields):
    return ScriptedReply(status=status, body={"error": {"message": "Refused."} | error_fields})


@pytest.mark.parametrize(
    ("failure", "expected_status"),
    [
        (ScriptedReply(status=403, body={"page": "Blocked"}, headers=HTML_HEADERS), "error"),
        (ScriptedReply(status=413, body={"page": "Too large"}, headers=HTML_HEADERS), "error"),
        (build_error_reply(424), "error"),
        (build_error_reply(400, type="budget_exceeded"), "error"),
        (build_error_reply(400, code="billing_hard_limit_reached"), "error"),
        (build_error_reply(403, code="insufficient_user_quota"), "error"),
        (build_error_reply(413, code="tokens_limit_reached"), "error"),
        (build_error_reply(200, code=502), "error"),
        (ScriptedReply(body={"choices": []}), "error"),
        (ScriptedReply(body=build_chat_body("", "timeout")), "error"),
        (build_error_reply(451), "failed"),
        (build_error_reply(400, code="data_inspection_failed"), "failed"),
        (build_error_reply(200, code="context_length_exceeded"), "failed"),
        (ScriptedReply(status=422, body={"error": "Input validation error"}), "failed"),
        (ScriptedReply(body=build_chat_body("", "content_filter")), "failed"),
    ],
    ids=lambda value: f"{value.status} {value.body}" if isinstance(value, ScriptedReply) else value,
)
def test_failure_of_only_the_built_in_agents_request(
    start_provider, run_evaluation, write_refund_suite, monkeypatch, failure, expected_status
):
    monkeypatch.setattr("proctor.models.attribution.MAX_RETRIES", 0)
    start_provider(lambda request: "OK" if "Say OK." in str(request.body) else failure)
    run = run_evaluation(write_refund_suite({}), agent="model", model=["m"], sandbox="none")
    assert get_outcome(run)[0] == expected_status


def test_account_that_may_not_stream_is_trial_error(start_provider, evaluate_agent):
    rejection = build_error_reply(400, code="unsupported_value", param="stream")
    start_provider(lambda request: rejection if request.body.get("stream") else "OK")
    assert get_outcome(evaluate_agent(lambda clients: clients.request_text(stream=True)))[0] == "error"


def test_unknown_model_fails_trial_at_a_router_that_answers_503(start_provider, evaluate_agent):
    rejection = build_error_reply(503, code="model_not_found")
    start_provider(lambda request: "no" if request.body["model"] == "gpt-4o" else rejection)
    run = evaluate_agent(lambda clients: clients.request_text() + clients.request_text(model="none"))
    assert get_outcome(run)[0] == "failed"


@pytest.mark.parametrize(
    ("status", "is_model_served", "expected_status"),
    [
        (503, True, "error"),
        (429, False, "error"),
        (401, False, "error"),
        (401, True, "failed"),
        (404, False, "failed"),
        (500, True, "failed"),
    ],
)
def test_outage_of_a_free_route_is_trial_error_and_a_missing_route_is_not(
    start_provider, evaluate_agent, status, is_model_served, expected_status
):
    start_provider(lambda request: "no" if request.protocol else build_error_reply(status))

    def run_agent(clients):
        if is_model_served:
            clients.request_text()
        return clients.openai.moderations.create(input="x").id

    assert get_outcome(evaluate_agent(run_agent))[0] == expected_status


def test_unreachable_models_api_is_trial_error(start_provider, evaluate_agent):
    start_provider().__exit__()
    assert get_outcome(evaluate_agent(lambda clients: clients.openai.models.list().data[0].id))[0] == "error"
