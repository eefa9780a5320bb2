"""Expands a case's `matrix` into one case for each combination of values."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from proctor.tasks.naming import sanitize_name
from proctor.tasks.parsing.diagnostics import PathKey
from proctor.tasks.parsing.document import Document
from proctor.utils.digest import hash_value
from proctor_mocks.values import iter_strings, suggest_name

MAX_COMBINATIONS = 10_000
_MAX_ID_PART_CHARS = 30
_VARIABLE_NAME = r"[A-Za-z_]\w*"
_PLACEHOLDER = re.compile(rf"\$\{{\{{ *({_VARIABLE_NAME})((?:\.[\w-]+)*) *\}}\}}")
_MOCK_VARIABLES = ("args", "state", "now", "call", "uuid")

Combination = Mapping[str, Document]


class _ExpandedDocument(Document):
    """`source` with its placeholders replaced. Errors point to the line that each value came from."""

    def __init__(self, source: Document, combination: Combination, value: Any) -> None:
        super().__init__(source.path, value, source.line, source.literal)
        self._source = source
        self._combination = combination

    def __getitem__(self, key: PathKey) -> Document:
        source = self._source
        source_key = key
        if isinstance(source.value, dict) and key not in source.value:
            source_key = next(name for name in source.value if _expand_text(name, self._combination) == key)
        child = source[source_key]
        variable = _resolve_whole_placeholder(child.value, self._combination)
        if variable and variable.value is self.value[key]:
            is_container = isinstance(variable.value, dict | list)
            return (
                variable
                if is_container
                else Document(self.path, variable.value, child.line, variable.literal)
            )
        return _ExpandedDocument(child, self._combination, self.value[key])

    def raise_if_value_omitted(self) -> None:
        self._source.raise_if_value_omitted()


def expand_matrix(node: Document) -> Iterator[Document]:
    """Yield the case at `node` or, if it has a `matrix`, a copy of it for each combination."""
    if not isinstance(node.value, dict) or "matrix" not in node.value:
        yield node
        return
    values_by_name = _read_variables(node["matrix"])
    template = {key: value for key, value in node.value.items() if key != "matrix"}
    _validate_placeholders(node, template, values_by_name)
    case_id = node["id"].get_literal_value() if "id" in template else None
    for values in product(*values_by_name.values()):
        combination = dict(zip(values_by_name, values, strict=True))
        case = _expand_value(template, combination)
        if isinstance(case_id, str):
            names_in_id = {match[1] for match in _PLACEHOLDER.finditer(case_id)}
            parts = [_format_id_part(value) for name, value in combination.items() if name not in names_in_id]
            case["id"] = sanitize_name("-".join([_expand_text(case_id, combination), *parts]))
        yield _ExpandedDocument(node, combination, case)


def _read_variables(matrix: Document) -> dict[str, list[Document]]:
    if not isinstance(matrix.value, dict) or not matrix.value:
        raise matrix.build_error(
            "`matrix` must map names to lists of values, as in {amount: [10, 30]}, "
            f"got {matrix.value!r:.60}"
        )
    for name, values in matrix.value.items():
        if not re.fullmatch(_VARIABLE_NAME, name):
            raise matrix[name].build_error(f"{name!r} is not a valid name; use letters, digits and '_'")
        if not isinstance(values, list) or not values:
            raise matrix[name].build_error(
                f"`matrix.{name}` must be a list of one or more values, got {values!r:.60}"
            )
    count = math.prod(map(len, matrix.value.values()))
    if count > MAX_COMBINATIONS:
        raise matrix.build_error(
            f"`matrix` has {count:,} combinations, and the limit is {MAX_COMBINATIONS:,}; split the case"
        )
    return {name: list(matrix[name]) for name in matrix.value}


def _validate_placeholders(node: Document, template: dict[str, Any], variables: Mapping[str, Any]) -> None:
    """Raise for an unused variable, and for an unknown one where it cannot be a mock's template."""
    for key, value in template.items():
        for string in iter_strings(value) if key not in ("tools", "user") else ():
            for match in _PLACEHOLDER.finditer(string):
                if match[1] not in variables:
                    remedy = suggest_name(match[1], variables)
                    raise node[key].build_error(f"`matrix` has no variable {match[1]!r}; {remedy}")
    used_names = {match[1] for match in _PLACEHOLDER.finditer(json.dumps(template))}
    for name in variables:
        if name in _MOCK_VARIABLES:
            raise node["matrix"][name].build_error(f"{name!r} is a variable of mock templates; rename it")
        if name not in used_names:
            raise node["matrix"][name].build_error(
                f"the case does not use {name!r}; write ${{{{ {name} }}}} in it, or remove the variable"
            )


def _expand_value(value: Any, combination: Combination) -> Any:
    if isinstance(value, dict):
        return {
            _expand_text(key, combination): _expand_value(item, combination) for key, item in value.items()
        }
    if isinstance(value, list):
        return [_expand_value(item, combination) for item in value]
    if variable := _resolve_whole_placeholder(value, combination):
        return variable.value
    return _expand_text(value, combination) if isinstance(value, str) else value


def _expand_text(text: str, combination: Combination) -> str:
    def format_match(match: re.Match[str]) -> str:
        variable = _resolve_placeholder(match, combination)
        return _format_value(variable) if variable else match[0]

    return _PLACEHOLDER.sub(format_match, text)


def _resolve_whole_placeholder(value: Any, combination: Combination) -> Document | None:
    match = _PLACEHOLDER.fullmatch(value) if isinstance(value, str) else None
    return _resolve_placeholder(match, combination) if match else None


def _resolve_placeholder(match: re.Match[str], combination: Combination) -> Document | None:
    variable = combination.get(match[1])
    if variable is None:
        return None
    for key in match[2].split(".")[1:]:
        if not isinstance(variable.value, dict) or key not in variable.value:
            raise variable.build_error(f"this value has no key {key!r}, which {match[0]} reads; add it")
        variable = variable[key]
    return variable


def _format_value(variable: Document) -> str:
    if isinstance(variable.value, str):
        return variable.value
    return variable.literal or json.dumps(variable.value, ensure_ascii=False)


def _format_id_part(variable: Document) -> str:
    """Return a short value itself, a mapping's `id`, or else a hash. Other values do not affect it."""
    if isinstance(variable.value, dict) and "id" in variable.value:
        variable = variable["id"]
    text = _format_value(variable)
    is_readable = len(text) <= _MAX_ID_PART_CHARS and re.fullmatch(r"[\w.@-]*\w", text)
    return text if is_readable else hash_value(variable.value)[:8]
