"""Profiles a file according to its suffix."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from proctor.authoring.profile.tables import profile_csv, profile_workbook
from proctor.authoring.profile.value_stats import ValueStats
from proctor.documents.extraction import UnreadableDocumentError, extract_document, get_document_format
from proctor.errors import UsageError
from proctor.tasks.parsing.diagnostics import MAX_DOCUMENT_BYTES
from proctor.tasks.parsing.document import read_document, read_text
from proctor_mocks.values import format_json_preview

MAX_RECORD_KEYS = 50
"""An object with more keys is treated as a map from ids to records."""

_UTF16_BOMS = (b"\xff\xfe", b"\xfe\xff")


def profile_artifact(path: Path) -> dict[str, Any]:
    """Return the profile of the file `path`, in the form that `proctor profile --json` prints."""
    if not path.is_file():
        raise UsageError(f"{path} is not a file; name the artifact that a task expects")
    size_bytes = path.stat().st_size
    if size_bytes > MAX_DOCUMENT_BYTES:
        raise UsageError(
            f"{path} is {size_bytes:,} bytes, over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB;"
            " profile a part of it"
        )
    suffix = path.suffix.lower()
    document_format = get_document_format(path.name)
    if suffix in (".json", ".jsonl", ".yaml", ".yml"):
        details = _profile_json_or_yaml(path)
    elif suffix in (".csv", ".tsv"):
        details = profile_csv(path)
    elif document_format == "xlsx":
        details = profile_workbook(path) | _extract_workbook_text(path)
    elif document_format and document_format != "markdown":
        details = _profile_document(path, document_format)
    else:
        details = _profile_text_or_binary(path)
    return {"file": str(path), "bytes": size_bytes, **details}


def _profile_json_or_yaml(path: Path) -> dict[str, Any]:
    stats_by_path: dict[str, ValueStats] = defaultdict(ValueStats)
    depth = _collect_stats(read_document(path).value, "$", stats_by_path)
    summaries = {json_path: stats.to_summary() for json_path, stats in stats_by_path.items()}
    return {"kind": path.suffix.lower().removeprefix("."), "depth": depth, "paths": summaries}


def _collect_stats(value: Any, json_path: str, stats_by_path: dict[str, ValueStats]) -> int:
    """Add `value`, at `json_path`, and its descendants to `stats_by_path`. Return its nesting depth."""
    stats_by_path[json_path].add_value(value)
    if isinstance(value, list):
        children = ((f"{json_path}[]", item) for item in value)
    elif not isinstance(value, dict):
        return 0
    elif _is_record_map(value):
        children = ((f"{json_path}.*", item) for item in value.values())
    else:
        children = ((_join_json_path(json_path, key), item) for key, item in value.items())
    return 1 + max((_collect_stats(child, path, stats_by_path) for path, child in children), default=0)


def _is_record_map(value: dict[str, Any]) -> bool:
    """Return True if `value` has many keys, or three or more objects under keys that end in a digit."""
    if len(value) > MAX_RECORD_KEYS:
        return True
    return sum(type(item) is dict and key[-1:].isdigit() for key, item in value.items()) >= 3


def _join_json_path(json_path: str, key: str) -> str:
    return f"{json_path}.{key}" if key.isidentifier() else f"{json_path}[{format_json_preview(key, 200)}]"


def _profile_text_or_binary(path: Path) -> dict[str, Any]:
    content = path.read_bytes()
    if b"\0" in content and not content.startswith(_UTF16_BOMS):
        return {"kind": "binary", "sha256": hashlib.sha256(content).hexdigest()}
    return {"kind": "text", **_profile_text(read_text(path))}


def _extract_workbook_text(path: Path) -> dict[str, str]:
    """Return the `text` that checks and the judge read, or the reason why they cannot read the file."""
    try:
        return {"text": extract_document(path.read_bytes(), "xlsx").text}
    except UnreadableDocumentError as error:
        return {"text_error": str(error)}


def _profile_document(path: Path, document_format: str) -> dict[str, Any]:
    """Profile the text that checks and the judge read. It is included, so that a check can quote it."""
    try:
        document = extract_document(path.read_bytes(), document_format)
    except UnreadableDocumentError as error:
        raise UsageError(f"{path} cannot be read: {error}; save it again, or profile a part of it") from None
    headings = [
        {"line": line_number, "level": level, "text": title}
        for line_number, level, title in document.headings
    ]
    return {
        "kind": document_format,
        **_profile_text(document.text),
        "headings": headings,
        "text": document.text,
    }


def _profile_text(text: str) -> dict[str, Any]:
    lines = text.removesuffix("\n").split("\n") if text else []
    return {
        "lines": len(lines),
        "blank_lines": sum(not line.strip() for line in lines),
        "words": len(text.split()),
        "characters": len(text),
        "longest_line": max(map(len, lines), default=0),
        "headings": list(_iter_markdown_headings(lines)),
    }


def _iter_markdown_headings(lines: list[str]) -> Iterator[dict[str, Any]]:
    """Yield the ATX and setext headings that are outside front matter and code fences."""
    has_front_matter = lines[:1] == ["---"] and "---" in lines[1:]
    body_start = lines.index("---", 1) + 1 if has_front_matter else 0
    open_fence = ""
    paragraph_line = ""
    for line_number, line in enumerate(lines[body_start:], body_start + 1):
        previous_line = paragraph_line
        paragraph_line = ""
        if fence := re.match(r" {0,3}(```+|~~~+)", line):
            if not open_fence:
                open_fence = fence[1]
            elif fence[1].startswith(open_fence):
                open_fence = ""
        elif open_fence:
            continue
        elif heading := re.match(r" {0,3}(#{1,6})[ \t]+(.*)", line):
            title = re.sub(r" #+$", "", heading[2].strip())
            yield {"line": line_number, "level": len(heading[1]), "text": title}
        elif previous_line and (underline := re.fullmatch(r"=+|--+", line.strip())):
            yield {"line": line_number - 1, "level": 1 if "=" in underline[0] else 2, "text": previous_line}
        else:
            paragraph_line = line.strip()
