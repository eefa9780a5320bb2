"""Reads a Python tool's files, and derives its description and schema. It never executes them."""

import ast
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from proctor.tasks.parsing.diagnostics import build_file_error
from proctor.tasks.parsing.document import Document, read_text
from proctor_mocks.tools import Tool
from proctor_mocks.values import suggest_name, validate_json

_JSON_TYPE_BY_NAME = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "None": "null",
    **dict.fromkeys(("list", "List", "Sequence"), "array"),
    **dict.fromkeys(("dict", "Dict", "Mapping"), "object"),
}
_SECTION_START = re.compile(r"^(?:(?:Args|Arguments|Parameters|Returns|Raises):$|:param )", re.MULTILINE)
_RETURN_SECTION_START = re.compile(r"^(?:(?:Returns|Raises):$|:returns?:|:raises )", re.MULTILINE)


class PythonModule:
    """A parsed file of tools, with the modules beside it that it imports."""

    def __init__(self, path: Path, resolve_file: Callable[[Path], Path]) -> None:
        """`resolve_file` returns the real path of a file, or raises if a task may not read it."""
        self.path = path
        self.sources: dict[str, str] = {}
        self.real_paths: list[Path] = []
        self._resolve_file = resolve_file
        self._tree = self._add_source(path)
        requirements = path.with_suffix(".requirements.txt")
        if requirements.is_file():
            self._read_file(requirements)

    def complete_tool(self, tool: Tool, node: Document) -> Tool:
        """Return `tool`, which is defined at `node`, with its sources and the fields that it omits."""
        assert tool.python
        fields = {name: getattr(tool, name) for name in tool.model_fields_set}
        fields["python"] = tool.python.model_copy(
            update={"sources": self.sources, "host_path": str(self.path)}
        )
        functions = {item.name: item for item in self._tree.body if isinstance(item, ast.FunctionDef)}
        function = functions.get(tool.python.name)
        if function:
            docstring = ast.get_docstring(function) or ""
            fields.setdefault("description", _SECTION_START.split(docstring)[0].strip())
            if "parameters" not in fields:
                fields["parameters"] = self._build_parameters(function, docstring)
        elif "parameters" not in fields:
            remedy = suggest_name(tool.python.name, functions) if functions else "define it with `def`."
            raise node.build_error(f"{tool.python.file} has no top-level `def {tool.python.name}`; {remedy}")
        return node.validate(Tool, fields)

    def _read_file(self, path: Path) -> str:
        self.real_paths.append(self._resolve_file(path))
        source = self.sources[path.relative_to(self.path.parent).as_posix()] = read_text(self.real_paths[-1])
        return source

    def _add_source(self, path: Path) -> ast.Module:
        try:
            tree = ast.parse(self._read_file(path))
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            line, reason = getattr(error, "lineno", None) or 1, getattr(error, "msg", error)
            raise build_file_error(path, line, f"this is not valid Python ({reason}); fix it") from None
        root = self.path.parent
        for name in sorted(set(_iter_imported_names(tree))):
            is_package = (root / name / "__init__.py").is_file()
            for module_path in sorted((root / name).rglob("*.py")) if is_package else [root / f"{name}.py"]:
                if module_path.is_file() and module_path.relative_to(root).as_posix() not in self.sources:
                    self._add_source(module_path)
        return tree

    def _build_parameters(self, function: ast.FunctionDef, docstring: str) -> dict[str, Any]:
        signature = function.args
        positional = [*signature.posonlyargs, *signature.args]
        if not positional or len(signature.posonlyargs) > 1:
            problem = f"{function.name} must take the state first, and its other parameters by name"
            raise build_file_error(
                self.path, function.lineno, f"{problem}; write `def {function.name}(state, ...)`"
            )
        defaults = [*[None] * (len(positional) - len(signature.defaults)), *signature.defaults]
        parameters = list(
            zip([*positional, *signature.kwonlyargs], [*defaults, *signature.kw_defaults], strict=True)
        )[1:]
        properties = {}
        for parameter, default in parameters:
            schema = properties[parameter.arg] = self._build_schema(parameter.annotation, ())
            if description := _find_parameter_description(docstring, parameter.arg):
                schema["description"] = description
            with suppress(ValueError, TypeError):
                if default and (value := validate_json(ast.literal_eval(default))) is not None:
                    schema["default"] = value
        return {
            "type": "object",
            "properties": properties,
            "required": [parameter.arg for parameter, default in parameters if default is None],
            "additionalProperties": signature.kwarg is not None,
        }

    def _build_schema(self, hint: ast.expr | None, enclosing_names: tuple[str, ...]) -> dict[str, Any]:
        """Return the JSON Schema of the type `hint`. `enclosing_names` are the definitions being expanded."""
        if hint is None:
            return {}
        if isinstance(hint, ast.BinOp):
            return {"anyOf": [self._build_schema(side, enclosing_names) for side in (hint.left, hint.right)]}
        items: list[ast.expr] = []
        origin = hint
        if isinstance(hint, ast.Subscript):
            origin, items = hint.value, hint.slice.elts if isinstance(hint.slice, ast.Tuple) else [hint.slice]
        name = _get_type_name(origin)
        constants = [item.value for item in items if isinstance(item, ast.Constant)]
        if name in ("Any", "object"):
            return {}
        if name == "Literal" and len(constants) == len(items):
            return {"enum": constants}
        if name in ("Annotated", "Required", "NotRequired") and items:
            descriptions = [{"description": value} for value in constants if isinstance(value, str)]
            return self._build_schema(items[0], enclosing_names) | (descriptions or [{}])[0]
        if name in ("Optional", "Union") and items:
            schemas = [self._build_schema(item, enclosing_names) for item in items]
            return {"anyOf": [*schemas, {"type": "null"}] if name == "Optional" else schemas}
        if json_type := _JSON_TYPE_BY_NAME.get(name):
            schema: dict[str, Any] = {"type": json_type}
            if items or json_type == "array":
                item_schema = self._build_schema(items[-1] if items else None, enclosing_names)
                schema["items" if json_type == "array" else "additionalProperties"] = item_schema
            return schema
        for definition in self._tree.body if name not in enclosing_names else ():
            if isinstance(definition, ast.Assign) and ast.unparse(definition.targets[0]) == name:
                return self._build_schema(definition.value, (*enclosing_names, name))
            if (
                isinstance(definition, ast.ClassDef)
                and definition.name == name
                and list(map(_get_type_name, definition.bases)) == ["TypedDict"]
            ):
                return self._build_typed_dict_schema(definition, (*enclosing_names, name))
        raise build_file_error(
            self.path,
            hint.lineno,
            f"the type `{ast.unparse(hint)}` has no JSON Schema; use a JSON type, or set `parameters`",
        )

    def _build_typed_dict_schema(
        self, definition: ast.ClassDef, enclosing_names: tuple[str, ...]
    ) -> dict[str, Any]:
        hints = {
            ast.unparse(item.target): item.annotation
            for item in definition.body
            if isinstance(item, ast.AnnAssign)
        }
        is_total = "total=False" not in map(ast.unparse, definition.keywords)
        markers = {name: _get_type_name(hint).partition("[")[0] for name, hint in hints.items()}
        return {
            "type": "object",
            "properties": {name: self._build_schema(hint, enclosing_names) for name, hint in hints.items()},
            "required": [
                name
                for name, marker in markers.items()
                if marker == "Required" or (is_total and marker != "NotRequired")
            ],
        }


def _get_type_name(expression: ast.expr) -> str:
    return re.sub(r"^(\w+\.)+", "", ast.unparse(expression).strip("'"))


def _iter_imported_names(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _find_parameter_description(docstring: str, name: str) -> str:
    """Return the description of the parameter `name` in a Google-style or Sphinx-style `docstring`."""
    pattern = rf"^( *)(?::param {name}|(?<= ){name}(?: \(.*?\))?):(.*(?:\n\1 +.*)*)"
    match = re.search(pattern, _RETURN_SECTION_START.split(docstring)[0], re.MULTILINE)
    return " ".join(match[2].split()) if match else ""
