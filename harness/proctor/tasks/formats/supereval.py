"""Loads supereval datasets: cases.jsonl, with an optional dataset.json in the same directory."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from pydantic import Field, field_validator

from proctor.tasks.formats.context import LoadContext
from proctor.tasks.formats.expected_block import restore_literals
from proctor.tasks.formats.schema import OracleFile
from proctor.tasks.model import FrozenModel, Oracle, Rate, Thresholds
from proctor.tasks.naming import derive_suite_name, sanitize_name
from proctor.tasks.parsing.document import Document, read_document
from proctor_mocks.tools import Tool
from proctor_verifier.expected import Expected

CaseType = Literal["qa", "classification", "instruction", "rag", "agent"]


class DatasetThresholds(Thresholds):
    require_contains: bool = True
    min_faithfulness_score: Rate | None = None
    min_answer_correctness_score: Rate = 0.5
    min_answer_score: Rate = 0.8
    min_reasoning_score: Rate | None = None
    # These affect no verdict in supereval, where any failed tool check fails the case.
    min_tool_score: Rate = 1.0
    reasoning_weight: float = 0.15
    faithfulness_weight: float = 0.5
    answer_correctness_weight: float = 0.5


class DatasetTool(FrozenModel):
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None

    @field_validator("parameters")
    @classmethod
    def _wrap_bare_properties(cls, schema: dict[str, Any] | None) -> dict[str, Any] | None:
        """Accept a `schema` that consists of only its properties: supereval never validates it."""
        if (
            schema
            and "properties" not in schema
            and all(isinstance(value, dict) for value in schema.values())
        ):
            return {"type": "object", "properties": schema}
        return schema


class Dataset(FrozenModel):
    """The contents of dataset.json."""

    name: str
    type: CaseType | None = None
    tags: list[str] = Field([])
    labels: list[str] | None = None
    tools: list[DatasetTool] = Field([])
    thresholds: DatasetThresholds = DatasetThresholds()
    id: Any = None
    description: Any = None
    author: Any = None
    created_at: Any = None
    updated_at: Any = None


InputT = TypeVar("InputT")
ExpectedT = TypeVar("ExpectedT")


class DatasetCase(FrozenModel, Generic[InputT, ExpectedT]):
    """One line of cases.jsonl."""

    id: str | None = None
    description: str | None = None
    tags: list[str] = Field([])
    difficulty: str | None = None
    metadata: dict[str, Any] = Field({})
    source_excerpt: Any = None
    input: InputT
    expected: ExpectedT
    oracle: OracleFile | None = None


class QueryInput(FrozenModel):
    query: str


class RagInput(QueryInput):
    retrieved_contexts: list[str] = Field([])


class ExpectedGroundTruth(FrozenModel):
    ground_truth: str


class ClassificationInput(FrozenModel):
    text: str


class ExpectedLabel(FrozenModel):
    label: str


class InstructionInput(FrozenModel):
    instruction: str
    document: str | None = None


class ExpectedRubric(FrozenModel):
    rubric: str


class AgentInput(FrozenModel):
    task: str
    context: dict[str, Any] = Field({})


class DatasetMockResponse(FrozenModel):
    response: Any = None
    latency_ms: float = Field(0, ge=0)
    error: str | None = None


class AgentCase(DatasetCase[AgentInput, dict[str, Any]]):
    tools: dict[str, DatasetMockResponse] = Field({})


_MODEL_BY_CASE_TYPE: dict[CaseType, type[DatasetCase[Any, Any]]] = {
    "qa": DatasetCase[QueryInput, ExpectedGroundTruth],
    "classification": DatasetCase[ClassificationInput, ExpectedLabel],
    "instruction": DatasetCase[InstructionInput, ExpectedRubric],
    "rag": DatasetCase[RagInput, ExpectedGroundTruth],
    "agent": AgentCase,
}
_CASE_TYPE_BY_INPUT_KEY: dict[str, CaseType] = {
    "task": "agent",
    "retrieved_contexts": "rag",
    "instruction": "instruction",
    "text": "classification",
    "query": "qa",
}
"""The first of these keys that a case's `input` has determines its type."""


def load_dataset(path: Path, context: LoadContext) -> None:
    """Add each case of the JSON Lines file `path` to `context`."""
    dataset_path = path.with_name("dataset.json")
    if path.name == "cases.jsonl" and dataset_path.exists():
        dataset_document = read_document(dataset_path)
    else:
        dataset_document = Document(path, {"name": derive_suite_name(path, "cases")})
    case_nodes = read_document(path)
    converter = _CaseConverter(dataset_document, case_nodes)
    for node in case_nodes:
        with context.errors:
            case_type = converter.detect_case_type(node)
            case = node.validate(_MODEL_BY_CASE_TYPE[case_type])
            fields = converter.build_task_fields(node, case, case_type)
            case_id = case.id or context.generate_case_id(
                fields["suite"], case.input.model_dump(exclude_defaults=True)
            )
            context.add_task(node, id=sanitize_name(case_id), format=f"supereval-{case_type}", **fields)


class _CaseConverter:
    """Converts the cases of one dataset to `Task` fields. The prompts that it builds are part of digests."""

    def __init__(self, dataset_document: Document, case_nodes: Document) -> None:
        self._dataset = dataset_document.validate(Dataset)
        if not case_nodes.value:
            raise case_nodes.build_error("the dataset has no cases; add one case per line")
        thresholds = self._dataset.thresholds
        self._task_thresholds = Thresholds(
            **thresholds.model_dump(include=set(Thresholds.model_fields), exclude_unset=True)
        )
        self._declared_tools = {
            tool.name: dataset_document["tools"][index].validate(Tool, tool.model_dump(exclude={"name"}))
            for index, tool in enumerate(self._dataset.tools)
        }
        used_labels = (node.find_nearest("expected", "label").get_literal_value() for node in case_nodes)
        self._labels = self._dataset.labels or sorted(
            {label for label in used_labels if isinstance(label, str)}
        )
        # A RAG case without `retrieved_contexts` is identified only by the thresholds or the other cases.
        self._is_rag = "require_contains" in thresholds.model_fields_set or any(
            "retrieved_contexts" in _get_input_mapping(node) for node in case_nodes
        )
        self._converters: dict[CaseType, Callable[[Document, Any], dict[str, Any]]] = {
            "qa": self._convert_qa_case,
            "classification": self._convert_classification_case,
            "instruction": self._convert_instruction_case,
            "rag": self._convert_rag_case,
            "agent": self._convert_agent_case,
        }

    def detect_case_type(self, node: Document) -> CaseType:
        """Return the dataset's `type`, or else infer the type from the `input` keys of the case at `node`."""
        if self._dataset.type:
            return self._dataset.type
        case_input = _get_input_mapping(node)
        for key, case_type in _CASE_TYPE_BY_INPUT_KEY.items():
            if key in case_input:
                return "rag" if case_type == "qa" and self._is_rag else case_type
        raise node.build_error(
            "cannot infer the case's type; add an `input` with a `query`, `text`, `instruction` or `task`"
        )

    def build_task_fields(
        self, node: Document, case: DatasetCase[Any, Any], case_type: CaseType
    ) -> dict[str, Any]:
        """Return the `Task` fields of `case`, parsed from `node`, except `id` and `format`."""
        fields: dict[str, Any] = {
            "suite": sanitize_name(self._dataset.name),
            "description": case.description or "",
            "tags": list(dict.fromkeys(self._dataset.tags + case.tags)),
            "difficulty": case.difficulty,
            "metadata": case.metadata,
            "thresholds": self._task_thresholds,
            "baseline_vars": {
                key: value for key, value in vars(case.input).items() if value and isinstance(value, str)
            },
        }
        fields |= self._converters[case_type](node, case)
        fields["expected"] = node["expected"].validate(Expected, fields["expected"])
        if case.oracle:
            fields["oracle"] = Oracle(**vars(case.oracle))
        return fields

    def _convert_qa_case(
        self, node: Document, case: DatasetCase[QueryInput, ExpectedGroundTruth]
    ) -> dict[str, Any]:
        ground_truth = case.expected.ground_truth
        correctness_check = {
            "id": "correct",
            "type": "answer_correctness",
            "expected": ground_truth,
            "optional": True,
        }
        return {
            "prompt": case.input.query,
            "expected": {"answer": ground_truth, "judge": [correctness_check]},
            "oracle": Oracle(answer=ground_truth),
        }

    def _convert_classification_case(
        self, node: Document, case: DatasetCase[ClassificationInput, ExpectedLabel]
    ) -> dict[str, Any]:
        instruction = (
            f"Label the text below. Answer with one of these, and no more: {', '.join(self._labels)}."
        )
        return {
            "prompt": f"{instruction}\n\n{case.input.text}",
            "context": {"text": case.input.text, "labels": self._labels},
            "expected": {"answer": case.expected.label, "answer_match": "label", "labels": self._labels},
            "oracle": Oracle(answer=case.expected.label),
        }

    def _convert_instruction_case(
        self, node: Document, case: DatasetCase[InstructionInput, ExpectedRubric]
    ) -> dict[str, Any]:
        return {
            "prompt": "\n\n".join(filter(None, [case.input.instruction, case.input.document])),
            "context": case.input.model_dump(exclude_none=True),
            "expected": {"rubric": case.expected.rubric},
        }

    def _convert_rag_case(
        self, node: Document, case: DatasetCase[RagInput, ExpectedGroundTruth]
    ) -> dict[str, Any]:
        ground_truth = case.expected.ground_truth
        contexts = case.input.retrieved_contexts
        thresholds = self._dataset.thresholds
        correctness_check = {
            "id": "correct",
            "type": "answer_correctness",
            "expected": ground_truth,
            "min_score": thresholds.min_answer_correctness_score,
            "optional": thresholds.require_contains,
        }
        faithfulness_check = {
            "id": "faithful",
            "type": "faithfulness",
            "contexts": contexts,
            "optional": True,
            "min_score": thresholds.min_faithfulness_score or 0,
        }
        passages = [f"[{number}] {passage}" for number, passage in enumerate(contexts, 1)] or ["(none)"]
        instruction = 'Answer from these passages alone. If they do not hold the answer, say "I don\'t know".'
        return {
            "prompt": "\n\n".join([instruction, *passages, f"Question: {case.input.query}"]),
            "context": case.input.model_dump(),
            "expected": {
                "answer": ground_truth if thresholds.require_contains else None,
                "judge": [correctness_check, faithfulness_check],
            },
            "oracle": Oracle(answer=ground_truth),
        }

    def _convert_agent_case(self, node: Document, case: AgentCase) -> dict[str, Any]:
        return {
            "prompt": case.input.task,
            "context": case.input.context,
            "tools": self._build_agent_tools(node, case),
            "expected": self._build_agent_checks(node["expected"]),
        }

    def _build_agent_tools(self, node: Document, case: AgentCase) -> dict[str, Tool]:
        """Return the mock tools of `case`, with the descriptions and schemas that the dataset declares."""
        tools = {}
        for name, mock in case.tools.items():
            response = {"error": mock.error} if mock.error else {"response": mock.response}
            # Braces in a recorded response are data, not a template.
            tool = node["tools"][name].validate(
                Tool, response | {"latency_ms": mock.latency_ms, "template": False}
            )
            if name in self._declared_tools:
                tool = tool.apply_to_base(self._declared_tools[name])
            tools[name] = tool
        return tools

    def _build_agent_checks(self, expected_node: Document) -> dict[str, Any]:
        """Return the checks at `expected_node`, with `rubric` and `llm_judge` converted to `judge` checks."""
        thresholds = self._dataset.thresholds
        checks = restore_literals(expected_node)
        is_judged = checks.get("answer_match") == "llm_judge"
        judge_checks = []
        if rubric := checks.pop("rubric", None):
            judge_checks.append(
                {
                    "id": "rubric",
                    "criterion": rubric,
                    "expected": checks.pop("answer", None) if is_judged else None,
                    "optional": not is_judged,
                    "min_score": thresholds.min_answer_score,
                }
            )
        if is_judged and (answer := checks.pop("answer", None)):
            judge_checks.append(
                {
                    "id": "correct",
                    "type": "answer_correctness",
                    "expected": answer,
                    "min_score": thresholds.min_answer_score,
                }
            )
        if not thresholds.min_answer_score:
            checks.pop("answer", None)
        if thresholds.min_reasoning_score is not None:
            criterion = "Each step follows from the one before, and relies only on what the tools returned."
            judge_checks.append(
                {
                    "id": "reasoning",
                    "type": "judge_thread",
                    "criterion": criterion,
                    "optional": True,
                    "min_score": thresholds.min_reasoning_score,
                }
            )
        own_checks = checks.get("judge", [])
        if judge_checks and isinstance(own_checks, list):
            checks["judge"] = own_checks + judge_checks
        return checks


def _get_input_mapping(node: Document) -> dict[str, Any]:
    """Return the unvalidated `input` of the case at `node`, or the case itself if it has no such key."""
    case_input = node.find_nearest("input").value
    return case_input if isinstance(case_input, dict) else {}
