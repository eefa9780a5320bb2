"""Loads Supersimple suites: prompts with judge checks. They may also use Proctor's own keys."""

import re
from typing import Any

from pydantic import Field

from proctor.tasks.formats.context import LoadContext
from proctor.tasks.formats.expected_block import restore_literals
from proctor.tasks.formats.schema import SuiteCase, SuiteFile
from proctor.tasks.formats.suite import build_case_fields, read_suite_defaults
from proctor.tasks.model import Count
from proctor.tasks.parsing.diagnostics import suggest_alternative
from proctor.tasks.parsing.document import Document
from proctor_mocks.tools import Tool
from proctor_verifier.expected import Expected, JudgeCheck

_SUPERSIMPLE_KEYS = {"checks", "judgeGuidance", "requiredPasses"}


class SupersimpleSuite(SuiteFile):
    required_passes: Count | None = Field(None, alias="requiredPasses")
    judge_guidance: str | None = Field(None, alias="judgeGuidance")


class SupersimpleCase(SuiteCase):
    required_passes: Count | None = Field(None, alias="requiredPasses")
    judge_guidance: str | None = Field(None, alias="judgeGuidance")
    checks: list[JudgeCheck] = Field([])
    sources: list[str] | None = None
    research: bool = False


def is_supersimple(suite: Any) -> bool:
    """Return True if the unvalidated `suite`, or one of its cases, has a key specific to Supersimple."""
    if not isinstance(suite, dict) or not isinstance(suite.get("cases"), list):
        return False
    return any(
        isinstance(value, dict) and _SUPERSIMPLE_KEYS & set(value) for value in [suite, *suite["cases"]]
    )


def load_supersimple(document: Document, context: LoadContext) -> None:
    """Add each case of the Supersimple suite `document` to `context`."""
    suite_layer = read_suite_defaults(document, context, SupersimpleSuite)
    for node in document["cases"]:
        with context.errors:
            case = node.validate(SupersimpleCase)
            layer = suite_layer.apply_settings(node, case)
            fields = build_case_fields(node, case, layer)
            if case.checks:
                expected = fields.get("expected") or layer.parse_expected(Document(node.path, {}, node.line))
                fields["expected"] = _append_judge_checks(expected, node["checks"])
            agent_context = case.model_dump(include={"sources", "research"}, exclude_unset=True)
            fields["context"] = fields.get("context", {}) | agent_context
            if case.sources is not None and fields.get("tools"):
                fields["tools"] = _filter_tools_by_source(node["sources"], case.sources, fields["tools"])
            context.add_task(node, format="supersimple", **fields)


def _append_judge_checks(expected: Expected, checks_node: Document) -> Expected:
    """Return `expected`, revalidated with the checks at `checks_node` appended to its `judge`."""
    judge_checks = expected.judge + [
        check.validate(JudgeCheck, restore_literals(check)) for check in checks_node
    ]
    explicit_fields = {name: getattr(expected, name) for name in expected.model_fields_set}
    return checks_node.validate(Expected, explicit_fields | {"judge": judge_checks})


def _filter_tools_by_source(node: Document, sources: list[str], tools: dict[str, Tool]) -> dict[str, Tool]:
    """Return the `tools` that match one of `sources`. The source `dwh` matches `dwh` and `dwh_query`."""
    selected_names = set()
    for index, source in enumerate(sources):
        matching_names = {name for name in tools if re.match(rf"{re.escape(source)}($|[_.-])", name)}
        if not matching_names:
            remedy = suggest_alternative(source, tools)
            raise node[index].build_error(f"no tool is named {source} or {source}_...; {remedy}")
        selected_names |= matching_names
    return {name: tool for name, tool in tools.items() if name in selected_names}
