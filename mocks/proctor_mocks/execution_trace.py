"""Replays a template's statements, to list each expression that it evaluates and that expression's scope."""

from collections.abc import Generator, Iterator
from functools import cached_property
from typing import Any

from jinja2 import nodes

from proctor_mocks.cpu_deadline import check_cpu_deadline
from proctor_mocks.filters import Missing, iter_entries
from proctor_mocks.scope import CallScope
from proctor_mocks.state import StatePath
from proctor_mocks.templates import Template

_Step = tuple[CallScope, nodes.Expr]


class ExecutionTrace:
    """The expressions of `template` in the order of evaluation. Stop iterating at the first that fails."""

    def __init__(self, template: Template, scope: CallScope) -> None:
        self._template = template
        self._scope = scope

    def __iter__(self) -> Iterator[_Step]:
        return self._trace_statements(self._scope, self._template.statements)

    def _trace_statements(
        self, scope: CallScope, statements: list[nodes.Node]
    ) -> Generator[_Step, None, CallScope]:
        """Yield the steps of `statements`, and return `scope` with the variables that they set."""
        for statement in statements:
            match statement:
                case nodes.Output(nodes=children):
                    yield from (
                        (scope, node) for node in children if not isinstance(node, nodes.TemplateData)
                    )
                case nodes.If():
                    body = statement.else_
                    for branch in (statement, *statement.elif_):
                        if (yield from self._trace_expression(scope, branch.test)):
                            body = branch.body
                            break
                    scope = yield from self._trace_statements(scope, body)
                case nodes.Assign(target=target, node=nodes.Expr() as source):
                    value = yield from self._trace_expression(scope, source)
                    scope = self._bind_target(
                        scope, target, value, source, self._resolve_field(scope, source)
                    )
                case nodes.For():
                    yield from self._trace_loop(scope, statement)
        return scope

    def _trace_expression(self, scope: CallScope, node: nodes.Node) -> Generator[_Step, None, Any]:
        """Yield the step of `node`, and return its value."""
        assert isinstance(node, nodes.Expr)
        yield scope, node
        return scope.render_template(self._template.compile_subexpression(node), convert_to_json=False)

    def _trace_loop(self, scope: CallScope, loop: nodes.For) -> Iterator[_Step]:
        assert isinstance(loop.iter, nodes.Expr)
        collection = yield from self._trace_expression(scope, loop.iter)
        if collection is None or isinstance(collection, int | float):
            yield scope, nodes.Filter(loop.iter, "list", [], [], None, None)  # It fails as the loop did.
            return
        list_path = self._container_paths.get(id(collection)) if isinstance(collection, list) else None
        item_count = 0
        for index, item in enumerate(collection):
            check_cpu_deadline()
            item_path = (*list_path, index) if list_path else None
            item_scope = self._bind_target(scope, loop.target, item, loop.iter, item_path)
            if loop.test is None or (yield from self._trace_expression(item_scope, loop.test)):
                item_count += 1
                counters = {"index": item_count, "index0": item_count - 1, "first": item_count == 1}
                yield from self._trace_statements(
                    item_scope.bind_local("loop", counters, None, {"args"}), loop.body
                )
        if not item_count:
            yield from self._trace_statements(scope, loop.else_)

    def _resolve_field(self, scope: CallScope, node: nodes.Expr) -> StatePath | None:
        """Return the state path of `node` if it ends in a literal field name, which no agent chooses."""
        access_path = self._template.compile_subexpression(node).access_path
        return scope.resolve_path(access_path) if access_path and isinstance(node, nodes.Getattr) else None

    def _bind_target(
        self, scope: CallScope, target: nodes.Node, value: Any, source: nodes.Expr, path: StatePath | None
    ) -> CallScope:
        """Return `scope` with `value`, which comes from `source` and is at `path`, assigned to `target`."""
        dependencies = scope.collect_dependencies([self._template.compile_subexpression(source)])
        if isinstance(target, nodes.Name):
            return scope.bind_local(
                target.name, value, self._container_paths.get(id(value), path), dependencies
            )
        items = iter(value if isinstance(value, list | tuple | dict | str) else ())
        for element in target.iter_child_nodes():
            scope = self._bind_target(scope, element, next(items, Missing()), source, None)
        return scope

    @cached_property
    def _container_paths(self) -> dict[int, StatePath]:
        """The path of each object and list in the state by its identity, which filters preserve."""
        paths: dict[int, StatePath] = {}
        pending: list[tuple[StatePath, Any]] = [(("state",), self._scope.state)]
        while pending:
            path, value = pending.pop()
            if isinstance(value, dict | list):
                paths[id(value)] = path
                pending += (((*path, key), item) for key, item in iter_entries(value))
        return paths
