"""Selects the operations of a specification, and converts each to a mock tool."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import urlsplit

from openapi_pydantic.v3 import v3_1 as openapi
from pydantic import BaseModel, ValidationError

from proctor.tasks.formats.openapi.schemas import SchemaReader, get_schema_type
from proctor.tasks.formats.schema import OpenApiSource
from proctor.tasks.parsing.document import Document
from proctor_mocks.routes import HOSTNAME_PATTERN
from proctor_mocks.tools import Tool
from proctor_mocks.values import suggest_name

ModelT = TypeVar("ModelT", bound=BaseModel)

_READ_METHODS = ("get", "head", "options")
_METHODS = (*_READ_METHODS, "post", "put", "patch", "delete")
_MEDIA_TYPE_PREFERENCE = ("application/json", "json", "form", "")


@dataclass(frozen=True)
class MockedOperation:
    """An operation's tool, and what a draft of its stateful rules needs."""

    tool: Tool
    body_fields: list[str]
    query_fields: list[str]


def convert_operations(
    document: Document, source: OpenApiSource, node: Document
) -> dict[str, MockedOperation]:
    """Return the operations of `document` that `source`, defined at `node`, selects, by tool name."""
    root = document.value
    if not isinstance(root, dict) or not re.match(r"3\.[01]\b", str(root.get("openapi"))):
        version = f"{root['openapi']!r:.60}" if isinstance(root, dict) and "openapi" in root else "missing"
        raise document.build_error(
            f"the file is not OpenAPI 3.0 or 3.1 (`openapi` is {version}); "
            "convert it to one of those versions"
        )
    converter = _OperationConverter(root, source)
    operations: dict[str, MockedOperation] = {}
    known_names: set[str] = set()
    known_tags: set[str] = set()
    location: tuple[str, ...] = ()
    try:
        for path, raw_path_item in (root.get("paths") or {}).items():
            location = ("paths", path)
            path_item = converter.schemas.resolve_reference(raw_path_item) if path.startswith("/") else {}
            for method in filter(_METHODS.__contains__, path_item):
                location = ("paths", path, method)
                operation_id = str(path_item[method].get("operationId") or f"{method} {path}")
                name = re.sub(r"[^A-Za-z0-9_-]+", "_", operation_id).strip("_")
                names, tags = {name, operation_id}, set(path_item[method].get("tags") or ())
                known_names |= names
                known_tags |= tags
                if _is_selected(source, names, tags):
                    if name in operations:
                        raise ValueError(f"another operation is also named {name!r}; change its operationId")
                    operations[name] = converter.convert_operation(path, method, path_item)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise document.find_nearest(*location).build_error(
            f"cannot mock {' '.join(location[:0:-1]) or 'the paths'}: {_describe_error(error)}. "
            "To leave an operation out, list it in `exclude`"
        ) from None
    for key, known_values in ("operations", known_names), ("exclude", known_names), ("tags", known_tags):
        for value in getattr(source, key):
            if value not in known_values:
                suggestion = suggest_name(value, sorted(known_values))
                raise node.find_nearest(key).build_error(
                    f"{value!r} in `{key}` is not in {document.path.name}; {suggestion:.300}"
                )
    if not operations:
        raise node.build_error(f"no operation of {document.path.name} is selected; select one under `paths`")
    return operations


def _is_selected(source: OpenApiSource, names: set[str], tags: set[str]) -> bool:
    if names.intersection(source.exclude):
        return False
    if source.operations or source.tags:
        return bool(names.intersection(source.operations) or tags.intersection(source.tags))
    return True


def _describe_error(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first_error = error.errors()[0]
        return f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg'].removeprefix('Value error, ')}"
    return str(error) if isinstance(error, ValueError) else f"a value has the wrong structure ({error})"


class _OperationConverter:
    def __init__(self, root: dict[str, Any], source: OpenApiSource) -> None:
        self.schemas = SchemaReader(root)
        self._root = root
        self._source = source
        self._detached_schemas: list[Any] = []

    def convert_operation(self, path: str, method: str, path_item: dict[str, Any]) -> MockedOperation:
        operation = path_item[method]
        body_properties, required_names = self._read_body(operation.get("requestBody"))
        properties, query_fields = dict(body_properties), []
        for parameter in self._iter_argument_parameters(path_item, operation):
            media = _select_media(parameter.content)[1]
            schema = self._get_schema(media.media_type_schema if media else parameter.param_schema)
            properties[parameter.name] = schema | (
                {"description": parameter.description} if parameter.description else {}
            )
            if parameter.required:
                required_names.append(parameter.name)
            if parameter.param_in.value == "query":
                query_fields.append(parameter.name)
            elif (parameter.model_extra or {}).get("x-multi-segment"):
                path = path.replace(f"{{{parameter.name}}}", f"{{{parameter.name}:path}}")
        parameters: dict[str, Any] = {"type": "object", "properties": properties}
        if required_names:
            parameters["required"] = list(dict.fromkeys(required_names))
        host, base_path = self._read_server(operation.get("servers") or path_item.get("servers"))
        fields = {
            "description": "\n\n".join(filter(None, map(operation.get, ("summary", "description")))),
            "parameters": self.schemas.convert_request_schema(parameters),
            "http": {"method": method, "path": base_path + path, "host": host},
            "writes": method not in _READ_METHODS,
            "template": False,
            **self._build_reply(operation.get("responses") or {}),
        }
        return MockedOperation(Tool.model_validate(fields), list(body_properties), query_fields)

    def _iter_argument_parameters(self, *owners: dict[str, Any]) -> Iterator[openapi.Parameter]:
        """Yield the path and query parameters of `owners`. A later owner's replace an earlier one's."""
        parameters = [
            self._parse_object(openapi.Parameter, raw_parameter)
            for owner in owners
            for raw_parameter in owner.get("parameters") or ()
        ]
        for parameter in {
            (parameter.name, parameter.param_in): parameter for parameter in parameters
        }.values():
            if parameter.param_in.value in ("path", "query"):
                yield parameter

    def _read_body(self, raw_body: Any) -> tuple[dict[str, Any], list[str]]:
        """Return the schema of each argument that the request body supplies, and the required names."""
        if not raw_body:
            return {}, []
        body = self._parse_object(openapi.RequestBody, raw_body)
        media = _select_media(body.content)[1]
        raw_schema = self._get_schema(media.media_type_schema if media else None)
        schema = self.schemas.flatten_schema(raw_schema)
        if get_schema_type(schema) not in ("object", None):
            # A text or binary body that spells JSON is decoded as JSON, so only an array can be validated.
            is_array = get_schema_type(schema) == "array"
            return {"body": raw_schema if is_array else {}}, ["body"] if body.required and is_array else []
        variants_by_name: dict[str, list[Any]] = {}
        for alternative in schema.get("oneOf") or schema.get("anyOf") or ():
            for name, child in self.schemas.flatten_schema(alternative).get("properties", {}).items():
                variants_by_name.setdefault(name, []).append(child)
        properties = {name: {"anyOf": variants} for name, variants in variants_by_name.items()}
        return properties | schema.get("properties", {}), list(
            schema.get("required", ()) if body.required else ()
        )

    def _read_server(self, raw_servers: Any) -> tuple[str | None, str]:
        """Return the hostname to mock, if any, and the path prefix of the first server."""
        server = openapi.Server.model_validate(
            (raw_servers or self._root.get("servers") or [{"url": "/"}])[0]
        )
        url = server.url
        for name, variable in (server.variables or {}).items():
            url = url.replace(f"{{{name}}}", variable.default)
        parts = urlsplit(url)
        host = parts.hostname if HOSTNAME_PATTERN.fullmatch(parts.hostname or "") else None
        if "host" in self._source.model_fields_set:
            host = self._source.host
        return host, f"/{parts.path.strip('./')}".rstrip("/")

    def _build_reply(self, raw_responses: dict[str, Any]) -> dict[str, Any]:
        """Return the fields of the reply for the lowest status that is not an error."""
        key = min((key for key in raw_responses if key[0] in "23"), default="default")
        reply: dict[str, Any] = {"status": 200 if key == "default" else int(key.upper().replace("X", "0"))}
        raw_response = self.schemas.resolve_reference(raw_responses.get(key) or {}) | {"description": ""}
        media_type, media = _select_media(self._parse_object(openapi.Response, raw_response).content)
        if not media:
            return reply | {"response": None}
        examples = [
            self._parse_object(openapi.Example, example.model_dump(by_alias=True)).value
            for example in (media.examples or {}).values()
        ]
        response = next((example for example in (media.example, *examples) if example is not None), None)
        if response is None:
            response = self.schemas.generate_example(self._get_schema(media.media_type_schema))
        if isinstance(response, str) and "json" not in media_type and "*" not in media_type:
            reply["headers"] = {"Content-Type": media_type}
        return reply | {"response": response}

    def _parse_object(self, model: type[ModelT], raw_value: Any) -> ModelT:
        return model.model_validate(self._detach_schemas(self.schemas.resolve_reference(raw_value)))

    def _detach_schemas(self, value: Any) -> Any:
        """Replace each schema in `value` with a reference that `_get_schema` accepts.

        The library's own schema model rejects valid schemas, such as `items: true`.
        """
        if not isinstance(value, dict):
            return value
        detached = {}
        for key, item in value.items():
            if key == "schema":
                detached[key] = openapi.Reference.model_validate({"$ref": str(len(self._detached_schemas))})
                self._detached_schemas.append(item)
            else:
                detached[key] = item if key in ("example", "value") else self._detach_schemas(item)
        return detached

    def _get_schema(self, reference: openapi.Reference | openapi.Schema | None) -> dict[str, Any]:
        schema = (
            self._detached_schemas[int(reference.ref)] if isinstance(reference, openapi.Reference) else {}
        )
        return schema if isinstance(schema, dict) else {}


def _select_media(content: dict[str, openapi.MediaType] | None) -> tuple[str, openapi.MediaType | None]:
    for substring in _MEDIA_TYPE_PREFERENCE:
        for media_type, media in (content or {}).items():
            if substring in media_type:
                return media_type, media
    return "", None
