"""Other serializations of a text file's data, and the words with which a prompt rules each one out."""

import csv
import io
import json
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from proctor_oracle.findings import Level

_REQUIRES_SAME_BYTES = re.compile(
    r"(?i)\b(byte.(for|by).byte|(byte|bit)\w*.(identical|exact)|identical|verbatim|checksums?|md5(sum)?"
    r"|sha-?\d+(sum)?|hash of (the|this|that) file)\b"
)
_MAY_SPECIFY_FORMAT = re.compile(
    r"(?i)\b(exact(ly)?|preserv\w+|unchanged|as (it is|they are)|cop(y|ies)"
    r"|restor\w+|recover\w*|decrypt\w*)\b"
)
_LINE_ENDING_WORDS = r"new.?lines?|line.(breaks?|end(ing)?s?|feeds?|terminators?)|CRLF|LF"
_TABLE_SUFFIXES = (".csv", ".tsv")
_JSON_SUFFIXES = (".json", ".jsonl")


@dataclass(frozen=True)
class Reformatting:
    """A change to a file's text that preserves its data."""

    level: Level
    """How certain it is that a correct agent could write this form."""
    description: str
    suffixes: Sequence[str]
    prompt_pattern: str
    """Matches the words of a prompt that specifies this aspect of the format."""
    convert: Callable[[str, str], str]
    """Takes a file's text and suffix. Raises ValueError or csv.Error if the text is not in that format."""


class _NumberLiteral(str):
    """A JSON number as it was written, because a prompt may specify its digits."""


def select_reformattings(path: str, text: str, prompt: str) -> Iterator[tuple[Reformatting, Level]]:
    """Yield each reformatting that changes `text` and that `prompt` allows, with its level."""
    if _REQUIRES_SAME_BYTES.search(prompt) or not text.strip():
        return
    for reformatting in _REFORMATTINGS:
        if (
            _get_suffix(path) in reformatting.suffixes
            and not re.search(rf"(?i)\b({reformatting.prompt_pattern})\b", prompt)
            and reformat_text(path, text, [reformatting]) != text
        ):
            yield reformatting, "advice" if _MAY_SPECIFY_FORMAT.search(prompt) else reformatting.level


def reformat_text(path: str, text: str, reformattings: Sequence[Reformatting]) -> str:
    """Apply each of `reformattings` that can parse `text`, which is the content of `path`."""
    for reformatting in reformattings:
        with suppress(ValueError, csv.Error, RecursionError):
            text = reformatting.convert(text, _get_suffix(path))
    return text


def _get_suffix(path: str) -> str:
    return posixpath.splitext(path)[1].lower()


def _convert_json(convert_document: Callable[[str], str], text: str, suffix: str) -> str:
    """Apply `convert_document` to the JSON document `text`, or to each line of a .jsonl file."""
    body = text.rstrip()
    documents = body.split("\n") if suffix == ".jsonl" else [body]
    return "\n".join(map(convert_document, documents)) + text[len(body) :]


def _parse_json(document: str) -> Any:
    return json.loads(document, parse_int=_NumberLiteral, parse_float=_NumberLiteral)


def _serialize_json(
    value: Any, *, indent: str, space: str, ensure_ascii: bool, reverse_keys: bool = False
) -> str:
    def serialize_value(value: Any, line_prefix: str) -> str:
        if isinstance(value, _NumberLiteral):
            return value
        if not (value and isinstance(value, dict | list)):
            return json.dumps(value, ensure_ascii=ensure_ascii)
        inner_prefix = line_prefix + indent
        if isinstance(value, list):
            brackets, items = "[]", [serialize_value(item, inner_prefix) for item in value]
        else:
            entries = reversed(value.items()) if reverse_keys else value.items()
            brackets, items = (
                "{}",
                [
                    f"{serialize_value(key, '')}:{space}{serialize_value(item, inner_prefix)}"
                    for key, item in entries
                ],
            )
        body = f",{inner_prefix or space}".join(items)
        return f"{brackets[0]}{inner_prefix}{body}{line_prefix}{brackets[1]}"

    return serialize_value(value, "\n" if indent else "")


def _reverse_json_keys(document: str) -> str:
    """Reverse the keys of each object, and keep the indentation and spacing of `document`."""
    indent = re.search(r"\n([ \t]+)", document)
    return _serialize_json(
        _parse_json(document),
        indent=indent[1] if indent else "",
        space=" " if re.search(r'": |\n', document) else "",
        ensure_ascii=document.isascii(),
        reverse_keys=True,
    )


def _toggle_json_whitespace(document: str) -> str:
    """Minify `document` or, if it is already minified, add a space after each separator."""
    serialize = partial(_serialize_json, _parse_json(document), indent="", ensure_ascii=document.isascii())
    minified = serialize(space="")
    return serialize(space=" ") if minified == document else minified


def _toggle_table_quoting(text: str, suffix: str) -> str:
    """Quote every field or, if the first is already quoted, only the fields that need it."""
    header = text.partition("\n")[0]
    delimiter = max(",;|\t", key=header.count)
    output = io.StringIO()
    csv.writer(
        output,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if header.startswith('"') else csv.QUOTE_ALL,
        lineterminator="\r\n" if header.endswith("\r") else "\n",
    ).writerows(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True))
    return output.getvalue() if text.endswith("\n") else output.getvalue().rstrip("\r\n")


def _toggle_table_line_endings(text: str, suffix: str) -> str:
    """Swap LF and CRLF, except inside quoted fields."""
    line_ending = "\n" if text.partition("\n")[0].endswith("\r") else "\r\n"
    return re.sub(r'("[^"]*")|\r?\n', lambda match: match[1] or line_ending, text)


def _toggle_final_newline(text: str, suffix: str) -> str:
    if text.endswith("\n"):
        return text.removesuffix("\n").removesuffix("\r")
    return text + ("\r\n" if "\r\n" in text else "\n")


_REFORMATTINGS = (
    Reformatting(
        "error",
        "its keys in another order",
        _JSON_SUFFIXES,
        r"(?:in (\w+ ){0,3}|key.|field.)order|order(ing)? of|sort\w*|ordered|alphabetical\w*|canonical",
        partial(_convert_json, _reverse_json_keys),
    ),
    Reformatting(
        "error",
        "other whitespace",
        _JSON_SUFFIXES,
        r"indent\w*|pretty|compact|minif\w+|white.?space|spaces|spacing|canonical",
        partial(_convert_json, _toggle_json_whitespace),
    ),
    Reformatting("advice", "other quoting", (".csv",), r"(un)?quot(e|es|ed|ing)", _toggle_table_quoting),
    Reformatting(
        "error", "other line endings", _TABLE_SUFFIXES, _LINE_ENDING_WORDS, _toggle_table_line_endings
    ),
    Reformatting(
        "error",
        "its final newline added or removed",
        (*_JSON_SUFFIXES, *_TABLE_SUFFIXES, ".txt", ".md", ".out"),
        rf"{_LINE_ENDING_WORDS}|trailing|white.?space",
        _toggle_final_newline,
    ),
)
