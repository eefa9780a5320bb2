"""Loads suite files."""

from typing import Any

from proctor.tasks.formats.context import LoadContext
from proctor.tasks.formats.expected_block import reject_omitted_checks, restore_literals
from proctor.tasks.formats.matrix import expand_matrix
from proctor.tasks.formats.schema import (
    SuiteCase,
    SuiteFile,
)
from proctor.tasks.formats.settings_layer import SettingsLayer, complete_task_fields
from proctor.tasks.model import Oracle
from proctor.tasks.naming import derive_suite_name
from proctor.tasks.parsing.document import Document


def read_suite_defaults(
    document: Document, context: LoadContext, model: type[SuiteFile] = SuiteFile
) -> SettingsLayer:
    """Validate the suite `document` against `model`, and return the settings that its cases inherit."""
    suite = document.validate(model)
    reject_omitted_checks(document)
    if not isinstance(suite.cases, list) or not suite.cases:
        raise document["cases"].build_error(
            f"`cases` must be a list of one or more cases, got {suite.cases!r:.60}; start each with `- id:`"
        )
    suite_fields = {
        "suite": suite.id or derive_suite_name(document.path, "suite"),
        "thresholds": suite.thresholds,
    }
    layer = SettingsLayer(context, document.path.parent, document.path.parent, suite_fields)
    layer = layer.apply_settings(document, suite).apply_mocks(document, suite)
    layer.task_fields.pop("description", None)  # It describes the suite, not each case.
    if suite.expected is not None:
        layer.parse_expected(document["expected"])  # Reports an error once, instead of once per case.
        layer.expected_defaults.update(restore_literals(document["expected"]))
    return layer


def build_case_fields(node: Document, case: SuiteCase, layer: SettingsLayer) -> dict[str, Any]:
    """Return the `Task` fields of `case`, parsed from `node`. `layer` already includes its settings."""
    reject_omitted_checks(node)
    layer = layer.apply_mocks(node, case)
    fields = layer.task_fields | {"id": case.id, "prompt": case.prompt or ""}
    if case.prompt is None and case.messages:
        last_message = case.messages[-1]
        if last_message.role != "user":
            raise node["messages"].build_error(
                f"the last message has role {last_message.role!r}; end with a user message, or add a `prompt`"
            )
        fields["messages"] = case.messages[:-1]
        fields["prompt"] = last_message.content
    if case.expected is not None:
        fields["expected"] = layer.parse_expected(node["expected"])
    elif layer.expected_defaults:
        fields["expected"] = layer.parse_expected(Document(node.path, {}, node.line))
    if case.oracle:
        fields["oracle"] = Oracle(**vars(case.oracle))
    return complete_task_fields(fields, layer)


def load_suite(document: Document, context: LoadContext) -> None:
    """Add each case of the suite `document` to `context`."""
    suite_layer = read_suite_defaults(document, context)
    for template_node in document["cases"]:
        with context.errors:
            for node in expand_matrix(template_node):
                case = node.validate(SuiteCase)
                layer = suite_layer.apply_settings(node, case)
                context.add_task(node, **build_case_fields(node, case, layer))
