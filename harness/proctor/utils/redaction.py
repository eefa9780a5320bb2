"""Replaces the values of secret variables with `[redacted:NAME]`, in strings, data and byte streams."""

import base64
import copy
import dataclasses
import html
import json
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, starmap, takewhile
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, quote_plus

T = TypeVar("T")

MIN_SECRET_CHARS = 8
"""A shorter value would occur in unrelated text."""
MIN_FRAGMENT_BYTES = 16
"""The length from which one line of a secret, or one end of a truncated secret, is redacted."""
_PLACEHOLDER_PATTERN = re.compile(r"\[redacted:(\w+)\]")
_EMBEDDED_CREDENTIAL_PATTERN = re.compile(
    r"""(?ix)
    :// (?P<user>[^\s/:@]*) : (?!(?P=user)@) (?P<password>[^\s/@]+) @
    | (?: ^(?:bearer|basic)[ ] | (?:key|secret|token|password)["']?[ ]?[:=][ ]?["']? )
      (?P<token> (?<=")[^"]+ | [^\s"',;&]+ )"""
)
"""A URL's password, unless it is also the user name; or a token in a header, JSON or a connection string."""
_BASE64_LINE_BREAK = rb"(?:\r?\n|\\n)?"
_BASE64_ALTERNATIVES = {ord("+"): rb"(?:[-+]|%2[Bb])", ord("/"): rb"(?:[_/]|%2[Ff]|\\/)"}
_MAX_BYTES_PER_BASE64_CHARACTER = 5


class _Match(NamedTuple):
    start: int
    end: int
    name: str


class Redactor:
    """Finds each of `secrets`, which maps variable names to values, in any case and in common encodings."""

    def __init__(self, secrets: Mapping[str, str]) -> None:
        secrets = dict(_iter_embedded_credentials(secrets)) | dict(secrets)
        self.secrets = {
            name: secrets[name] for name in sorted(secrets) if len(secrets[name]) >= MIN_SECRET_CHARS
        }
        self._name_by_literal: dict[bytes, str] = {}
        self._name_by_wrapped_pattern: dict[re.Pattern[bytes], str] = {}
        """It and `_name_by_literal` are matched against `data.lower()`, which is faster than IGNORECASE."""
        self._name_by_base64_pattern: dict[re.Pattern[bytes], str] = {}
        for name, value in self.secrets.items():
            case_variants = {value} if value.isascii() else {value, value.lower(), value.upper()}
            for variant in sorted(case_variants):
                for literal in _list_text_encodings(variant):
                    self._name_by_literal.setdefault(literal.lower(), name)
            if len(value.strip()) >= MIN_FRAGMENT_BYTES and len(value.split()) == 1:
                self._name_by_wrapped_pattern.setdefault(
                    _compile_wrapped_pattern(os.fsencode(value.strip()).lower()), name
                )
            for pattern in _iter_base64_patterns(os.fsencode(value.strip())):
                self._name_by_base64_pattern.setdefault(pattern, name)
        max_literal_bytes = max(map(len, self._name_by_literal), default=0)
        self._max_match_bytes = 2 * _MAX_BYTES_PER_BASE64_CHARACTER * max_literal_bytes

    def redact_value(self, value: T, *, is_truncated: bool = False) -> T:
        """Return a redacted copy of `value`: a string, or any nesting of JSON data and dataclasses.

        With `is_truncated`, the strings may quote only the start or the end of a secret.
        """
        if not self.secrets:
            return value
        return map_strings(value, partial(self._redact_string, is_truncated=is_truncated))

    def find_secret_names(self, data: bytes) -> set[str]:
        """Return the name of each secret that occurs in `data`."""
        return {match.name for match in self._find_matches(data)}

    def redact_fragments(self, fragments: Sequence[str]) -> list[str]:
        """Redact the concatenation of `fragments`. A placeholder is where its secret starts."""
        chunks = [_encode_string(fragment) for fragment in fragments]
        data = b"".join(chunks)
        pending_matches = self._find_matches(data)[::-1]
        redacted_fragments = []
        offset = 0
        for end in accumulate(map(len, chunks)):
            output, offset = _replace_matches(data, pending_matches, offset, end)
            redacted_fragments.append(_decode_bytes(output))
        return redacted_fragments

    @contextmanager
    def wrap_sink(self, sink: Callable[[bytes], object]) -> Iterator[Callable[[bytes], object]]:
        """Yield a function that redacts a stream of chunks into `sink`. It is flushed on exit."""
        if not self.secrets:
            yield sink
            return
        pending_data = b""

        def write_chunk(chunk: bytes, retained_bytes: int = self._max_match_bytes) -> None:
            nonlocal pending_data
            data = pending_data = pending_data + chunk
            if len(data) < 2 * retained_bytes:  # Otherwise each small chunk would rescan the retained bytes.
                return
            matches = self._find_matches(data)[::-1]
            output, offset = _replace_matches(data, matches, 0, len(data) - retained_bytes)
            pending_data = data[offset:]
            sink(output)

        try:
            yield write_chunk
        finally:
            write_chunk(b"", retained_bytes=0)

    @contextmanager
    def open_log(self, path: Path) -> Iterator[Callable[[bytes], object]]:
        """Create the file `path`, and yield a function that appends redacted chunks to it."""
        with path.open("wb") as file, self.wrap_sink(file.write) as write_chunk:
            yield write_chunk

    def _redact_string(self, string: str, *, is_truncated: bool) -> str:
        if len(string) < MIN_SECRET_CHARS:
            return string
        data = _encode_string(string)
        matches = self._find_matches(data, self._iter_truncated_matches(data) if is_truncated else ())
        return _decode_bytes(_replace_matches(data, matches[::-1], 0, len(data))[0]) if matches else string

    def _find_matches(self, data: bytes, extra_matches: Iterable[_Match] = ()) -> list[_Match]:
        """Return the matches in `data` in order, with overlapping ones merged."""
        matches = list(extra_matches)
        lower_data = data.lower()
        for literal, name in self._name_by_literal.items():
            if literal in lower_data:
                matches += (
                    _Match(*match.span(), name) for match in re.finditer(re.escape(literal), lower_data)
                )
        for pattern, name in self._name_by_wrapped_pattern.items():
            matches += (_Match(*match.span(), name) for match in pattern.finditer(lower_data))
        for pattern, name in self._name_by_base64_pattern.items():
            matches += (_Match(*match.span(), name) for match in pattern.finditer(data))
        merged_matches: list[_Match] = []
        for match in sorted(matches, key=lambda match: (match.start, -match.end)):
            if not merged_matches or match.start >= merged_matches[-1].end:
                merged_matches.append(match)
            elif match.end > merged_matches[-1].end:
                merged_matches[-1] = merged_matches[-1]._replace(end=match.end)
        return merged_matches

    def _iter_truncated_matches(self, data: bytes) -> Iterator[_Match]:
        data = data.lower()
        reversed_data = data[::-1]
        for literal, name in self._name_by_literal.items():
            for start, end in _iter_prefix_spans(data, literal):
                yield _Match(start, end, name)
            for start, end in _iter_prefix_spans(reversed_data, literal[::-1]):
                yield _Match(len(data) - end, len(data) - start, name)


def map_strings(value: T, transform: Callable[[str], str]) -> T:
    """Return a copy of `value` with `transform` applied to each string, key and integer nested in it."""
    result: Any = value
    if isinstance(value, str | int):
        transformed_string = transform(str(value))
        if transformed_string != str(value):
            result = transformed_string
    elif isinstance(value, dict):
        result = {map_strings(key, transform): map_strings(item, transform) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        items = [map_strings(item, transform) for item in value]
        result = getattr(value, "_make", type(value))(items)
    elif dataclasses.is_dataclass(value) or hasattr(value, "model_fields_set"):
        result = copy.copy(value)
        for name in getattr(value, "__dataclass_fields__", None) or vars(value):
            object.__setattr__(result, name, map_strings(getattr(value, name), transform))
    return result  # type: ignore[no-any-return]


def restore_secrets(string: str, secrets: Mapping[str, str]) -> str:
    """Replace each placeholder in `string` whose variable is in `secrets` with its value."""
    return _PLACEHOLDER_PATTERN.sub(lambda match: secrets.get(match[1], match[0]), string)


def find_redacted_names(string: str) -> set[str]:
    """Return the variable name of each placeholder in `string`."""
    return set(_PLACEHOLDER_PATTERN.findall(string))


def _replace_matches(data: bytes, pending_matches: list[_Match], offset: int, end: int) -> tuple[bytes, int]:
    """Redact `data[offset:end]`, popping its matches from `pending_matches`, which is in reverse order.

    Return the output and the next offset, which is past `end` if a match crosses it.
    """
    parts = []
    while pending_matches and pending_matches[-1].start < end:
        match = pending_matches.pop()
        parts += [data[offset : match.start], _build_placeholder(match.name, data[match.start : match.end])]
        offset = match.end
    end = max(offset, end)
    return b"".join([*parts, data[offset:end]]), end


def _build_placeholder(name: str, matched_data: bytes) -> bytes:
    """Return the placeholder for `name`. If `matched_data` is UTF-16, so is the placeholder."""
    placeholder = f"[redacted:{name}]"
    if b"\0" not in matched_data:
        return placeholder.encode()
    if len(matched_data) % 2:  # See `_list_utf16_forms`.
        return placeholder.encode("utf-16-le")[:-1]
    is_big_endian = matched_data[::2].count(0) > matched_data[1::2].count(0)
    return placeholder.encode("utf-16-be" if is_big_endian else "utf-16-le")


def _iter_embedded_credentials(secrets: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield a name and a value for each credential that is only a part of one of `secrets`."""
    for name, value in secrets.items():
        for index, match in enumerate(_EMBEDDED_CREDENTIAL_PATTERN.finditer(value), 1):
            yield f"{name}__{index}", match["password"] or match["token"].replace("\\n", "\n")


def _list_text_encodings(secret: str) -> list[bytes]:
    """Return `secret` as it is, and as JSON, a URL, HTML, Markdown and Python's `repr` would write it.

    The forms in UTF-16 are those of the value and of its lines.
    """
    stripped_secret = secret.strip() if len(secret.strip()) >= MIN_SECRET_CHARS else secret
    raw_secret = os.fsencode(stripped_secret)
    strings = [stripped_secret, html.escape(stripped_secret), repr(stripped_secret)[1:-1]]
    strings.append(stripped_secret.replace("~", "~0").replace("/", "~1"))  # A key in a JSON pointer.
    strings.append(re.sub(r"[_*]", r"\\\g<0>", stripped_secret))  # Markdown.
    lines = [line.strip() for line in secret.splitlines() if len(line.strip()) >= MIN_FRAGMENT_BYTES]
    utf16_forms = {form for line in (stripped_secret, *lines) for form in _list_utf16_forms(line)}
    strings += lines + [form.decode() for form in utf16_forms if form.isascii()]
    for url in quote_plus(raw_secret), *(quote(raw_secret, safe) for safe in ("", "/", "!*'()")):
        strings += [url, re.sub("%..", lambda match: match[0].lower(), url)]
    for _ in range(2):  # A tool call's arguments are JSON within JSON.
        for string in set(strings):
            strings += [json.dumps(string, ensure_ascii=is_ascii)[1:-1] for is_ascii in (True, False)]
    strings.append(json.dumps(stripped_secret)[1:-1].replace("/", r"\/"))
    return sorted({raw_secret, *utf16_forms, *map(_encode_string, strings)})


def _list_utf16_forms(string: str) -> list[bytes]:
    """Return `string` in both byte orders. Latin-1 text has one form for both, without the outer null."""
    forms = [string.encode(encoding, "surrogatepass") for encoding in ("utf-16-le", "utf-16-be")]
    return [forms[0][:-1]] if max(string) <= "\xff" else forms


def _compile_wrapped_pattern(secret: bytes) -> re.Pattern[bytes]:
    """Return a pattern for `secret` with line breaks in it, as in the text of a PDF."""
    return re.compile(rb"(?: ?\r?\n)?".join(re.escape(bytes([code])) for code in secret))


def _iter_base64_patterns(secret: bytes) -> Iterator[re.Pattern[bytes]]:
    """Yield a pattern for each of the three alignments that `secret` can have within encoded data."""
    if len(secret) < MIN_SECRET_CHARS:
        return
    for padding_bytes in range(3):
        # The characters at either end also depend on the adjacent data.
        start, end = (8 * padding_bytes + 5) // 6, 8 * (padding_bytes + len(secret)) // 6
        characters = base64.b64encode(bytes(padding_bytes) + secret)[start:end]
        yield re.compile(
            _BASE64_LINE_BREAK.join(_BASE64_ALTERNATIVES.get(code, bytes([code])) for code in characters)
        )


def _iter_prefix_spans(data: bytes, literal: bytes) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each occurrence in `data` of a long enough prefix of `literal`."""
    prefix = literal[: max(MIN_SECRET_CHARS, min(MIN_FRAGMENT_BYTES, len(literal) // 2))]
    end = 0
    while (start := data.find(prefix, end)) >= 0:
        byte_pairs = zip(literal, data[start : start + len(literal)], strict=False)
        end = start + sum(takewhile(bool, starmap(operator.eq, byte_pairs)))
        yield start, end


def _encode_string(string: str) -> bytes:
    return string.encode(errors="surrogatepass")


def _decode_bytes(data: bytes) -> str:
    """Decode `data`, in which a redacted fragment may have ended within a character."""
    try:
        return data.decode(errors="surrogatepass")
    except UnicodeDecodeError:
        return data.decode(errors="replace")


NULL_REDACTOR = Redactor({})
