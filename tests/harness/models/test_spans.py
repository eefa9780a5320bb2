"""The spans of model calls."""

from proctor.tracing import read_spans
from tests.support.gateway_agents import HELLO_MESSAGES, assert_passed, read_span_attributes
from tests.support.scripted_model import ScriptedReply


def test_large_request_span_omits_repeated_messages(start_provider, evaluate_agent):
    start_provider("done")
    long_messages = [{"role": "user", "content": "x" * 200_000}]
    run = evaluate_agent(
        lambda clients: (
            clients.request_text(messages=long_messages)
            and clients.request_text(messages=long_messages + HELLO_MESSAGES)
        )
    )
    assert_passed(run)
    first, second = read_span_attributes(run, "chat")
    assert len(first["gen_ai.input.messages"]) > 200_000 > 100 > len(second["gen_ai.input.messages"])
    assert second["proctor.input.repeated_messages"] == 1


def test_interleaved_conversations_omit_repeated_messages(start_provider, evaluate_agent):
    start_provider("done")

    def run_agent(clients):
        for turn_count in range(3):
            for letter in "ab":
                first_message = {"role": "user", "content": letter * 200_000}
                clients.request_text(messages=[first_message, *HELLO_MESSAGES * turn_count])
        return "done"

    spans = read_span_attributes(assert_passed(evaluate_agent(run_agent)), "chat")
    assert [span.get("proctor.input.repeated_messages") for span in spans] == [None, None, 1, 1, 2, 2]
    assert len({span["proctor.input.repeated_from"] for span in spans[2:]}) == 4


def test_tool_spans_have_the_models_call_ids(start_provider, evaluate_agent):
    start_provider(ScriptedReply(calls=[("search", {"q": 1}), ("search", {"q": 2}), ("Bash", {})]))

    def run_agent(clients):
        clients.request_text()
        for query in 2, 1, 3:
            clients.call_tool("search", q=query)
        return "done"

    spans = read_span_attributes(assert_passed(evaluate_agent(run_agent)), "execute_tool")
    assert [span["gen_ai.tool.call.id"] for span in spans] == ["call_0_2", "call_0_1", "call_0_0", "call-4"]


def test_model_call_is_a_child_of_its_own_steps_span(start_provider, run_evaluation, write_two_step_task):
    start_provider("done")
    run = run_evaluation(write_two_step_task("echo 1"), agent="model", model=["m"], sandbox="docker")
    spans = read_spans(run.folder / run.results[0].folder / "trace.jsonl")
    step_span_ids = [span["spanId"] for span in spans if span["name"].startswith("invoke_agent")]
    assert len(step_span_ids) == 2
    assert [span["parentSpanId"] for span in spans if span["name"].startswith("chat")] == step_span_ids
