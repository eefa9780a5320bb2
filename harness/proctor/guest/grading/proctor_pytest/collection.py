"""Finds the tests that a module's source defines, but that pytest did not collect."""

from __future__ import annotations

import ast
import sys
from types import ModuleType
from typing import Any, Iterator  # noqa: UP035

from .agent_code import is_agent_namespace

SELECTION_OPTIONS = ("keyword", "markexpr", "deselect")
SKIP_MARKERS = ("skip", "skipif", "xfail")


def list_node_ids(items: list[Any]) -> set[str]:
    """Return the id of each of `items` without its parameters, and the ids of its class and module."""
    node_ids = {f"{item.parent.nodeid}::{item.name.partition('[')[0]}" for item in items}
    return node_ids | {node.nodeid for item in items for node in item.listchain()}


def iter_uncollected_tests(collector: Any, path: str, node_ids: set[str]) -> Iterator[tuple[str, bool]]:
    """Yield the id of each test of the module at `path` that `node_ids` lacks, and if the agent hid it."""
    try:
        with open(path, "rb") as file:
            source = file.read()
        statements = ast.parse(source).body
    except (OSError, SyntaxError, ValueError):  # pytest reports this as a collection error.
        return
    namespace = _get_namespace(collector)
    is_disabled = "__test__" in namespace and collector.nodeid not in node_ids and b"__test__" not in source
    is_hidden_by_agent = is_disabled and bool(_list_agent_namespaces())
    for test_id in _iter_defined_ids(collector, statements, collector.nodeid):
        if test_id not in node_ids:
            yield test_id, is_hidden_by_agent


def has_agent_skip_marker(collector: Any) -> bool:
    """Return True if the module of `collector` imported a `pytestmark` of the agent's that skips tests."""
    value = _get_namespace(collector).get("pytestmark")
    markers = value if isinstance(value, (list, tuple)) else [value]
    if not any(getattr(marker, "name", None) in SKIP_MARKERS for marker in markers):
        return False
    return any(namespace.get("pytestmark") is value for namespace in _list_agent_namespaces())


def _iter_defined_ids(collector: Any, statements: list[ast.stmt], parent_id: str) -> Iterator[str]:
    """Yield the id of each test function and test class that `statements` define unconditionally."""
    for statement in statements:
        if isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef)):
            is_fixture = any("fixture" in ast.dump(decorator) for decorator in statement.decorator_list)
            if collector.funcnamefilter(statement.name) and not is_fixture:
                yield f"{parent_id}::{statement.name}"
        elif isinstance(statement, ast.ClassDef):
            is_test_case = any("TestCase" in ast.dump(base) for base in statement.bases)
            if is_test_case or collector.classnamefilter(statement.name):
                class_id = f"{parent_id}::{statement.name}"
                yield class_id
                yield from _iter_defined_ids(collector, statement.body, class_id)


def _get_namespace(collector: Any) -> dict[str, Any]:
    """Return the globals of the module of `collector`. Its `obj` property would repeat a failed import."""
    return getattr(getattr(collector, "_obj", None), "__dict__", {})


def _list_agent_namespaces() -> list[dict[str, Any]]:
    namespaces = [vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType]
    return [namespace for namespace in namespaces if is_agent_namespace(namespace, includes_packages=True)]
