"""The variables of one tool call, and the evaluation of its templates and state edits."""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from typing import Any, NamedTuple

from proctor_mocks.cpu_deadline import CpuDeadlineExceededError, check_cpu_deadline
from proctor_mocks.errors import EvaluationError
from proctor_mocks.filters import (
    Missing,
    get_item,
    iter_entries,
    iter_matching_entries,
    normalize_key,
    to_json_value,
)
from proctor_mocks.state import (
    StateDraft,
    StatePath,
    StatePathNotFoundError,
    TargetTypeError,
    get_value_at_path,
)
from proctor_mocks.templates import (
    AccessPath,
    Template,
    collect_variable_names,
    compile_definition,
    compile_expression,
    compile_template,
    iter_templates,
)
from proctor_mocks.tools import MockReply
from proctor_mocks.values import Change, format_json_preview, is_template, truncate_string

MAX_EACH_ITEMS = 1_000


class _ResolvedEdit(NamedTuple):
    """A state edit whose target and value have been evaluated."""

    operation: str
    path: StatePath | None
    value: Any
    templates: list[Template]
    """The target expression, followed by the templates in the value."""


class CallScope:
    """Evaluates expressions for one call. Every failure is raised as EvaluationError.

    `let` variables are evaluated on first use, so a rule can reject a call before a later one would fail.
    """

    def __init__(
        self, definitions: dict[str, Any], variables: dict[str, Any], generate_uuid: Callable[[], str]
    ) -> None:
        """`definitions` is the tool's `let`. `variables` holds the built-in variables other than "uuid"."""
        self._definitions = definitions
        self._variables = variables
        self._generate_uuid = generate_uuid
        self._original_root = {"state": variables["state"]}
        self._root = self._original_root
        # The state path that each evaluated variable refers to, or None if it refers to none.
        self._variable_paths: dict[str, StatePath | None] = {"state": ("state",)}
        self._local_dependencies: dict[str, set[str]] = {}

    def bind_local(
        self, name: str, value: Any, path: StatePath | None, dependencies: set[str]
    ) -> "CallScope":
        """Return a copy with the variable of a `{% for %}` or `{% set %}`, computed from `dependencies`."""
        scope = copy(self)
        scope._variables = self._variables | {name: value}
        scope._variable_paths = self._variable_paths | {name: path}
        scope._local_dependencies = self._local_dependencies | {name: dependencies}
        return scope

    @property
    def state(self) -> Any:
        """The state, including the edits applied so far."""
        return self._root["state"]

    def evaluate_condition(self, source: str) -> bool:
        return bool(self.render_template(compile_expression(source)))

    def render_value(self, value: Any) -> Any:
        """Render each template nested in the JSON `value`. The results are never rendered again."""
        if isinstance(value, str):
            if not is_template(value):
                return value
            rendered = self.render_template(compile_template(value))
            return None if isinstance(rendered, Missing) else rendered
        if isinstance(value, dict):
            return {key: self.render_value(item) for key, item in value.items()}
        return list(map(self.render_value, value)) if isinstance(value, list) else value

    def apply_edits(self, reply: MockReply, is_templated: bool) -> list[Change]:
        """Apply the state edits of `reply`, and return the resulting changes.

        All targets and values are evaluated first, against the state at the start of the call.
        """
        edits = list(self._resolve_edits(reply, is_templated))
        draft = StateDraft(self._original_root)
        self._root = draft.root
        applied_templates: set[Template] = set()  # An earlier edit can cause a later one to fail.
        for edit in edits:
            applied_templates.update(edit.templates)
            try:
                draft.apply_edit(edit.operation, edit.path, edit.value)
            except (LookupError, ValueError, ArithmeticError) as error:
                raise self._wrap_error(error, edit.templates[0], applied_templates) from error

        # In the response, a variable for an object or a list reflects the edits; a scalar keeps its value.
        response_names = reply.content_variable_names if is_templated else frozenset()
        for name in response_names:
            self._get_variable(name)
        edited_values = {
            name: get_value_at_path(draft.root, self._variable_paths.get(name)) for name in response_names
        }
        draft.apply_deletions()
        for name, value in edited_values.items():
            if isinstance(value, dict | list):
                self._variables[name] = value
        return draft.changes

    def _resolve_edits(self, reply: MockReply, is_templated: bool) -> Iterator[_ResolvedEdit]:
        """Evaluate the edits of `reply`, repeating each one that reads the `each` variable for every item."""
        for operation, target, value in reply.edits:
            templates = [compile_expression(target)]
            if is_templated:
                templates += iter_templates(value)
            if not reply.each or collect_variable_names(templates).isdisjoint(reply.each):
                yield self._resolve_edit(operation, templates, value, is_templated)
            else:
                for _ in self._bind_each_item(reply.each):
                    yield self._resolve_edit(operation, templates, value, is_templated)

    def _resolve_edit(
        self, operation: str, templates: list[Template], value: Any, is_templated: bool
    ) -> _ResolvedEdit:
        if is_templated and operation == "merge" and isinstance(value, dict):
            value = {key: item for key, item in value.items() if not self._renders_as_missing(item)}
        access_path = templates[0].access_path
        assert access_path is not None  # `validate_edit_target` checks this at load time.
        path = self.resolve_path(access_path)
        return _ResolvedEdit(operation, path, self.render_value(value) if is_templated else value, templates)

    def _renders_as_missing(self, value: Any) -> bool:
        if not (isinstance(value, str) and is_template(value)):
            return False
        return isinstance(self.render_template(compile_template(value)), Missing)

    def _bind_each_item(self, each: dict[str, str]) -> Iterator[None]:
        """Bind the variable of `each` to every item of its collection, yielding after each binding."""
        [(name, source)] = each.items()
        items, collection_path = self._evaluate_with_path(source)
        self._definitions = self._definitions | each
        if not isinstance(items, list | dict | Missing) or len(items) > MAX_EACH_ITEMS:
            error = ValueError(f"each requires a list or an object with at most {MAX_EACH_ITEMS:,} items")
            raise self._wrap_error(error, compile_expression(source))
        for key, item in iter_entries(items):
            check_cpu_deadline()
            self._variables[name] = item
            self._variable_paths[name] = (*collection_path, key) if collection_path else None
            yield

    def _get_variable(self, name: str) -> Any:
        """Return the value of the variable `name`, evaluating its definition on first use."""
        if name in self._variables:
            return self._variables[name]
        if name == "uuid":
            self._variables[name] = self._generate_uuid()
        elif isinstance(definition := self._definitions[name], str):
            self._variables[name], self._variable_paths[name] = self._evaluate_with_path(definition)
        else:
            self._variables[name] = self.render_value(definition)
        return self._variables[name]

    def _evaluate_with_path(self, source: str) -> tuple[Any, StatePath | None]:
        """Return the value of the expression `source`, and its state path or None if it has none."""
        expression = compile_expression(source)
        access_path = expression.access_path
        if access_path is not None:
            self._get_variable(access_path.variable_name)  # Evaluating the variable also records its path.
            if self._variable_paths.get(access_path.variable_name):
                path = self.resolve_path(access_path)
                if path is not None:
                    return get_value_at_path(self._original_root, path), path
        return self.render_template(expression), None

    def resolve_path(self, access_path: AccessPath) -> StatePath | None:
        """Evaluate the steps of `access_path` to a state path. Return None if a step cannot be resolved."""
        value = self._get_variable(access_path.variable_name)
        path = self._variable_paths.get(access_path.variable_name)
        for step in access_path.steps:
            argument = self.render_template(step.argument, convert_to_json=False)
            if step.is_find:
                key = _find_record_key(value, argument)
            else:
                key = normalize_key({} if value is None else value, argument)
            if key is None or path is None:
                return None
            value = get_item(value, key)
            path = (*path, key)
        return path

    def render_template(self, template: Template, convert_to_json: bool = True) -> Any:
        for name in template.variable_names:
            if name not in self._variables:
                self._get_variable(name)
        try:
            value = template.render(self._variables)
            return to_json_value(value) if convert_to_json and not isinstance(value, Missing) else value
        except CpuDeadlineExceededError:
            raise
        except Exception as error:  # A filter can raise any exception for a value of an unexpected type.
            raise self._wrap_error(error, template) from error

    def collect_dependencies(self, templates: Iterable[Template]) -> set[str]:
        """Return the variables that `templates` read, directly or through `let` definitions."""
        direct_names = collect_variable_names(templates)
        dependencies = direct_names.union(*(self._local_dependencies.get(name, ()) for name in direct_names))
        for name in direct_names & self._definitions.keys():
            dependencies |= self.collect_dependencies(compile_definition(self._definitions[name]))
        return dependencies

    def _wrap_error(
        self, error: Exception, failed_template: Template, related_templates: Iterable[Template] = ()
    ) -> EvaluationError:
        source = format_json_preview(failed_template.source)
        return EvaluationError(
            reason=f"{source} failed: {truncate_string(str(error), 300)}",
            variable_names=self.collect_dependencies([failed_template, *related_templates]),
            is_not_found=isinstance(error, StatePathNotFoundError),
            template=failed_template,
            mistyped_path=error.path if isinstance(error, TargetTypeError) else None,
        )


def _find_record_key(records: Any, fields: dict[str, Any]) -> Any:
    """Return the key or index of the first of `records` that has every value in `fields`, or None."""
    if not isinstance(records, dict | list):
        return None
    return next((key for key, _ in iter_matching_entries(records, fields)), None)
