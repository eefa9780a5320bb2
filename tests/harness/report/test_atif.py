"""Exporting trials as ATIF trajectories."""

import json

from tests.support.scripted_model import ScriptedModel, ScriptedReply

SUITE = """
id: shop
system: Be brief.
tools: {stock: {response: {left: 3}}, order: {error: "Closed: try tomorrow"}}
cases:
  - id: mugs
    messages: [{role: user, content: Hello}, {role: assistant, content: Hi}]
    prompt: How many mugs?
    expected: {answer: "3"}
    oracle: {calls: [{tool: stock, args: {sku: mug}}], answer: There are 3.}
  - {id: unsolved, prompt: And cups?, expected: {answer: "4"}}
"""


def list_messages(trajectory):
    return [(step["source"], step["message"]) for step in trajectory["steps"]]


def test_model_steps_include_tool_calls_and_token_usage(write_file, run_evaluation, run_cli, monkeypatch):
    calls = [("stock", {"sku": "mug"}), ("order", {})]
    with ScriptedModel(ScriptedReply("Looking.", calls), ScriptedReply(status=500), "There are 3.") as model:
        for name, value in model.env.items():
            monkeypatch.setenv(name, value)
        path = write_file("shop.yaml", SUITE.rpartition("  - {id: unsolved")[0])
        run = run_evaluation([path], agent="model", model=["openai/m"], sandbox="none")
    trajectory = json.loads(run_cli("export", run.folder / run.results[0].folder).stdout)
    assert list_messages(trajectory) == [
        ("system", "Be brief."),
        ("user", "Hello"),
        ("agent", "Hi"),
        ("user", "How many mugs?"),
        ("agent", "Looking."),
        ("agent", "There are 3."),
    ]
    assert [step["step_id"] for step in trajectory["steps"]] == [1, 2, 3, 4, 5, 6]
    model_step = trajectory["steps"][4]
    assert [(call["function_name"], call["arguments"]) for call in model_step["tool_calls"]] == calls
    assert model_step["observation"]["results"] == [
        {"source_call_id": "call_0_0", "content": '{"left":3}'},
        {"source_call_id": "call_0_1", "content": "try tomorrow", "extra": {"error": "Closed"}},
    ]
    expected_totals = {"total_prompt_tokens": 200, "total_completion_tokens": 40, "total_steps": 6}
    assert trajectory["final_metrics"] == expected_totals


def test_export_writes_executed_and_skipped_trials_and_rejects_corrupt_trace(
    write_file, run_evaluation, run_cli, tmp_path
):
    run = run_evaluation([write_file("shop.yaml", SUITE)], agent="oracle", sandbox="none")
    assert "for 2 trials" in run_cli("export", run.folder, "--out", "atif").stdout
    solved, skipped = (
        json.loads(path.read_text()) for path in sorted(tmp_path.glob("atif/**/trajectory.json"))
    )
    assert list_messages(solved)[-2:] == [("agent", ""), ("agent", "There are 3.")]
    assert solved["steps"][-2]["tool_calls"][0]["arguments"] == {"sku": "mug"}
    assert (list_messages(skipped)[-1], skipped["extra"]["status"]) == (("user", "And cups?"), "skipped")

    (run.folder / run.results[0].folder / "trace.jsonl").write_text("{\n")
    process = run_cli("export", run.folder)
    assert process.returncode == 2 and "trace.jsonl is corrupt" in process.stderr
