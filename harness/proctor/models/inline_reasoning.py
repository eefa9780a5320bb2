"""Separates the reasoning that a server without a reasoning parser leaves in a reply's text."""

import re

from proctor.models.json_values import decode_json_leniently

_TAG_NAME = r"(?i:(?:\w{1,20}[:_])?think|thinking|thought|reasoning)"
_MARKER_PAIRS = (
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|channel|>analysis", "<|channel|>final<|message|>"),
    ("<|channel>thought", "<channel|>"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
)
_UNPAIRED_CLOSING_MARKERS = ("assistantfinal", "[BEGIN FINAL RESPONSE]")
_OPENING_LITERALS, _CLOSING_LITERALS = zip(*_MARKER_PAIRS, strict=True)
_OPENING_MARKER = re.compile("|".join([f"<{_TAG_NAME}>", *map(re.escape, _OPENING_LITERALS)]))
_CLOSING_MARKER = re.compile(
    "|".join([f"</{_TAG_NAME}>", *map(re.escape, _CLOSING_LITERALS + _UNPAIRED_CLOSING_MARKERS)])
)


def split_inline_reasoning(text: str) -> tuple[str, str]:
    """Return the reasoning at the start of `text`, with its markers, and the rest of `text`.

    The opening marker is optional, because many chat templates put it at the end of the prompt.
    """
    offset = 0
    while True:
        opening = _OPENING_MARKER.search(text, offset)
        closing = _CLOSING_MARKER.search(text, offset)
        if opening and not text[offset : opening.start()].strip():
            if not closing:  # The reply was truncated during its reasoning.
                return text, ""
        elif (
            offset
            or not closing
            or (opening and opening.start() < closing.start())
            or _is_quoted(text, closing)
        ):
            return text[:offset], text[offset:]
        offset = closing.end()


def remove_inline_reasoning(text: str) -> str:
    """Return `text` without the reasoning at its start, or unchanged if it has none."""
    reasoning, remaining_text = split_inline_reasoning(text)
    return remaining_text.lstrip() if reasoning else text


def _is_quoted(text: str, marker: re.Match[str]) -> bool:
    """Return whether `marker` is in a code span, a code block or a JSON document."""
    is_in_code = text.count("`", 0, marker.start()) % 2 == 1 and "`" in text[marker.end() :]
    return is_in_code or not isinstance(decode_json_leniently(text), str)
