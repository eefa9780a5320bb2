"""Recording and replay of model calls."""

import json

import pytest

from proctor import UsageError
from tests.support.gateway_agents import (
    JUDGED_CASE,
    PASS_VERDICT,
    PATH_BY_PROTOCOL,
    PROTOCOLS,
    assert_passed,
    get_outcome,
    read_calls,
    read_span_attributes,
)
from tests.support.scripted_model import ScriptedReply


@pytest.fixture
def recordings_directory(tmp_path):
    return tmp_path / "recordings"


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("stream", [False, True])
def test_replay_needs_no_api_key_and_costs_nothing(
    start_provider, evaluate_agent, recordings_directory, monkeypatch, protocol, stream
):
    model = start_provider(
        ScriptedReply(status=429), ScriptedReply("one", calls=[("Bash", {})]), " done", PASS_VERDICT
    )
    answers = []

    def run_agent(clients):
        clients.max_retries = 1
        volatile_fields = {"metadata": {"user_id": str(len(answers))}}
        answers.append(
            clients.request_text(protocol, stream, **volatile_fields)
            + clients.request_text(protocol, stream, **volatile_fields)
        )
        return answers[-1]

    options = {"judge_model": "gpt-4o", "max_cost": 5}
    run = evaluate_agent(run_agent, JUDGED_CASE, record=recordings_directory, **options)
    recorded_run = assert_passed(run)
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    run = evaluate_agent(run_agent, JUDGED_CASE, replay=recordings_directory, **options)
    replayed_run = assert_passed(run)
    assert (answers, len(model.requests)) == (["one done"] * 2, 4)
    assert read_calls(replayed_run) == read_calls(recorded_run) == [("builtin", "Bash", {})]
    assert (replayed_run.results[0].cost_usd, replayed_run.results[0].input_tokens) == (0, 300)
    assert all(span["proctor.replayed"] for span in read_span_attributes(replayed_run, "chat"))


def test_each_attempt_has_separate_recordings(start_provider, evaluate_agent, recordings_directory):
    start_provider(
        "done", "no", ScriptedReply("too long", status=400), "OK", ScriptedReply("too long", status=400)
    )
    for mode in "record", "replay":
        run = evaluate_agent(
            lambda clients: clients.request_text(), attempts=3, jobs=1, **{mode: recordings_directory}
        )
        assert [result.status for result in run.results] == ["passed", "failed", "failed"]


def test_missing_recording_is_error_unless_recording_is_enabled(
    start_provider, evaluate_agent, recordings_directory
):
    model = start_provider("done")
    evaluate_agent(lambda clients: clients.request_text(), record=recordings_directory)

    def send_changed_request(clients):
        return clients.request_text(messages=[{"role": "user", "content": "Hi"}])

    status, reason = get_outcome(evaluate_agent(send_changed_request, replay=recordings_directory))
    assert status == "error" and "not recorded" in reason and "/messages/0/content" in reason
    assert len(model.requests) == 1
    run = evaluate_agent(
        lambda clients: clients.request_text() and send_changed_request(clients),
        record=recordings_directory,
        replay=recordings_directory,
    )
    assert_passed(run)
    assert_passed(evaluate_agent(send_changed_request, replay=recordings_directory))
    assert len(model.requests) == 2


def test_missing_corrupt_or_newer_recordings_are_reported(
    start_provider, evaluate_agent, recordings_directory
):
    start_provider("done")
    with pytest.raises(UsageError, match="create it with --record"):
        evaluate_agent(lambda clients: clients.request_text(), replay=recordings_directory)
    evaluate_agent(lambda clients: clients.request_text(), record=recordings_directory)
    (path,) = recordings_directory.rglob("*.json")
    text = path.read_text()
    path.write_text("\ufeff" + text, newline="\r\n")
    assert_passed(evaluate_agent(lambda clients: clients.request_text(), replay=recordings_directory))
    for content, expected_message in (
        (text[:50], "corrupt"),
        (json.dumps(json.loads(text) | {"version": 99}), "upgrade"),
    ):
        path.write_text(content)
        status, reason = get_outcome(
            evaluate_agent(lambda clients: clients.request_text(), replay=recordings_directory)
        )
        assert status == "error" and expected_message in reason and path.name in reason


def build_input_body(text, **extra_fields):
    return {"input": [{"role": "user", "content": text} | extra_fields]}


@pytest.mark.parametrize(
    ("build_body", "is_match"),
    [
        (lambda run_number: build_input_body("Hi", id=f"msg_{run_number}"), True),
        (
            lambda run_number: build_input_body(
                f"# Environment\n - OS Version: Linux 6.{run_number}\n\nToday's date is 2026-01-0{run_number}."
            ),
            True,
        ),
        (lambda run_number: build_input_body(f"Today's date is 2026-01-0{run_number}. What is due?"), False),
        (
            lambda run_number: build_input_body(
                f"Wall time: 1.0 seconds\nOutput:\nWall time: {run_number}.0 seconds"
            ),
            False,
        ),
        (
            lambda run_number: build_input_body(
                f"Chunk ID: a{run_number}\nWall time: 0.{run_number} seconds\nProcess exited with code {run_number}"
            ),
            False,
        ),
        (lambda run_number: {"input": [{"type": "item_reference", "id": f"msg_{run_number}"}]}, False),
    ],
)
def test_request_matching_ignores_only_volatile_values(
    start_provider, evaluate_agent, recordings_directory, build_body, is_match
):
    def make_agent(run_number):
        return lambda clients: (
            clients.post_json(PATH_BY_PROTOCOL["responses"], {"model": "m"} | build_body(run_number)).text
        )

    start_provider("done")
    assert_passed(evaluate_agent(make_agent(1), record=recordings_directory))
    run = evaluate_agent(make_agent(2), replay=recordings_directory)
    assert get_outcome(run)[0] == ("passed" if is_match else "error")
