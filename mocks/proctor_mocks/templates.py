"""Expressions and templates: Jinja syntax over JSON, in which only the listed filters can be called."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, cached_property, wraps
from graphlib import CycleError, TopologicalSorter
from io import StringIO
from operator import itemgetter
from typing import Any, NamedTuple

from jinja2 import TemplateSyntaxError, meta, nodes
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from proctor_mocks import filters
from proctor_mocks.cpu_deadline import check_cpu_deadline
from proctor_mocks.http_messages import REQUEST_VARIABLES
from proctor_mocks.values import format_json_preview, is_template, iter_strings, suggest_name

SymbolTable = Mapping[str, bool]
"""Maps each defined variable to whether it refers to a path in the state."""

BUILTIN_SYMBOLS: SymbolTable = {
    "state": True,
    **dict.fromkeys(("args", "now", "call", "uuid", *REQUEST_VARIABLES), False),
}
MAX_OUTPUT_CHARS = 20_000_000
_MAX_ATTRIBUTE_CHARS = 200
_ALLOWED_JINJA_FILTERS = (
    "abs capitalize dictsort first float format int items join last length list lower map max min reject "
    "rejectattr replace reverse round select selectattr sort title trim truncate unique upper urlencode"
)
# The cost of these filters grows with the values of their arguments, so an agent must not control those.
_FILTERS_WITH_CONSTANT_ARGUMENTS = ("join", "replace", "round")
_RESULT_VARIABLE = "_result"


class _JsonEnvironment(ImmutableSandboxedEnvironment):
    """A Jinja environment whose attribute access, subscripts and arithmetic operate on JSON data only."""

    intercepted_binops = frozenset(filters.OPERATORS)

    def getitem(self, obj: Any, argument: Any) -> Any:
        return filters.get_item(obj, argument)

    def getattr(self, obj: Any, attribute: str) -> Any:
        if isinstance(obj, LoopContext):
            return super().getattr(obj, attribute)
        return filters.get_item(obj, attribute)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        return filters.apply_operator(operator, left, right)


def _add_filter_limits(name: str, filter_function: Any) -> Any:
    """Wrap a Jinja filter to limit its attribute name's length and check the deadline while it iterates.

    Jinja traverses a dotted attribute name once per record, and the name may come from the agent.
    """

    @wraps(filter_function)
    def apply_filter(*args: Any, **kwargs: Any) -> Any:
        # `selectattr` and `rejectattr` receive (context, records, attribute).
        attribute = args[2:3] if name.endswith("attr") else kwargs.get("attribute")
        if len(str(attribute)) > _MAX_ATTRIBUTE_CHARS:
            raise ValueError(f"the attribute name passed to {name} exceeds {_MAX_ATTRIBUTE_CHARS} characters")
        result = filter_function(*args, **kwargs)
        return filters.iter_with_deadline(result) if isinstance(result, Iterator) else result

    return apply_filter


def _add_deadline_check(function: Any) -> Any:
    @wraps(function)
    def call_with_deadline_check(*args: Any, **kwargs: Any) -> Any:
        check_cpu_deadline()
        return function(*args, **kwargs)

    return call_with_deadline_check


def _create_environment() -> _JsonEnvironment:
    environment = _JsonEnvironment(
        undefined=filters.Missing,
        finalize=_add_deadline_check(filters.to_string),
        keep_trailing_newline=True,
        optimized=False,
        comment_start_string="{\0#",  # Disables comments, so that "{#" is literal.
    )
    environment.globals.clear()
    jinja_filters = {
        name: _add_filter_limits(name, environment.filters[name]) for name in _ALLOWED_JINJA_FILTERS.split()
    }
    environment.filters = jinja_filters | filters.FILTERS
    environment.tests = {
        name: _add_deadline_check(test) for name, test in (environment.tests | filters.TESTS).items()
    }
    return environment


_ENVIRONMENT = _create_environment()


class AccessStep(NamedTuple):
    """One step of an `AccessPath`: `.key`, `[key]` or `| find(...)`."""

    is_find: bool
    argument: "Template"
    """Evaluates to the key or, if `is_find`, to the fields to search by."""


class AccessPath(NamedTuple):
    """An expression that selects a value within a variable, such as `name.key[key] | find(...)`."""

    variable_name: str
    steps: list[AccessStep]


class Template:
    """A compiled template. One that is a single expression renders to that value, preserving its type."""

    def __init__(self, source: str, tree: nodes.Template) -> None:
        self.source = source
        for node in tree.find_all((nodes.Call, nodes.Filter, nodes.Test, nodes.Stmt)):
            _validate_node(node)
        self._expression: nodes.Expr | None = None
        self.statements = tree.body
        self._subexpressions: dict[int, Template] = {}
        match tree.body:
            case [nodes.Output(nodes=[expression])] if not isinstance(expression, nodes.TemplateData):
                self._expression = expression
                assignment = nodes.Assign(nodes.Name(_RESULT_VARIABLE, "store"), expression, lineno=1)
                tree = nodes.Template([assignment])
        self.is_single_expression = self._expression is not None
        tree.set_environment(_ENVIRONMENT)
        self.variable_names = frozenset(meta.find_undeclared_variables(tree))
        self._compiled = _ENVIRONMENT.from_string(tree)
        self._lookup = _compile_lookup(self._expression)

    def render(self, variables: dict[str, Any]) -> Any:
        if self._lookup and self.variable_names <= variables.keys():
            return self._lookup(variables)
        context = Context(_ENVIRONMENT, variables, None, {})
        output = StringIO()
        for chunk in self._compiled.root_render_func(context):
            output.write(chunk)
            if output.tell() > MAX_OUTPUT_CHARS:
                raise ValueError(f"the template's output exceeds {MAX_OUTPUT_CHARS:,} characters")
        return context.vars[_RESULT_VARIABLE] if self.is_single_expression else output.getvalue()

    @cached_property
    def access_path(self) -> AccessPath | None:
        """This template as an access path, or None if it is any other kind of template."""
        node: Any = self._expression
        steps: list[AccessStep] = []
        while not isinstance(node, nodes.Name):
            argument = _extract_step_argument(node)
            if argument is None:
                return None
            steps.insert(0, AccessStep(isinstance(node, nodes.Filter), self.compile_subexpression(argument)))
            node = node.node
        return AccessPath(node.name, steps)

    def compile_subexpression(self, node: nodes.Expr) -> "Template":
        """Return a template that evaluates `node`, a part of this one. It is compiled only once."""
        if id(node) not in self._subexpressions:
            tree = nodes.Template([nodes.Output([node])])
            tree.set_lineno(1)
            self._subexpressions[id(node)] = Template(self.source, tree)
        return self._subexpressions[id(node)]


def _compile_lookup(node: nodes.Node | None) -> Callable[[dict[str, Any]], Any] | None:
    """Return a function that evaluates `node` without Jinja's overhead, if it is only a chain of lookups."""
    if isinstance(node, nodes.Const):
        constant = node.value
        return lambda _: constant
    if isinstance(node, nodes.Name):
        return None if node.name == "self" else itemgetter(node.name)
    if not (
        isinstance(node, nodes.Getattr | nodes.Getitem) and (get_container := _compile_lookup(node.node))
    ):
        return None
    if isinstance(node, nodes.Getattr):
        attribute = node.attr
        return lambda variables: filters.get_item(get_container(variables), attribute)
    if not (get_key := _compile_lookup(node.arg)):
        return None
    return lambda variables: filters.get_item(get_container(variables), get_key(variables))


def _extract_step_argument(node: nodes.Node | None) -> nodes.Expr | None:
    """Return the key or the `find` fields by which `node` selects a value, or None if it is not a step."""
    if isinstance(node, nodes.Getattr):
        return nodes.Const(node.attr)
    if isinstance(node, nodes.Getitem) and not isinstance(node.arg, nodes.Slice):
        return node.arg
    if isinstance(node, nodes.Filter) and node.name == "find" and not node.dyn_kwargs:
        return nodes.Dict([nodes.Pair(nodes.Const(field.key), field.value) for field in node.kwargs])
    return None


def _validate_node(node: nodes.Node) -> None:
    if isinstance(node, nodes.Call):
        raise ValueError("function and method calls are not supported; use a filter, such as name | lower")
    if isinstance(node, nodes.Filter | nodes.Test):
        _validate_filter_or_test(node)
    elif not isinstance(node, nodes.Output | nodes.If | nodes.For | nodes.Assign):
        raise ValueError(
            f"the {type(node).__name__} statement is not supported; "
            "the only statements are if, for, set and raw"
        )


def _validate_filter_or_test(node: nodes.Filter | nodes.Test) -> None:
    available = _ENVIRONMENT.filters if isinstance(node, nodes.Filter) else _ENVIRONMENT.tests
    if node.name not in available:
        raise ValueError(
            f"unknown {type(node).__name__.lower()} {node.name}; {suggest_name(node.name, available)}"
        )
    if node.name in _FILTERS_WITH_CONSTANT_ARGUMENTS:
        arguments = node.iter_child_nodes(exclude=("node",))
        if any(isinstance(argument, nodes.Name) or argument.find(nodes.Name) for argument in arguments):
            raise ValueError(f"the arguments of {node.name} cannot be variables; use literal values")
    if node.name in ("find", "where") and node.args:
        raise ValueError(f"{node.name} accepts only keyword arguments, as in {node.name}(id=args.id)")


@cache
def compile_template(source: str) -> Template:
    """Compile `source`. Raise ValueError for a syntax error or an unsupported construct."""
    try:
        return Template(source, _ENVIRONMENT.parse(source))
    except TemplateSyntaxError as error:
        raise ValueError(f"syntax error in {format_json_preview(source)}: {error.message}") from None
    except (RecursionError, SyntaxError, MemoryError):  # The last two are limits of Python's compiler.
        raise ValueError(
            f"the template {format_json_preview(source)} is nested too deeply; split it into `let` variables"
        ) from None


@cache
def compile_expression(source: str) -> Template:
    """Compile the expression `source`, for which the enclosing braces are optional."""
    return compile_template(source.strip() if is_template(source) else "{{ " + source + " }}")


def compile_condition(source: str) -> Template:
    """Compile the condition `source`. Raise ValueError unless it is a single expression."""
    condition = compile_expression(source)
    if not condition.is_single_expression:  # It would render to a string, and "false" is truthy.
        raise ValueError(
            f"the condition {format_json_preview(source)} is a string template, not an expression; "
            "remove the braces"
        )
    return condition


def iter_templates(value: Any) -> Iterator[Template]:
    """Compile and yield each template string nested in the JSON `value`."""
    return (compile_template(string) for string in iter_strings(value) if is_template(string))


def collect_variable_names(templates: Iterable[Template]) -> set[str]:
    return {name for template in templates for name in template.variable_names}


def compile_definition(definition: Any) -> list[Template]:
    """Compile a `let` definition. A string is an expression; any other value may contain templates."""
    if isinstance(definition, str):
        return [compile_expression(definition)]
    return list(iter_templates(definition))


def validate_variable_names(templates: Iterable[Template], symbols: SymbolTable) -> None:
    """Raise ValueError if one of `templates` reads a variable that is not in `symbols`."""
    for template in templates:
        if undefined_names := template.variable_names - symbols.keys():
            name = min(undefined_names)
            raise ValueError(
                f"the variable {name} in {format_json_preview(template.source)} is undefined; "
                f"{suggest_name(name, symbols)}"
            )


def _is_state_path(source: Any, symbols: SymbolTable) -> bool:
    if not isinstance(source, str):
        return False
    access_path = compile_expression(source).access_path
    return access_path is not None and symbols.get(access_path.variable_name, False)


def declare_variables(definitions: dict[str, Any], symbols: SymbolTable) -> SymbolTable:
    """Validate the `definitions` of a `let` or an `each`, and return `symbols` with them added.

    Their order is irrelevant, because a YAML merge key or a JSON formatter can change it.
    """
    dependencies = {}
    for name, definition in definitions.items():
        if (name in symbols and name not in REQUEST_VARIABLES) or not name.isidentifier():
            raise ValueError(
                f"the variable name {name!r} is already defined or is not an identifier; rename it"
            )
        templates = compile_definition(definition)
        validate_variable_names(templates, {**symbols, **dict.fromkeys(definitions, False)})
        dependencies[name] = {
            other for template in templates for other in template.variable_names if other in definitions
        }
    try:
        names = list(TopologicalSorter(dependencies).static_order())
    except CycleError as error:
        cycle = " -> ".join(error.args[1])
        raise ValueError(f"the variables depend on each other ({cycle}); remove one reference") from None
    extended_symbols = dict(symbols)
    for name in names:
        extended_symbols[name] = _is_state_path(definitions[name], extended_symbols)
    return extended_symbols


def validate_edit_target(operation: str, target: str, symbols: SymbolTable) -> None:
    """Raise ValueError unless the expression `target` is a state path that `operation` can change."""
    validate_variable_names([compile_expression(target)], symbols)
    if not _is_state_path(target, symbols) or (operation == "delete" and target == "state"):
        raise ValueError(
            f"{format_json_preview(target)} is not a path within the state; write one such as "
            "state.orders[args.id].status, or start from a let variable that refers to one"
        )
