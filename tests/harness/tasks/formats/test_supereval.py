"""Loading supereval datasets."""

import pytest

from proctor.tasks.loader import load
from proctor_mocks.engine import MockEngine
from tests.support.answers import is_passing_answer

QA_CASE = {"input": {"query": "Longest run?"}, "expected": {"ground_truth": "15 minutes"}}
RAG_CASE = QA_CASE | {
    "input": {"query": "Longest run?", "retrieved_contexts": ["It stops at 15 minutes.", "Other."]}
}


@pytest.fixture
def load_dataset(write_file):
    def load_dataset(*cases, **dataset_fields):
        write_file(
            "d/dataset.json",
            {"id": "ds_1", "name": "set", "author": "", "created_at": "2026-01-01"} | dataset_fields,
        )
        return load([write_file("d/cases.jsonl", cases).parent])

    return load_dataset


def test_qa_case_inherits_dataset_tags_and_thresholds(load_dataset):
    thresholds = {"pass_rate": 0.9, "max_score_drop": 0.05, "fail_on_regression": False, "max_cost_usd": None}
    [task] = load_dataset(
        QA_CASE | {"id": "tc_1", "tags": ["b"], "difficulty": None},
        type="qa",
        tags=["a"],
        thresholds=thresholds,
    )
    assert (task.key, task.prompt, task.tags) == ("set/tc_1", "Longest run?", ["a", "b"])
    assert task.thresholds.model_dump(include=set(thresholds)) == thresholds
    assert task.baseline_vars == {"query": "Longest run?"}
    assert is_passing_answer(task, "About 15 Minutes.") and not is_passing_answer(task, "115 minutes")
    assert task.expected.has_judge_checks and not task.expected.requires_judge


def test_classification_prompt_lists_labels(load_dataset, write_file, get_load_error, tmp_path):
    cases = [{"input": {"text": text}, "expected": {"label": text}} for text in ("iam", "billing")]
    task = load_dataset(*cases, type="classification", labels=["billing", "iam", "storage"])[0]
    assert "billing, iam, storage" in task.prompt and task.prompt.endswith("iam")
    assert is_passing_answer(task, "IAM.") and not is_passing_answer(task, "iam or billing")
    assert "billing, iam" in load([write_file("bare/cases.jsonl", cases)])[0].prompt
    write_file("d/dataset.json", {"name": "set", "labels": ["iam"]})
    assert "cases.jsonl:2: " in get_load_error(tmp_path / "d")


def test_instruction_case_requires_judge(load_dataset):
    case_input = {"instruction": "Sum it up.", "document": "It broke."}
    [task] = load_dataset({"input": case_input, "expected": {"rubric": "Three points."}}, type="instruction")
    assert (task.prompt, task.baseline_vars) == ("Sum it up.\n\nIt broke.", case_input)
    assert task.expected.rubric == "Three points." and task.expected.requires_judge


def test_rag_case_has_passages_in_prompt_and_judge_checks(load_dataset):
    task, task_without_contexts = load_dataset(RAG_CASE, QA_CASE, thresholds={"min_faithfulness_score": 0.75})
    assert "[1] It stops at 15 minutes." in task.prompt and task_without_contexts.format == "supereval-rag"
    assert task.baseline_vars == {"query": "Longest run?"}
    assert [check.min_score for check in task.expected.judge] == [0.5, 0.75]
    assert is_passing_answer(task, "15 minutes") and not is_passing_answer(task, "I don't know")
    [task] = load_dataset(RAG_CASE, thresholds={"require_contains": False})
    assert task.expected.answer == [] and task.expected.requires_judge


def test_agent_case_with_serialized_defaults_loads_mock_tools(load_dataset):
    default_response = {"response": None, "latency_ms": 0, "error": None}
    case = {
        "id": "kb/region",
        "input": {"task": "Which region?", "context": {"account": 7}},
        "tools": {
            "search": default_response | {"response": "{{ kept }}", "latency_ms": 80},
            "delete": default_response | {"error": "AccessDenied", "response": "unused"},
            "ping": {},
        },
        "expected": {
            "answer": None,
            "answer_match": "contains",
            "rubric": None,
            "must_call": ["search"],
            "max_steps": 6,
        },
        "metadata": {},
    }
    properties = {"q": {"type": "string"}}
    declared_tools = [
        {"name": name, "description": "Does it.", "parameters": properties} for name in ("search", "unused")
    ]
    [task] = load_dataset(
        case, tools=declared_tools, thresholds={"min_efficiency_score": 1, "reasoning_weight": 0.15}
    )
    assert task.id.startswith("kb_region-") and task.context == {"account": 7}
    assert (task.thresholds.min_efficiency_score, task.tools["search"].description) == (1, "Does it.")
    engine = MockEngine(task.tools, seed="")
    assert (engine.call_tool("search", {}).result, engine.call_tool("search", {}).delay_sec) == (
        "{{ kept }}",
        0.08,
    )
    assert engine.call_tool("delete", {}).error.type == "AccessDenied"
    assert engine.call_tool("search", {"q": 1}).refusal == "invalid"
    assert engine.call_tool("ping", {}).error is None
    assert engine.call_tool("unused", {}).refusal == "unlisted"


def test_agent_judge_checks_use_dataset_thresholds(load_dataset):
    case = {"input": {"task": "Go"}, "expected": {"answer_match": "llm_judge", "rubric": "Polite."}}
    [task] = load_dataset(case, thresholds={"min_reasoning_score": 0.6})
    assert [(check.min_score, check.optional) for check in task.expected.judge] == [(0.8, False), (0.6, True)]


def test_case_without_id_gets_stable_generated_id(write_file):
    other_case = QA_CASE | {"input": {"query": "Other?"}}
    [original] = load([write_file("a/cases.jsonl", [QA_CASE])])
    _, edited, duplicate = load(
        [write_file("a/cases.jsonl", [other_case, QA_CASE | {"expected": {"ground_truth": "x"}}, QA_CASE])]
    )
    assert (edited.key, duplicate.key) == (original.key, f"{original.key}-2")


def test_dataset_baseline_and_versions_are_not_loaded_as_tasks(write_file, load_dataset, tmp_path):
    write_file("d/baseline.json", {"run_id": "r", "cases": [{"vars": {}, "passed": True}]})
    write_file("d/versions/v1/cases.jsonl", [QA_CASE])
    assert len(load_dataset(QA_CASE)) == len(load([tmp_path / "d/dataset.json"])) == 1


def test_invalid_cases_are_reported_by_line_number(write_file, get_load_error, tmp_path):
    lines = [QA_CASE, {"input": {"task": "Go"}, "expected": {"must_not_calls": ["x"]}}, {"input": {}}, 7]
    message = get_load_error(write_file("cases.jsonl", lines))
    assert [line.split(":")[1] for line in message.split("\n")] == ["2", "3", "4"]
    assert "did you mean 'must_not_call'?" in message
    write_file("d/dataset.json", {"name": "set", "thresholds": {}})
    assert get_load_error(tmp_path / "d").startswith("d/cases.jsonl: No such file")
