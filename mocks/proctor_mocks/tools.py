"""The models of a task's mock tools: replies, rules, errors and latency."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus
from typing import Annotated, Any, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_serializer,
    model_validator,
)

from proctor_mocks.caching_model import CachingModel
from proctor_mocks.http_messages import ResponseFile
from proctor_mocks.patterns import Pattern
from proctor_mocks.python_functions import PythonFunction
from proctor_mocks.routes import Route
from proctor_mocks.schemas import JsonSchema
from proctor_mocks.values import format_json_preview, is_template, iter_strings, suggest_name, validate_json

_ERROR_STATUS_BY_NAME = {
    name.replace("_", ""): status.value for name, status in HTTPStatus.__members__.items() if status >= 400
}
_MAX_LATENCY_MS = 1e9
_OBJECT_SCHEMA_KEYWORDS = frozenset(
    {"type", "properties", "required", "additionalProperties", "$ref", "$schema", "allOf", "anyOf", "oneOf"}
)
# The gateway sets these headers itself, and a conflicting value would corrupt the response.
_FRAMING_HEADERS = ("content-length", "transfer-encoding", "content-encoding", "connection")


@dataclass(frozen=True)
class ToolErrorResponse:
    """An error that a tool returns to the agent."""

    __pydantic_config__ = ConfigDict(extra="forbid")

    type: str
    message: str = ""
    status: Annotated[int, Field(ge=200, le=599)] = 500
    retry_after: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    """The value of the Retry-After header, in seconds."""
    body: Annotated[Any, AfterValidator(validate_json), Field(exclude_if=lambda body: body is None)] = None
    """The body of the REST response, in place of Proctor's own."""


def _expand_error_shorthand(raw_error: Any) -> Any:
    """Convert `raw_error` to the fields of a ToolErrorResponse, deriving the omitted ones.

    The shorthands are `404`, `AccessDenied`, `AccessDenied: no such role` and `The disk is full`.
    """
    if isinstance(raw_error, ToolErrorResponse):
        return raw_error
    if type(raw_error) is int:
        phrase = next((status.phrase for status in HTTPStatus if status == raw_error), "Tool Error")
        return {"type": phrase.replace(" ", ""), "message": phrase, "status": raw_error}
    fields = _parse_error_string(raw_error) if isinstance(raw_error, str) else raw_error
    if not isinstance(fields, dict):
        raise ValueError(
            f"{format_json_preview(raw_error)} is not a valid error; "
            'write an error as "NotFound: No such order." or as {type, message, status}'
        )
    valid_keys = ToolErrorResponse.__dataclass_fields__
    for key in fields:
        if key not in valid_keys:
            raise ValueError(f"unknown key {key!r}; {suggest_name(str(key), valid_keys)}")
    if fields.get("body") is None and fields.get("status") in range(400):
        raise ValueError(
            f"an error with `status: {fields['status']}` requires `body`; add it, or use 400 to 599"
        )
    error_type = fields.get("type", "ToolError")
    status = _ERROR_STATUS_BY_NAME.get(str(error_type).upper().replace("_", ""), 500)
    return {"type": error_type, "message": error_type, "status": status} | fields


def parse_error(raw_error: Any) -> ToolErrorResponse:
    """Convert `raw_error`, in any form of a reply's `error`. Raise ValueError if it is invalid."""
    error = MockReply(error=raw_error).error
    assert error
    return error


def _parse_error_string(string: str) -> dict[str, str]:
    match = re.fullmatch(r"([\w.-]+)(?:: +(.+))?", string, re.DOTALL)
    if match is None:
        return {"message": string}
    return {"type": match[1], "message": match[2] or string}


def _validate_latency(latency_ms: Any) -> Any:
    bounds = latency_ms if isinstance(latency_ms, list | tuple) else [latency_ms, latency_ms]
    if (
        len(bounds) != 2
        or not all(type(bound) in (int, float) for bound in bounds)
        or not 0 <= bounds[0] <= bounds[1] < _MAX_LATENCY_MS
    ):
        raise ValueError(
            "latency_ms must be a number of milliseconds or a range such as [20, 200], "
            f"got {format_json_preview(latency_ms)}"
        )
    return latency_ms


def _wrap_string_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


JsonValue = Annotated[Any, AfterValidator(validate_json)]
ErrorSpec = Annotated[
    ToolErrorResponse,
    BeforeValidator(_expand_error_shorthand, json_schema_input_type=ToolErrorResponse | str | int),
]
LatencyMs = Annotated[float | tuple[float, float], BeforeValidator(_validate_latency)]
EditTargets = Annotated[
    list[str], BeforeValidator(_wrap_string_in_list, json_schema_input_type=list[str] | str)
]


class MockReply(CachingModel):
    """One reply of a tool, and its edits to the state."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, defer_build=True)

    response: JsonValue = None
    file: ResponseFile | None = None
    error: ErrorSpec | None = None
    hang: bool = False
    latency_ms: LatencyMs | None = None
    status: Annotated[int, Field(ge=200)] | None = None
    headers: dict[str, str] = {}
    template: bool | None = None
    """False disables template rendering, so that `{{` is literal."""

    set: dict[str, JsonValue] = {}
    merge: dict[str, JsonValue] = {}
    add: dict[str, JsonValue] = {}
    append: dict[str, JsonValue] = {}
    delete: EditTargets = []
    each: dict[str, str] = {}
    """A variable name and a list expression. An edit that reads the variable is applied once per item."""

    @cached_property
    def has_edits(self) -> bool:
        return bool(self.edits)

    @cached_property
    def has_reply(self) -> bool:
        """Whether this defines a response, an error, a hang, a status or an edit."""
        has_response = "response" in self.model_fields_set
        return bool(has_response or self.file or self.error or self.hang or self.status or self.has_edits)

    @cached_property
    def has_template_syntax(self) -> bool:
        edit_values = [value for _, _, value in self.edits]
        return any(map(is_template, iter_strings([self.content, edit_values])))

    @cached_property
    def content(self) -> list[Any]:
        """[response or error body, error message, headers]: the parts that may contain templates."""
        if self.error:
            return [self.error.body, self.error.message, self.headers]
        return [self.response, None, self.headers]

    @cached_property
    def edits(self) -> list[tuple[str, str, Any]]:
        """The (operation, target expression, value) of each edit, in the order of application."""
        edits_by_operation = {
            "set": self.set,
            "merge": self.merge,
            "add": self.add,
            "append": self.append,
            "delete": dict.fromkeys(self.delete),
        }
        return [
            (operation, target, value)
            for operation, edits in edits_by_operation.items()
            for target, value in edits.items()
        ]

    @cached_property
    def content_variable_names(self) -> frozenset[str]:
        """The variables that the templates in `content` read."""
        from proctor_mocks.templates import collect_variable_names, iter_templates

        return frozenset(collect_variable_names(iter_templates(self.content)))

    @field_validator("headers")
    @classmethod
    def _validate_headers(cls, headers: dict[str, str]) -> dict[str, str]:
        for name in headers:
            is_valid_name = re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII)
            if not is_valid_name or name.lower() in _FRAMING_HEADERS:
                raise ValueError(f"a mock cannot send the header {name!r}; rename or remove it")
        return headers

    @model_validator(mode="after")
    def _validate_reply(self) -> Self:
        if self.status and (self.error or self.status >= 400):
            raise ValueError(
                f"`status: {self.status}` applies only to a successful reply; "
                "set an error's status inside `error`, as in error: {type: NotFound, status: 404}"
            )
        reply_keys = [key for key in ("response", "file", "error") if getattr(self, key) is not None]
        if self.hang:
            reply_keys.append("hang")
        if len(reply_keys) > 1:
            raise ValueError(
                "set only one of `response`, `file`, `error` and `hang`; for several, use `sequence` "
                f"(got {', '.join(reply_keys)})"
            )
        if len(self.each) > 1:
            raise ValueError(f"`each` takes one variable, as in {{item: order.items}}, got {len(self.each)}")
        return self

    @model_serializer(mode="wrap")
    def _serialize_set_fields(self, serialize: Any) -> Any:
        """Omit unset fields, so that an absent `response` is not deserialized as `response: null`."""
        unset_fields = type(self).model_fields.keys() - self.model_fields_set
        if "condition" in unset_fields:
            unset_fields.add("if")  # The alias of `MockRule.condition`.
        return {key: value for key, value in serialize(self).items() if key not in unset_fields}


ReplyChain = tuple[MockReply, ...]
"""A reply, followed by the enclosing rule and tool from which it inherits defaults."""


class ReplySequence(MockReply):
    """One reply, or a `sequence` of replies for successive calls."""

    sequence: Annotated[list[MockReply], Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _validate_sequence(self) -> Self:
        if self.sequence and self.has_reply:
            raise ValueError("a reply next to `sequence` is never used; make it the last entry of `sequence`")
        for index, reply in enumerate(self.sequence or ()):
            if not reply.has_reply:
                raise ValueError(f"sequence[{index}] requires `response`, `error`, `hang` or a state change")
        return self


class MockRule(ReplySequence):
    """A reply that applies if the arguments match `when` and the expression `if` is true."""

    model_config = ConfigDict(populate_by_name=True, serialize_by_alias=True)

    when: Pattern | None = None
    condition: str | None = Field(None, alias="if")

    @model_validator(mode="after")
    def _validate_rule(self) -> Self:
        if not (self.has_reply or self.sequence):
            raise ValueError("a rule requires `response`, `error`, `hang`, `sequence` or a state change")
        if self.when and not isinstance(self.when.raw, dict):
            raise ValueError(
                "`when` must be a pattern for the arguments, such as {id: 7}, "
                f"got {format_json_preview(self.when.raw)}; put an expression in `if`"
            )
        return self


class _LocatedReply(NamedTuple):
    location: str
    """The reply's key path within its tool, with a trailing dot; empty for the tool's own reply."""
    chain: ReplyChain


class Tool(ReplySequence):
    """A mock tool: its definition for the agent, its rules, and its default reply."""

    description: str = ""
    parameters: dict[str, Any] | None = None
    writes: bool = False
    http: Route | None = None
    let: dict[str, JsonValue] = {}
    """Variable definitions that the rules and replies can read."""
    rules: list[MockRule] = []
    python: PythonFunction | None = None
    """The function that replies if no rule does."""
    error_rate: Annotated[float, Field(ge=0, le=1)] = 0
    random_error: ErrorSpec = ToolErrorResponse(
        "ServiceUnavailable", "The service is unavailable. Try again.", 503
    )

    @cached_property
    def has_side_effect(self) -> bool:
        return self.writes or self.changes_any_state

    @cached_property
    def changes_any_state(self) -> bool:
        """Whether any reply of this tool, including those in rules and sequences, edits the state."""
        return any(chain[0].has_edits for _, chain in self._iter_replies())

    @cached_property
    def has_response_files(self) -> bool:
        return any(chain[0].file for _, chain in self._iter_replies())

    @cached_property
    def arguments_schema(self) -> JsonSchema | None:
        return JsonSchema(self.parameters) if self.parameters else None

    def apply_to_base(self, base: "Tool") -> "Tool":
        """Return `base`, a suite's tool, overridden by the fields that this tool of a case sets.

        If this tool defines any reply, it replaces all replies, rules and variables of `base`.
        """
        inherited_names = base.model_fields_set
        if self.has_reply or self.sequence or self.python or "rules" in self.model_fields_set:
            inherited_names = inherited_names - {*ReplySequence.model_fields, "rules", "let"}
        if self.has_reply or self.sequence:  # Rules alone add exceptions to an inherited function.
            inherited_names = inherited_names - {"python"}
        fields = {name: getattr(base, name) for name in inherited_names}
        if base.has_side_effect:  # Replacing a tool's replies does not make it read-only.
            fields["writes"] = True
        fields |= {name: getattr(self, name) for name in self.model_fields_set}
        merged = Tool.model_construct(**fields)
        # This tool's `let` may lack a variable that an inherited reply reads.
        _ = merged._has_valid_templates
        return merged

    def iter_all_edits(self) -> Iterator[tuple[str, str, Any]]:
        """Yield the edits of every reply of this tool, as `edits` lists them for one."""
        for _, chain in self._iter_replies():
            yield from chain[0].edits

    def list_error_types(self) -> list[str]:
        """Return the `type` of each error that the tool declares."""
        errors = [self.random_error, *(chain[0].error for _, chain in self._iter_replies())]
        return [error.type for error in errors if error]

    def _iter_replies(self) -> Iterator[_LocatedReply]:
        """Yield the tool's own reply, those of its rules, and the entries of their sequences."""
        parents: list[tuple[str, tuple[ReplySequence, ...]]] = [("", (self,))]
        parents += [(f"rules[{index}].", (rule, self)) for index, rule in enumerate(self.rules)]
        for location, chain in parents:
            yield _LocatedReply(location, chain)
            for index, reply in enumerate(chain[0].sequence or ()):
                yield _LocatedReply(f"{location}sequence[{index}].", (reply, *chain))

    @field_validator("parameters")
    @classmethod
    def _validate_parameters(cls, schema: dict[str, Any] | None) -> dict[str, Any] | None:
        if schema:
            JsonSchema(schema)
            if schema.get("type", "object") != "object" or _OBJECT_SCHEMA_KEYWORDS.isdisjoint(schema):
                raise ValueError(
                    f"`parameters` must be the schema of an object, got {format_json_preview(schema)}; "
                    "write type: object, with the fields under properties"
                )
        return schema

    @model_validator(mode="after")
    def _validate_function(self) -> Self:
        if self.python and (self.has_reply or self.sequence):
            raise ValueError("a reply next to `python` is never used; remove it, or move it into `rules`")
        return self

    @model_validator(mode="after")
    def _validate_templates_once(self) -> Self:
        _ = self._has_valid_templates
        return self

    @cached_property
    def _has_valid_templates(self) -> bool:
        """True, or raises ValueError.

        This is cached because pydantic revalidates the tool for each task, and a suite may have thousands.
        """
        if self._uses_expressions():
            self._validate_templates()
        return True

    def _uses_expressions(self) -> bool:
        if self.let or any(rule.condition is not None for rule in self.rules):
            return True
        return any(is_templated(chain) or chain[0].has_edits for _, chain in self._iter_replies())

    def _validate_templates(self) -> None:
        """Raise ValueError for a syntax error, an undefined variable or an invalid edit target."""
        from proctor_mocks import templates  # Jinja is slow to import, and most tools do not need it.

        with _add_error_location("let"):
            symbols = templates.declare_variables(self.let, templates.BUILTIN_SYMBOLS)
        for index, rule in enumerate(self.rules):
            if rule.condition is not None:
                with _add_error_location(f"rules[{index}].if"):
                    templates.validate_variable_names([templates.compile_condition(rule.condition)], symbols)
        for location, chain in self._iter_replies():
            reply = chain[0]
            with _add_error_location(location + "each"):
                edit_symbols = templates.declare_variables(reply.each, symbols)
            for operation, target, value in reply.edits:
                with _add_error_location(location + operation):
                    templates.validate_edit_target(operation, target, edit_symbols)
                    if is_templated(chain):
                        templates.validate_variable_names(templates.iter_templates(value), edit_symbols)
            if is_templated(chain):
                remedy = " (If the braces are literal, add template: false.)"
                with _add_error_location(location.rstrip(".") or "the reply", remedy):
                    templates.validate_variable_names(templates.iter_templates(reply.content), symbols)


@contextmanager
def _add_error_location(location: str, remedy: str = "") -> Iterator[None]:
    """Add `location` and `remedy` to the message of a ValueError raised in the block."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"in {location}: {error}{remedy}") from None


def is_templated(chain: ReplyChain) -> bool:
    """Return whether the first reply of `chain` contains templates, and rendering is enabled for it."""
    return chain[0].has_template_syntax and get_inherited_field(chain, "template") is not False


def get_inherited_field(chain: ReplyChain, field_name: str) -> Any:
    """Return the first value of `field_name` in `chain` that is not None, or None."""
    for reply in chain:
        value = getattr(reply, field_name)
        if value is not None:
            return value
    return None
