"""Decodes an HTTP request's query string and body: JSON, a URL-encoded form or multipart form data.

`proctor_mocks.arguments.build_arguments` then converts the result to a tool's arguments.
"""

import re
from email.message import Message
from email.parser import HeaderParser
from email.utils import collapse_rfc2231_value
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from proctor.gateway.quotas import LimitExceededError
from proctor.gateway.strict_json import parse_strict_json
from proctor_mocks.arguments import FormField, build_uploaded_file

MAX_FORM_FIELDS = 10_000
MAX_MULTIPART_PARTS = 1_000
MAX_PART_HEADER_BYTES = 2_048

_FORM_PREFIX = re.compile(rb"(?![\s\xef\xbb\xbf]*[\[{])[^=]*=")
_MULTIPART_DELIMITER = re.compile(rb"^--[^\r\n]{1,200}", re.MULTILINE)
_BLANK_LINE = re.compile(rb"\n\r?\n")


class DecodedRequest(NamedTuple):
    fields: list[FormField]
    """The fields of the query string and of a form, in order. A form's field replaces the query's."""
    body: Any
    """The body if it is not a form: its JSON value, or else its text. None if it is blank."""


def decode_request(query_string: str, content_type: str, body: bytes) -> DecodedRequest:
    """Decode a request with the Content-Type header `content_type`. Raise LimitExceededError past a limit.

    A JSON body is recognized under any content type, because `curl -d` labels it as a form.
    """
    query = _decode_form(query_string)
    media_type = content_type.partition(";")[0].strip().lower()
    form: list[FormField] = []
    if media_type == "multipart/form-data":
        form = _decode_multipart(body)
    elif media_type == "application/x-www-form-urlencoded" and _FORM_PREFIX.match(body):
        form = _decode_form(body.decode(errors="replace"))
    if not form:
        return DecodedRequest(query, _decode_document(body) if body.strip() else None)
    form_names = {name for name, _ in form}
    return DecodedRequest([field for field in query if field[0] not in form_names] + form, None)


def _decode_document(data: bytes) -> Any:
    """Parse `data` as JSON. Invalid JSON is returned as a string, so that the call is still recorded."""
    try:
        return parse_strict_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ValueError:
        return data.decode(errors="replace")


def _decode_form(encoded: str) -> list[FormField]:
    try:
        return list(parse_qsl(encoded, keep_blank_values=True, max_num_fields=MAX_FORM_FIELDS))
    except ValueError:
        raise LimitExceededError(f"The request exceeds the limit of {MAX_FORM_FIELDS:,} fields.") from None


def _decode_multipart(body: bytes) -> list[FormField]:
    """Return the named parts of `body`.

    The `email` package parses only their headers, because its time and depth are unbounded on a whole body.
    """
    first_delimiter = _MULTIPART_DELIMITER.search(body)
    if not first_delimiter:
        return []
    parts = body[first_delimiter.end() :].split(b"\n" + first_delimiter[0].rstrip(), MAX_MULTIPART_PARTS + 1)
    if len(parts) > MAX_MULTIPART_PARTS + 1:
        raise LimitExceededError(f"The request exceeds the limit of {MAX_MULTIPART_PARTS:,} parts.")
    fields: list[FormField] = []
    for part in parts:
        separator = _BLANK_LINE.search(part)
        if not separator or part.startswith(b"--"):
            continue
        if separator.start() > MAX_PART_HEADER_BYTES:
            raise LimitExceededError(f"A part's headers exceed the limit of {MAX_PART_HEADER_BYTES:,} bytes.")
        headers = HeaderParser().parsestr(part[: separator.start()].strip().decode(errors="replace"))
        if name := _get_disposition_parameter(headers, "name"):
            fields.append((name, _decode_part(headers, part[separator.end() :].removesuffix(b"\r"))))
    return fields


def _decode_part(headers: Message, content: bytes) -> Any:
    text = content.decode(errors="replace")
    if filename := _get_disposition_parameter(headers, "filename"):
        return build_uploaded_file(filename, headers.get_content_type(), text)
    return _decode_document(content) if headers.get_content_subtype() == "json" else text


def _get_disposition_parameter(headers: Message, name: str) -> str:
    value = collapse_rfc2231_value(headers.get_param(name, "", "content-disposition"))
    return value.encode(errors="replace").decode()
