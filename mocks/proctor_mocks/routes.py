"""REST routes, and matching a request against them."""

import math
import re
from functools import cached_property
from typing import Any, Literal
from urllib.parse import unquote

from pydantic import BaseModel, ConfigDict, field_validator, model_validator

HOSTNAME_PATTERN = re.compile(
    r"(?=.{1,253}$)([a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?\.)+[a-z][a-z0-9-]{0,61}[a-z0-9]"
)
_PATH_PARAMETER = re.compile(r"\{([^{}/]+?)(?::path)?\}")
_MULTI_SEGMENT_MARKER = ":path}"


class Route(BaseModel):
    """The HTTP method and path template at which a tool is served."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    method: Literal["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS"] = "GET"
    path: str
    host: str | None = None
    """The hostname at which the route also answers, over HTTPS."""

    @model_validator(mode="before")
    @classmethod
    def _normalize_input(cls, raw_route: Any) -> Any:
        if isinstance(raw_route, str):
            raise ValueError(
                f"a route must be a mapping, got the string {raw_route!r}; "
                'write it as {method: GET, path: "/v1/orders/{id}"}'
            )
        if isinstance(raw_route, dict) and isinstance(raw_route.get("method"), str):
            return raw_route | {"method": raw_route["method"].upper()}
        return raw_route

    @field_validator("host")
    @classmethod
    def _validate_host(cls, host: str | None) -> str | None:
        if host is not None and not HOSTNAME_PATTERN.fullmatch(host.lower()):
            raise ValueError(
                f"the host {host!r} is invalid; write a DNS name such as api.example.com, "
                "with no scheme, port, path or wildcard"
            )
        return host and host.lower()

    @field_validator("path")
    @classmethod
    def _validate_path(cls, path: str) -> str:
        parameter_names = _PATH_PARAMETER.findall(path)
        masked_path = _PATH_PARAMETER.sub("\0", path)
        if (
            not path.startswith("/")
            or re.search(r"[{}?#]|\0[^/]*\0|/[:<]", masked_path)
            or len(set(parameter_names)) < len(parameter_names)
        ):
            raise ValueError(
                f"the path {path!r} is invalid; write it like /v1/orders/{{id}}: a leading slash, "
                "unique parameter names in braces, at most one parameter per segment, and no query string"
            )
        if path.count(_MULTI_SEGMENT_MARKER) > 1:
            raise ValueError(f"the path {path!r} has several {{NAME:path}} parameters; keep one")
        return path

    @cached_property
    def _multi_segment_index(self) -> int | None:
        """The index of the segment whose parameter may contain slashes, if there is one."""
        prefix, marker, _ = self.path.strip("/").partition(_MULTI_SEGMENT_MARKER)
        return prefix.count("/") if marker else None

    @cached_property
    def _segments(self) -> list[list[str]]:
        """The path's segments, each as [literal] or [prefix, parameter name, suffix]."""
        return [_PATH_PARAMETER.split(segment) for segment in self.path.strip("/").split("/")]

    @cached_property
    def signature(self) -> tuple[str, ...]:
        """A key that two routes share if they match the same requests."""
        segments = (unquote("\0".join(segment[::2])) for segment in self._segments)
        return (self.method, self.host or "", str(self._multi_segment_index), *segments)

    @cached_property
    def precedence(self) -> list[float]:
        """A sort key for overlapping routes. The lowest is chosen, so /orders/new precedes /orders/{id}."""
        ranks = [_rank_segment(segment) for segment in self._segments]
        if self._multi_segment_index is not None:
            ranks.insert(self._multi_segment_index, math.inf)
            ranks.append(math.inf)  # Of two such routes, the one with more segments is chosen.
        return ranks

    def match_request(self, method: str, path: str) -> dict[str, str] | None:
        """Return the path parameters if `method` and the percent-encoded `path` match, or else None."""
        request_segments = path.strip("/").split("/")
        if method.upper() != self.method:
            return None
        start = self._multi_segment_index
        if start is not None:
            end = start + len(request_segments) - len(self._segments) + 1
            request_segments[start : max(start, end)] = ["/".join(request_segments[start : max(start, end)])]
        if len(request_segments) != len(self._segments):
            return None
        parameters = {}
        for index, segment in enumerate(self._segments):
            request_segment = unquote(request_segments[index])
            if len(segment) == 1:
                if request_segment != unquote(segment[0]):
                    return None
                continue
            prefix, name, suffix = segment
            value = request_segment[len(prefix) : len(request_segment) - len(suffix)]
            may_be_empty = index == start == len(self._segments) - 1
            if not (value or may_be_empty) or request_segment != prefix + value + suffix:
                return None
            parameters[name] = value
        return parameters


def _rank_segment(segment: list[str]) -> float:
    """Rank a literal first, and then parameters by the decreasing length of their prefix and suffix."""
    if len(segment) == 1:
        return -math.inf
    prefix, _, suffix = segment
    return -len(prefix + suffix)


def find_discriminators(schema: Any, other_schema: Any) -> dict[str, list[Any]]:
    """Map each property whose allowed values are disjoint in the two schemas to those of `schema`."""
    other_values = _collect_enum_values(other_schema)
    return {
        name: values
        for name, values in _collect_enum_values(schema).items()
        if name in other_values and not any(value in other_values[name] for value in values)
    }


def _collect_enum_values(schema: Any) -> dict[str, list[Any]]:
    """Return the allowed values of each property of `schema` that has `const` or `enum`."""
    return {
        name: [subschema["const"]] if "const" in subschema else subschema["enum"]
        for name, subschema in (schema or {}).get("properties", {}).items()
        if isinstance(subschema, dict) and ("const" in subschema or "enum" in subschema)
    }
