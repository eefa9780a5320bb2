"""Decides whether a failed expression is certainly the task's defect, from where its operands came from.

An expression that reads `args` can fail on a value that the agent had no part in, as `args.qty * state.price`
does if the task's price is a string. In doubt the answer is no, so that an agent cannot replace its reward of
0 with an error.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

from jinja2 import nodes

from proctor_mocks.errors import EvaluationError
from proctor_mocks.execution_trace import ExecutionTrace
from proctor_mocks.filters import Missing, get_item
from proctor_mocks.http_messages import REQUEST_VARIABLES
from proctor_mocks.scope import CallScope
from proctor_mocks.state import StatePath, get_value_at_path
from proctor_mocks.templates import Template
from proctor_mocks.tools import Tool
from proctor_mocks.values import is_json_equal, is_number

_MAX_TRACE_STEPS = 2_000
_NUMERIC_STRING = re.compile(r"\W{0,2}\d[\d,]*(\.\d+)?")

_VARYING_NAMES = {"args", "call", "state", *REQUEST_VARIABLES}


class _Operand(NamedTuple):
    node: nodes.Expr
    template: Template
    value: Any


@dataclass(frozen=True)
class DefectDetector:
    """Analyzes an EvaluationError that `scope` raised in a call to `tool`."""

    scope: CallScope
    tool: Tool
    tools: Mapping[str, Tool]
    initial_state: Any

    def is_task_defect(self, error: EvaluationError) -> bool:
        for scope, node in islice(ExecutionTrace(error.template, self.scope), _MAX_TRACE_STEPS):
            detector = replace(self, scope=scope)
            if path := error.mistyped_path:
                return self._is_initial_value(node, path, get_value_at_path({"state": scope.state}, path))
            if detector._evaluate_operand(error.template, node) is None:
                return detector._is_defective_expression(error.template, node)
        return False

    def _evaluate_operand(self, template: Template, node: nodes.Expr) -> _Operand | None:
        """Evaluate `node`, a part of `template`. Return None if that fails."""
        subexpression = template.compile_subexpression(node)
        try:
            value = self.scope.render_template(subexpression)
        except EvaluationError:
            return None
        return _Operand(node, subexpression, value)

    def _is_defective_expression(self, template: Template, node: nodes.Expr) -> bool:
        """Find the innermost failing part of `node`, and return whether the task supplied its bad operand."""
        children = list(_iter_operand_nodes(node))
        if isinstance(node, nodes.CondExpr) and (test := self._evaluate_operand(template, node.test)):
            children = children[1:2] if test.value else children[2:]
        operands = []
        for child in children:
            operand = self._evaluate_operand(template, child)
            if operand is None:
                return self._is_defective_expression(template, child)
            operands.append(operand)
        if not isinstance(node, nodes.BinExpr | nodes.UnaryExpr | nodes.Compare):
            return bool(operands) and all(map(self._is_fixed_value, operands))
        non_numbers = [operand for operand in operands if not is_number(operand.value)]
        if not non_numbers:
            is_division = isinstance(node, nodes.Div | nodes.FloorDiv | nodes.Mod)
            return is_division and operands[-1].value == 0 and self._is_fixed_value(operands[-1])
        if all(map(self._has_fixed_type, operands)):
            return True
        # A string or a list is a valid operand of these, if the agent sends the same type as the other.
        if isinstance(node, nodes.Add | nodes.Compare):
            non_numbers = [
                operand
                for operand in non_numbers
                if not isinstance(operand.value, str | list | dict) or _is_numeric_string(operand.value)
            ]
        return any(map(self._has_fixed_type, non_numbers))

    def _has_fixed_type(self, operand: _Operand) -> bool:
        """Return whether the task determined the type of `operand`: by its value, or by `parameters`."""
        match operand.node:
            case nodes.Getattr(node=nodes.Name(name="args"), attr=name):
                properties = (self.tool.parameters or {}).get("properties", {})
                if not isinstance(operand.value, Missing):
                    return isinstance(get_item(properties.get(name), "type"), str)
                # The schema does not mention the argument, so no agent would send it.
                return bool(properties) and name not in str(self.tool.parameters)
        return self._is_fixed_value(operand)

    def _is_fixed_value(self, operand: _Operand) -> bool:
        """Return whether `operand` is a constant, or a value of the initial state."""
        if not self.scope.collect_dependencies([operand.template]) & _VARYING_NAMES:
            return True
        access_path = operand.template.access_path
        try:
            path = self.scope.resolve_path(access_path) if access_path else None
        except EvaluationError:
            return False
        return path is not None and self._is_initial_value(operand.node, path, operand.value)

    def _is_initial_value(self, node: nodes.Expr, path: StatePath, value: Any) -> bool:
        """Return whether `value`, which `node` selects at `path`, is as the task's initial state has it."""
        initial_root = {"state": self.initial_state}
        is_named_field = isinstance(node, nodes.Getattr)
        if isinstance(value, Missing):
            return (
                is_named_field
                and isinstance(get_value_at_path(initial_root, path[:-1]), dict)
                and isinstance(get_value_at_path(initial_root, path), Missing)
                and not self._may_create_key(str(path[-1]))
            )
        if not is_json_equal(value, get_value_at_path(initial_root, path)):
            return False
        # With `record[args.field]`, the agent may have selected a field that is not meant to be a number.
        return not isinstance(node, nodes.Getitem) or _is_numeric_string(value)

    def _may_create_key(self, key: str) -> bool:
        """Return whether an edit of another tool names `key`, so that the agent could have created it."""
        return any(
            key in str(edit)
            for tool in self.tools.values()
            if tool is not self.tool or tool.rules
            for edit in tool.iter_all_edits()
        )


def _iter_operand_nodes(node: nodes.Node) -> Iterator[nodes.Expr]:
    """Yield the nearest subexpressions of `node`, in the order of evaluation."""
    for child in node.iter_child_nodes():
        if isinstance(child, nodes.Expr) and not isinstance(child, nodes.Slice):
            yield child
        else:
            yield from _iter_operand_nodes(child)


def _is_numeric_string(value: Any) -> bool:
    return isinstance(value, str) and bool(_NUMERIC_STRING.fullmatch(value))
