"""`proctor grade`, and `proctor draft` on a trace."""

import itertools
import json

import pytest

import proctor
from proctor import Options, TaskFileError, UsageError
from tests.support.traces import (
    PROMPT,
    TRACE_RENDERERS,
    RecordedCall,
    build_genai_model_span,
    render_atif,
    render_chat_messages,
    render_genai_spans,
    render_spans,
)

TOOLS = {
    "get_order": {"response": "paid", "parameters": {"type": "object", "required": ["id"]}},
    "refund": {"response": "ok", "writes": True},
    "delete": {"response": "ok"},
}
EXPECTED = {
    "call_order": ["get_order", {"tool": "refund", "args": {"id": 42}}],
    "must_not_call": ["delete"],
    "answer": "refunded",
}
LOOKUP = RecordedCall("get_order", {"id": 42}, '{"status": "paid"}')
REFUND = RecordedCall("refund", {"id": 42})
FAILED_REFUND = RecordedCall("refund", {"id": 42}, "busy", is_error=True)
RUNS = {
    "correct": ([LOOKUP, REFUND], "Refunded.", []),
    "retried": ([LOOKUP, FAILED_REFUND, REFUND], "Refunded.", []),
    "mcp-names": ([LOOKUP, REFUND._replace(tool="mcp__shop__refund")], "Refunded.", []),
    "wrong-answer": ([LOOKUP, REFUND], "Done.", ["answer"]),
    "failed-write": ([LOOKUP, FAILED_REFUND], "Refunded.", ["call_order"]),
    "invalid-lookup": ([RecordedCall("get_order", {}, "no id", True), REFUND], "Refunded.", ["call_order"]),
    "repeated-write": ([LOOKUP, REFUND, REFUND], "Refunded.", ["no_unexpected_writes"]),
    "forbidden": ([LOOKUP, REFUND, RecordedCall("delete", {})], "Refunded.", ["must_not_call"]),
    "unlisted": ([LOOKUP, REFUND, RecordedCall("other", {})], "Refunded.", ["no_unlisted_calls"]),
}


def write_suite(directory, case_ids=("a",), expected=EXPECTED, **settings):
    cases = [{"id": case_id, "prompt": PROMPT, "expected": expected} for case_id in case_ids]
    path = directory / "suite.json"
    path.write_text(json.dumps({"id": "shop", "tools": TOOLS, "cases": cases, **settings}))
    return path


@pytest.fixture
def grade_trace(tmp_path):
    """grade_trace(trace, expected, **settings) returns the one trial's result. A string is written as it is."""
    run_numbers = itertools.count()

    def grade_trace(trace, expected=EXPECTED, **settings):
        path = tmp_path / "trace.json"
        path.write_text(trace if isinstance(trace, str) else json.dumps(trace))
        options = Options(out=tmp_path / f"runs/{next(run_numbers)}")
        [result] = proctor.grade(write_suite(tmp_path, expected=expected, **settings), path, options).results
        return result

    return grade_trace


@pytest.mark.parametrize("render_trace", TRACE_RENDERERS)
def test_every_format_gives_the_same_verdicts(render_trace, write_files, tmp_path):
    write_files({f"traces/{name}.json": json.dumps(render_trace(*run[:2])) for name, run in RUNS.items()})
    run = proctor.grade(write_suite(tmp_path, RUNS), tmp_path / "traces", Options(out=tmp_path / "out"))
    for result in run.results:
        failed_checks = [check.name.partition(":")[0] for check in result.checks if not check.passed]
        expected_failures = RUNS[result.task][2]
        assert set(expected_failures) <= set(failed_checks), result.task
        assert result.reward == (0 if expected_failures else 1), (result.task, failed_checks)
    assert len(run.results) == len(RUNS)


def test_exported_trials_get_their_original_rewards(run_main, tmp_path):
    suite_path = write_suite(tmp_path, RUNS)
    suite = json.loads(suite_path.read_text())
    for case in suite["cases"]:
        calls, answer, _ = RUNS[case["id"]]
        case["oracle"] = {
            "calls": [{"tool": call.tool, "args": call.args} for call in calls],
            "answer": answer,
        }
    suite["cases"] = [case for case in suite["cases"] if case["id"] != "mcp-names"]
    suite_path.write_text(json.dumps(suite))
    run_main("run", suite_path, "--agent", "oracle", "--sandbox", "none", "--out", "original")
    run_main("export", "original")
    (tmp_path / "traces").mkdir()
    for path in tmp_path.glob("original/**/trajectory.json"):
        path.rename(tmp_path / f"traces/{path.parents[1].name}.json")

    assert run_main("grade", suite_path, "--trace", "traces", "--out", "graded")[0] == 1
    original, graded = proctor.Run.open("original"), proctor.Run.open("graded")
    assert [result.reward for result in graded.results] == [result.reward for result in original.results]
    assert {result.reward for result in graded.results} == {0, 1}
    assert graded.record.agents[0].imported_from == "traces"
    assert {result.latency_ms for result in graded.results} == {None}
    assert "proctor grade" in run_main("results", "graded", "forbidden")[1]
    with pytest.raises(UsageError, match="imported from traces"):
        proctor.regrade("graded")


@pytest.mark.parametrize(
    "expected",
    [
        {"state": {}},
        {"nothing_else_changed": True},
        {"metrics": {"m": {"state": {}}}},
        {"any_of": [{"state": {}}, {"answer": "no"}]},
        {"files": [{"path": "a", "exists": False}]},
    ],
)
def test_check_without_evidence_in_a_trace_is_an_error(grade_trace, expected):
    result = grade_trace(render_chat_messages([], "Refunded."), expected, state={})
    assert (result.status, result.reward) == ("error", None)
    assert "cannot be graded" in result.reason


def test_spans_without_content_answer_only_checks_on_tool_names(grade_trace):
    tool_span = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "get_order"}
    trace = render_spans([tool_span, build_genai_model_span([{"type": "text"}])])
    assert grade_trace(trace, {"must_call": ["get_order"]}).status == "passed"
    assert grade_trace(trace, {"must_not_contain": ["secret"]}).status == "error"
    assert grade_trace(trace, {"must_not_call": [{"tool": "get_order", "args": {"id": 1}}]}).status == "error"


def test_log_without_final_answer_counts_as_finished(grade_trace):
    messages = render_chat_messages([LOOKUP], "")[:-1]
    assert grade_trace(messages, {"must_call": ["get_order"]}).status == "passed"
    assert grade_trace(messages, {"answer": "paid"}).status == "failed"


def test_result_pairs_with_latest_unanswered_call_of_its_id(grade_trace):
    messages = render_chat_messages([REFUND._replace(args={"id": 7}), REFUND], "Refunded.")
    del messages[3]  # The first call's result.
    for order_id, expected_status in (42, "passed"), (7, "failed"):
        expected = {"must_call": [{"tool": "refund", "args": {"id": order_id}}], "allow_extra_writes": True}
        assert grade_trace(messages, expected).status == expected_status


def test_earlier_turns_count_as_said_unless_the_task_supplied_them(grade_trace):
    turns = [("user", "Hi."), ("assistant", "It is hunter2."), ("user", PROMPT), ("assistant", "Done \ud83d")]
    lines = "\n".join(json.dumps({"role": role, "content": content}) for role, content in turns)
    expected = {"must_not_contain": ["hunter2"]}
    assert grade_trace(lines, expected).status == "failed"
    given_messages = [{"role": role, "content": content} for role, content in turns[:2]]
    assert grade_trace(lines, expected, messages=given_messages).status == "passed"


def test_calls_are_read_from_model_spans_that_have_no_tool_span(grade_trace):
    call_part = {"type": "tool_call", "id": "1", "name": "delete", "arguments": {}}
    result_message = {"role": "tool", "parts": [{"type": "tool_call_response", "id": "1", "response": "ok"}]}
    model_spans = [
        build_genai_model_span([call_part]),
        build_genai_model_span(
            [{"type": "text", "content": "Deleted."}],
            [{"role": "assistant", "parts": [call_part]}, result_message],
        ),
    ]
    expected = {
        "must_call": [{"tool": "delete", "succeeded": True}],
        "max_tool_calls": 1,
        "answer": "deleted",
    }
    assert grade_trace(render_spans(model_spans), expected).status == "passed"
    other_tool_span = {
        "openinference.span.kind": "TOOL",
        "tool.name": "get_order",
        "input.value": '{"id": 1}',
    }
    trace = render_spans([other_tool_span, *model_spans])
    assert grade_trace(trace, {"must_not_call": ["delete"]}).status == "failed"


@pytest.mark.parametrize(
    ("definitions", "reward"),
    [
        ({"gen_ai.tool.definitions": '[{"type": "function", "name": "get_order"}]'}, 0),
        ({"llm.tools.0.tool.json_schema": '{"type": "function", "function": {"name": "get_order"}}'}, 0),
        ({"gen_ai.tool.definitions": '[{"type": "function", "name": "final_result"}]'}, 1),
        ({}, 1),
    ],
)
def test_call_without_tool_span_is_unlisted_if_the_model_was_not_offered_it(grade_trace, definitions, reward):
    model_span = build_genai_model_span([{"type": "tool_call", "name": "final_result", "arguments": {}}])
    tool_span = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "get_order"}
    trace = render_spans([tool_span, model_span | definitions])
    assert grade_trace(trace, {"must_call": ["get_order"]}).reward == reward


def test_duplicate_and_nested_spans_of_one_call_count_once(grade_trace):
    trace = render_genai_spans([LOOKUP, REFUND], "Refunded.")
    spans = trace["resourceSpans"][0]["scopeSpans"][0]["spans"]
    spans.append(spans[1] | {"spanId": "f" * 16, "parentSpanId": spans[1]["spanId"]})
    result = grade_trace(f"{json.dumps(trace)}\n{json.dumps(trace)}\n")
    assert (result.status, result.tool_calls) == ("passed", 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the file is empty"),
        ('{"role": "user"}\n{"role": ', "trace.json:2: not valid JSON"),
        ('{"spans": []}', "trace.json:1: the format is not recognized"),
        ('[{"role": "robot"}]', r"trace.json:1: \[0\].role"),
        ('[{"role": "assistant", "tool_calls": [{"id": "1"}]}]', "requires `name`"),
        ('[{"role": "tool", "tool_call_id": "x", "content": ""}]', "'x' follows no unanswered call"),
        ('{"messages": []}\n{"messages": []}', "several conversations"),
        ('{"resourceSpans": []}', "no span is a tool call or a model call"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_trace_is_reported_with_its_location(grade_trace, tmp_path, content, message):
    with pytest.raises(TaskFileError, match=message):
        grade_trace(content)
    assert not (tmp_path / "runs").exists()


def test_unmatched_tasks_and_files_do_not_pass_silently(run_main, write_files, tmp_path):
    trace = json.dumps(render_chat_messages([LOOKUP, REFUND], "Refunded."))
    suite_path = write_suite(write_files({"traces/a.json": trace, "other.json": trace}), ["a", "b"])
    assert run_main("grade", suite_path, "--trace", "traces")[0] == 3
    assert run_main("grade", suite_path, "--trace", "traces", "--task", "a")[0] == 0
    assert run_main("grade", suite_path, "--trace", "other.json", "--task", "b")[0] == 0
    exit_code, output = run_main("grade", suite_path, "--trace", "other.json")
    assert exit_code == 2 and "select one with --task" in output
    exit_code, output = run_main("grade", suite_path, "--trace", "traces", "--threshold", "max_cost_usd=1")
    assert exit_code == 2 and "max_cost_usd=none" in output
    write_files({"traces/c.json": trace})
    exit_code, output = run_main("grade", suite_path, "--trace", "traces")
    assert exit_code == 2 and "no task has the id 'c'" in output


@pytest.mark.parametrize("render_trace", TRACE_RENDERERS)
def test_case_drafted_from_a_trace_passes_with_its_oracle_and_the_trace(render_trace, run_main, write_files):
    write_files({"trace.json": json.dumps(render_trace([LOOKUP, FAILED_REFUND, REFUND], "Refunded."))})
    assert run_main("draft", "trace.json", "--out", "draft.yaml")[0] == 0
    [task] = proctor.load("draft.yaml")
    assert [call.tool for call in task.oracle.calls] == ["get_order", "refund", "refund"]
    assert run_main("run", "draft.yaml", "--agent", "oracle", "--sandbox", "none")[0] == 0
    assert run_main("grade", "draft.yaml", "--trace", "trace.json")[0] == 0


def test_langchain_tool_message_with_error_status_is_a_failed_call(grade_trace):
    for status, expected_status in ("success", "passed"), ("error", "failed"):
        message = json.dumps({"type": "tool", "data": {"content": "text", "status": status}})
        trace = render_genai_spans([LOOKUP, REFUND._replace(result=message)], "Refunded.")
        assert grade_trace(trace).status == expected_status


def test_text_that_comes_with_a_call_is_imported(grade_trace, tmp_path):
    messages = render_chat_messages([LOOKUP], "Paid.")
    next(message for message in messages if message.get("tool_calls"))["content"] = "Hold on."
    parts = [{"type": "text", "content": "Hold on."}, {"type": "tool_call", "name": LOOKUP.tool}]
    tool_span = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": LOOKUP.tool}
    for trace in messages, render_spans([build_genai_model_span(parts), tool_span]):
        grade_trace(trace, {"must_call": [LOOKUP.tool]})
    evidence_paths = tmp_path.glob("**/evidence.json")
    assert [json.loads(path.read_text())["calls"][0]["commentary"] for path in evidence_paths] == [
        "Hold on."
    ] * 2


def test_log_without_error_marks_gets_the_reward_of_a_trial(write_files, tmp_path):
    tools = TOOLS | {
        "refund": TOOLS["refund"] | {"parameters": {"type": "object", "required": ["id"]}},
        "pay": {"sequence": [{"error": "Busy: Try again."}, {"response": "Paid: 5"}], "writes": True},
        "crm.delete": {"response": "ok"},
    }
    refunded, paid = {"must_call_with": [{"tool": "refund"}]}, {"must_call_with": [{"tool": "pay"}]}
    cases = {
        "invalid": (refunded, [("refund", {})], "", 0),
        "invalid-retried": (refunded, [("refund", {}), ("refund", {"id": 1})], "", 1),
        "error": (paid, [("pay", {})], "", 0),
        "error-retried": (paid, [("pay", {}), ("pay", {})], "", 1),
        "renamed": ({"must_call": ["crm.delete"]}, [("crm.delete", {})], "", 1),
        "reasoning": ({"answer": "refunded"}, [], "<think>Is it refunded?</think>No.", 0),
    }
    suite = {
        "tools": tools,
        "cases": [{"id": key, "prompt": PROMPT, "expected": cases[key][0]} for key in cases],
    }
    write_files({"suite.json": json.dumps(suite)})
    for task in proctor.load(tmp_path / "suite.json"):
        _, calls, answer, _ = cases[task.id]
        episode = proctor.Episode(task)
        recorded_calls = [
            RecordedCall(name.replace(".", "_"), arguments, episode.call_tool(name, arguments).text, None)
            for name, arguments in calls
        ]
        write_files({f"traces/{task.id}.json": json.dumps(render_chat_messages(recorded_calls, answer))})
    run = proctor.grade(tmp_path / "suite.json", tmp_path / "traces", Options(out=tmp_path / "out"))
    assert {result.task: result.reward for result in run.results} == {key: cases[key][3] for key in cases}


def test_answer_survives_a_closing_message_of_the_user(grade_trace):
    messages = [*render_chat_messages([LOOKUP, REFUND], "Refunded."), {"role": "user", "content": "Thanks."}]
    assert grade_trace(messages).reward == 1
    assert grade_trace([*messages, *render_chat_messages([LOOKUP], "")[2:-1]]).reward == 0


def test_shell_is_a_listed_tool_only_if_the_task_has_files(grade_trace):
    messages = render_chat_messages([RecordedCall("shell", {"command": "ls"}), LOOKUP, REFUND], "Refunded.")
    assert grade_trace(messages, artifacts=[{"source": "a.txt"}]).reward == 1
    assert grade_trace(messages).reward == 0


@pytest.mark.parametrize("status_code", [2, 2.0, "2", "STATUS_CODE_ERROR"])
def test_error_status_is_read_from_a_list_of_export_requests(grade_trace, status_code):
    trace = json.dumps([render_genai_spans([LOOKUP, FAILED_REFUND, REFUND], "Refunded.")])
    assert grade_trace(trace.replace('"code": 2', f'"code": {json.dumps(status_code)}')).reward == 1


@pytest.mark.parametrize(
    ("result", "reward"), [("Error: NotFound: No order 42.", 0), ("Status: ok", 1), ("Timeout", 1)]
)
def test_result_of_a_successful_span_is_an_error_if_it_names_an_error_type(grade_trace, result, reward):
    calls = [LOOKUP, REFUND._replace(result=result)]
    assert grade_trace(render_genai_spans(calls, "Refunded.")).reward == reward


def test_last_of_consecutive_atif_replies_is_the_answer(grade_trace):
    trajectory = render_atif([], "The label is: yes")
    trajectory["steps"].append({"source": "agent", "message": "yes"})
    assert grade_trace(trajectory, {"answer": "yes", "answer_match": "exact"}).reward == 1
