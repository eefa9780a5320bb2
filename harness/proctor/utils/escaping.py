"""Escapes untrusted strings from an agent or a task, so that a terminal or CI log cannot interpret them."""

import re

_CONTROL_CHARACTER_PATTERN = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_CI_COMMAND_PATTERN = re.compile(r"(?im)^(\s*:)(?=:)|(#)(?=#(?:vso|teamcity)?\[)")


def escape_control_characters(text: str) -> str:
    """Replace each control character in `text`, except tab and newline, with its escape sequence."""
    return _CONTROL_CHARACTER_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_for_terminal(text: str) -> str:
    """Escape control characters in `text`, and insert a space into CI command prefixes such as `::`."""
    return _CI_COMMAND_PATTERN.sub(r"\g<0> ", escape_control_characters(text))


def escape_json_for_terminal(document: str) -> str:
    """Like `escape_for_terminal`, but with JSON's escapes, which preserve the value of `document`."""

    def escape_last_character(match: re.Match[str]) -> str:
        return f"{match[0][:-1]}\\u{ord(match[0][-1]):04x}"

    for pattern in _CONTROL_CHARACTER_PATTERN, _CI_COMMAND_PATTERN:
        document = pattern.sub(escape_last_character, document)
    return document
