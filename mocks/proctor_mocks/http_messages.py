"""The parts of a REST call other than its arguments and result: request headers, and a file as the body."""

import hashlib
import mimetypes
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from proctor_mocks.patterns import Pattern, is_operator_object
from proctor_mocks.values import format_json_preview

REQUEST_VARIABLES = ("headers", "base_url")
"""The variables that describe the request. A `let` variable of the same name takes precedence."""

_CREDENTIAL_HEADER = re.compile(
    r"auth|cookie|credential|jwt|passw|secret|session|signature|token|(?<!idempotency-)key"
)
_CREDENTIAL_VALUE = re.compile(r"((?:basic|bearer|bot|digest|token) )?(.*)", re.IGNORECASE | re.DOTALL)
_REDACTED_CREDENTIAL = re.compile(r"\[redacted [0-9a-f]{12}\]")


@dataclass(frozen=True)
class HttpRequest:
    """The HTTP request that made a tool call."""

    headers: Mapping[str, str] = field(default_factory=dict)
    """By lower-case name, with credentials intact."""
    base_url: str = ""
    """The URL to which the path of a route is relative."""


def redact_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Replace each credential in `headers` with a hash, which a check can still compare with a literal."""
    return {
        name: _redact_credential(value) if _CREDENTIAL_HEADER.search(name) else value
        for name, value in headers.items()
    }


def _redact_credential(value: str) -> str:
    scheme, credential = _CREDENTIAL_VALUE.findall(value)[0]
    if not credential or _REDACTED_CREDENTIAL.fullmatch(credential):
        return value
    return f"{scheme}[redacted {hashlib.sha256(credential.encode(errors='replace')).hexdigest()[:12]}]"


def compile_header_pattern(raw_pattern: Any) -> Pattern:
    """Return the pattern that matches redacted headers where `raw_pattern` matches the original ones."""
    if not isinstance(raw_pattern, dict) or is_operator_object(raw_pattern):
        raise ValueError(
            "`headers` must map header names to patterns, such as {Idempotency-Key: {$absent: false}}, "
            f"got {format_json_preview(raw_pattern)}"
        )
    return Pattern(
        {
            name.lower(): _redact_pattern(name, pattern)
            if _CREDENTIAL_HEADER.search(name.lower())
            else pattern
            for name, pattern in raw_pattern.items()
        }
    )


def _redact_pattern(header_name: str, pattern: Any) -> Any:
    if isinstance(pattern, list):
        return [_redact_pattern(header_name, item) for item in pattern]
    if not isinstance(pattern, dict):
        return _redact_credential(str(pattern))
    if unsupported_names := pattern.keys() - {"$absent", "$any_of", "$eq", "$not"}:
        raise ValueError(
            f"the header {header_name} is recorded as a hash, so {min(unsupported_names)} cannot test it; "
            "use its whole value, $absent, $any_of or $not, or test it in the `if` of a rule"
        )
    return {
        name: operand if name == "$absent" else _redact_pattern(header_name, operand)
        for name, operand in pattern.items()
    }


class ResponseFile(BaseModel):
    """A file that is the body of a response. A task gives its path, and the loader adds its content."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        defer_build=True,
        ser_json_bytes="base64",
        val_json_bytes="base64",
        json_schema_extra={"type": ["object", "string"]},
    )

    path: str
    content: bytes | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The call's result in the trace, and in interfaces other than REST."""
        # A new MimeTypes has only Python's built-in table, so the result is the same on every host.
        content_type, encoding = mimetypes.MimeTypes().guess_type(self.path)
        return {
            "filename": self.path.rpartition("/")[2],
            "content_type": content_type if content_type and not encoding else "application/octet-stream",
            "size": len(self.content or b""),
        }
