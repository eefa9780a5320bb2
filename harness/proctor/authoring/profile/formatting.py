"""Formats an artifact's profile for a terminal."""

from collections.abc import Iterator
from typing import Any

from proctor.utils.escaping import escape_control_characters
from proctor_mocks.values import format_json_preview

MAX_PRINTED_ROWS = 200


def format_profile(profile: dict[str, Any], title: str | None = None) -> Iterator[str]:
    """Yield the lines that describe `profile`. The default `title` is the file's path and kind."""
    title = title or f"{profile['file']}: {profile['kind']}"
    yield f"{title}, {', '.join(_format_scalar_fields(profile))}"
    summaries = profile.get("paths") or profile.get("columns") or {}
    rows = [
        (escape_control_characters(name).replace("\n", " ")[:60], _format_summary(summary))
        for name, summary in summaries.items()
    ]
    for heading in profile.get("headings", ()):
        rows.append((f"line {heading['line']}", f"{'#' * heading['level']} {heading['text'][:200]}"))
    printed_rows = rows[:MAX_PRINTED_ROWS]
    label_width = max((len(label) for label, _ in printed_rows), default=0)
    for label, description in printed_rows:
        yield f"  {label:{label_width}}  {description}"
    if len(rows) > MAX_PRINTED_ROWS:
        yield f"  and {len(rows) - MAX_PRINTED_ROWS:,} more; --json prints all of them"
    for name, sheet in profile.get("sheets", {}).items():
        yield from format_profile(sheet, f"sheet {format_json_preview(name)}")


def _format_scalar_fields(profile: dict[str, Any]) -> Iterator[str]:
    for key, value in profile.items():
        if isinstance(value, dict | list) or key in ("file", "kind", "text"):
            continue
        if key == "rows_above_header" and not value:
            continue
        formatted_value = f"{value:,}" if isinstance(value, int) else format_json_preview(value)
        yield f"{key.replace('_', ' ')} {formatted_value}"


def _format_summary(summary: dict[str, Any]) -> str:
    """Format the output of `ValueStats.to_summary`. If it lists the values, ranges are omitted."""
    lists_values = "values" in summary
    sections = []
    for key, value in summary.items():
        if isinstance(value, dict):
            sections.append(", ".join(f"{name} x{count:,}" for name, count in value.items()))
        elif isinstance(value, tuple) and (not lists_values or key in ("items", "keys")):
            minimum, maximum = value
            sections.append(f"{key} {minimum}" if minimum == maximum else f"{key} {minimum} to {maximum}")
        elif key == "distinct" and not lists_values:
            sections.append(f"{value} distinct")
    return "; ".join(sections) or "empty"
