"""Searches for a value through the read calls that an agent could make with the values that it has seen."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import chain, product, zip_longest
from typing import Any

from proctor_mocks.engine import MockError
from proctor_mocks.tools import Tool, ToolErrorResponse
from proctor_mocks.values import make_equality_key
from proctor_oracle.case import PlannedCall, TaskSpec, is_likely_write
from proctor_oracle.sources import Sources, is_identifier, normalize_value, tokenize_value
from proctor_oracle.state_index import FieldName, get_state_index, parse_field_name
from proctor_oracle.values import build_minimal_value, get_last_key, iter_leaves, split_words

MAX_LOOKUPS = 2000
"""The limit, for each search, on calls whose arguments come from fields with the parameters' names."""
MAX_SPECULATIVE_LOOKUPS = 300
"""The limit, for each search, on calls with any other visible values."""
MAX_REPEATS = 5
"""How often one call is made to a tool that has a `sequence` of replies, or a rule that gives a fault."""
MAX_PAGE_NUMBER = 10

_READ_VERB = re.compile(
    r"(?i:calculate|describe|fetch|find|get|list|lookup|read|search|show|view)($|[_A-Z.-])"
)


class LookupSearch:
    """A breadth-first search, which resumes for each value. `sources` is the agent's input."""

    def __init__(
        self, spec: TaskSpec, sources: Sources, oracle_calls: list[PlannedCall], excluded_tool: str = ""
    ) -> None:
        self.sources = sources.copy()
        """The agent's input, and all results so far."""
        self.is_truncated = False
        """Whether the search stopped at MAX_LOOKUPS."""
        self._spec = spec
        self._oracle_calls = oracle_calls
        self._engine = spec.create_engine(spec.seed)
        self._engine.has_random_faults = False
        self._tools = self._engine.tools
        self.tool_names = [
            name for name, tool in self._tools.items() if name != excluded_tool and is_read_tool(name, tool)
        ]
        self._lookups: list[tuple[PlannedCall, str]] = []
        """Each call that was made, and its normalized reply."""
        self._tried_calls: dict[Hashable, Any] = {}
        """The key has the id of a state, and the value is that state, so that its id is not reused."""
        self._result_values: dict[FieldName, dict[Any, None]] = defaultdict(dict)
        self._remaining_counts = {False: MAX_LOOKUPS, True: MAX_SPECULATIVE_LOOKUPS}

    def add_result(self, result: Any) -> None:
        self.sources.add_value(result)
        for path, value in iter_leaves(result):
            self._result_values[parse_field_name(get_last_key(path))][value] = None

    def find_value(self, value: Any, state: Any) -> bool:
        """Return True if a lookup reveals `value`, in the initial state or in `state`."""
        states = [state] if state is self._spec.state else [self._spec.state, state]
        while not self.sources.has_value(value):
            rounds = product((False, True), states)
            if not any(self._run_round(value, *arguments) for arguments in rounds):
                return False
        return True

    def trace_value(self, value: Any, sources: Sources, end_index: int | None = None) -> list[PlannedCall]:
        """List the lookups that lead from `sources` to `value`, among those before `end_index`."""
        if sources.has_value(value):
            return []
        phrase = normalize_value(value)
        for index, (call, reply) in enumerate(self._lookups[:end_index]):
            if phrase in reply:
                traces = (
                    self.trace_value(argument, sources, index) for _, argument in iter_leaves(call.args)
                )
                return [*chain.from_iterable(traces), call]
        return []

    def iter_calls(self, tool_name: str) -> Iterator[PlannedCall]:
        """Yield calls to `tool_name` with the values seen so far, most plausible first."""
        yield from self._iter_calls(tool_name, *self._collect_values(is_speculative=True))

    def _collect_values(self, is_speculative: bool) -> tuple[dict[FieldName, list[Any]], list[Any]]:
        """Return the visible values by the name of their field and, if `is_speculative`, the other ones."""
        index = get_state_index(self._spec.state)
        visible_values = index.list_visible_values(self.sources)
        values_by_name = defaultdict(
            list, {name: list(values) for name, values in self._result_values.items()}
        )
        for visible_value in visible_values:
            for name in index.get_field_names(visible_value):
                values_by_name[name].append(visible_value)
        return values_by_name, self._list_speculative_values(visible_values) if is_speculative else []

    def _run_round(self, value: Any, is_speculative: bool, state: Any) -> bool:
        """Make untried calls to each tool in turn, until one reveals `value`. Return False if none exists."""
        values_by_name, other_values = self._collect_values(is_speculative)
        call_iterators = [self._iter_calls(name, values_by_name, other_values) for name in self.tool_names]
        has_progress = False
        for call in filter(None, chain.from_iterable(zip_longest(*call_iterators))):
            key = id(state), call.tool, make_equality_key(call.args)
            if key in self._tried_calls:
                continue
            if not self._remaining_counts[is_speculative]:
                self.is_truncated |= not is_speculative
                break
            self._remaining_counts[is_speculative] -= 1
            self._tried_calls[key] = state
            has_progress = True
            if self._execute_lookup(call, state) and (is_speculative or self.sources.has_value(value)):
                break  # What a speculative call revealed is followed up first.
        return has_progress

    def _execute_lookup(self, call: PlannedCall, state: Any) -> bool:
        """Add the reply to `call` to the sources, if the task permits the call. Return True if it is new."""
        if self._spec.is_forbidden_call(call):
            return False
        tool = self._tools[call.tool]
        token_count = len(self.sources.tokens)
        repeat_count = max(len(reply.sequence or [reply]) for reply in (tool, *tool.rules))
        for attempt in range(1, MAX_REPEATS + 1):
            self._engine.state = state
            try:
                outcome = self._engine.call_tool(call.tool, call.args)
            except MockError:  # The mock does not support these arguments.
                break
            if outcome.changes:  # A Python tool need not declare that it writes.
                break
            error = outcome.error and [outcome.error.message, outcome.error.body]
            body = (outcome.body or b"").decode(errors="replace")
            reply = [outcome.result, error, outcome.headers, body]
            self.add_result(reply)
            self._lookups.append((call, normalize_value(reply)))
            if attempt >= repeat_count and not (tool.rules and is_transient_error(outcome.error)):
                break
        return len(self.sources.tokens) > token_count

    def _list_speculative_values(self, visible_values: list[str | int]) -> list[Any]:
        """List search terms, page numbers and other visible values, alternating between these kinds."""
        question = self._spec.question
        result_values = chain.from_iterable(self._result_values.values())
        kinds: list[list[Any]] = [
            [question, *sorted(dict.fromkeys(tokenize_value(question)), key=len, reverse=True)],
            list(filter(is_identifier, [*split_words(question), *result_values])),
            visible_values,
            list(range(MAX_PAGE_NUMBER + 1)),
        ]
        return [value for value in chain.from_iterable(zip_longest(*kinds)) if value is not None]

    def _iter_calls(
        self, tool_name: str, values_by_name: dict[FieldName, list[Any]], other_values: list[Any]
    ) -> Iterator[PlannedCall]:
        """Yield the calls that have the required parameters, and at most one optional parameter."""
        tool = self._tools[tool_name]
        examples = [call.args for call in self._oracle_calls if call.tool == tool_name]
        examples += [rule.when.raw for rule in tool.rules if rule.when]
        example_values = defaultdict(list)
        for example in examples:
            for path, value in iter_leaves(example):
                example_values[str(path[0])].append(value)
        schema = tool.parameters or {}
        properties = schema.get("properties") or {name: {} for name in example_values}
        required_names = schema.get("required", [])
        candidates = {}
        for name in dict.fromkeys([*required_names, *properties]):
            values = [*filter(self.sources.has_value, example_values[name])]
            values += values_by_name.get(parse_field_name(name), ())
            if not values or len(required_names) < 2:
                values += other_values
            candidates[name] = _cast_candidates(values, properties.get(name), name in required_names)
        optional_names = [[name] for name in candidates if name not in required_names]
        for names in ([*required_names, *extra_names] for extra_names in [[], *optional_names]):
            for combination in product(*(candidates[name] for name in names)):
                yield PlannedCall(tool_name, dict(zip(names, combination, strict=True)))


def is_transient_error(error: ToolErrorResponse | None) -> bool:
    return error is not None and (error.status in (408, 429) or error.status >= 500)


def has_read_verb(tool_name: str) -> bool:
    return bool(_READ_VERB.match(tool_name)) and not re.search(r"(?i)(\b|_)(or|and)_", tool_name)


def is_read_tool(name: str, tool: Tool) -> bool:
    """Return True unless `tool` has a side effect, or is named like a write and does not set `writes`."""
    return not tool.has_side_effect and ("writes" in tool.model_fields_set or not is_likely_write(name, tool))


def _cast_candidates(values: list[Any], schema: Any, is_required: bool) -> list[Any]:
    """Return `values` as the type of `schema`. A required parameter also gets a minimal value."""
    schema = schema if isinstance(schema, dict) else {}
    if "enum" in schema:
        return list(schema["enum"])
    minimal_value = build_minimal_value(schema, depth=1)
    values = [value for value in dict.fromkeys(values) if type(value) in (str, int)]
    if isinstance(minimal_value, bool):
        return [False, True]
    if isinstance(minimal_value, list):
        values = [[item] for item in _cast_candidates(values, schema.get("items"), is_required=False)]
    elif isinstance(minimal_value, int | float):
        values = [int(value) for value in values if str(value).isdecimal()]
    elif "type" in schema:
        values = list(map(str, values))
    return [*values, minimal_value] if is_required else values
