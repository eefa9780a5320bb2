"""Removal of the markup around an answer's words: terminal escapes, Markdown, HTML and LaTeX."""

import html
import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import regex

MAX_LATEX_DEPTH = 6

_CONTROL_SEQUENCE = r"\x1b\[[0-?]*+[ -/]*+[@-~]"
_OTHER_ESCAPE = r"\x1b(?:[\]P_][^\x07\x1b]*+(?:\x07|\x1b\\)|[ -/]*+[0-~])"
_EMPHASIS = r"`|\*(?<!\*\*)(?:(?<!\d\*)\**+|\**+(?!\d))|_(?<!__)(?:(?<!\w_)_*+|_*+(?!\w))"
_STRIKETHROUGH = r"(?<!~)~~(?=[^\s~])[^~\n]++(?<=\S)~~(?!~)"
_INLINE_TAG = r"(?i)</?(?:b|i|u|em|strong|code|mark)>"
_ENTITY = r"&(?:nbsp|amp|lt|gt|quot|#39);"
_BLOCKQUOTE = r"(?m)^> (?!\d)"  # Before a number, it may mean "greater than".
_LINK = r"\[([^\[\]\n]++)\]\((https?://[^\s()]++)\)"

_MATH_SPAN = r"(\$(?<![\\$]\$)\$?+)((?:[^$\\]++|\\.){1,200}+)\1(?![\d$])"
_LATEX_STYLE = (
    r"\\(?:boxed|[fm]box|text(?:bf|it|rm|tt|sf|normal)?|math(?:bf|it|rm|tt|sf)|bm|boldsymbol|emph|underline"
    r"|operatorname|num) ?\{([^{}]*+)\}|\{\\(?:bf|it|rm|em|tt) ([^{}]*+)\}"
)
_LATEX_FRACTION = r"((?<=\d) ?)?\\[dt]?frac ?(?|\{([^{}]*+)\}|(\d)) ?(?|\{([^{}]*+)\}|(\d))"
_LATEX_SYMBOLS = {
    **dict.fromkeys(("left", "right", "displaystyle"), ""),
    **dict.fromkeys(("quad", "qquad"), " "),
    "times": "×",
    "cdot": "·",
    "approx": "≈",
    "pm": "±",
    "pi": "π",
    "infty": "∞",
    "sqrt": "√",
    "le": "≤",
    "leq": "≤",
    "ge": "≥",
    "geq": "≥",
    "ne": "≠",
    "neq": "≠",
    "degree": "°",
}
_LATEX_SYMBOL = rf"\\({'|'.join(_LATEX_SYMBOLS)})(?![A-Za-z])"


@cache
def compile_regex(pattern: str) -> "regex.Pattern[str]":
    """Compile `pattern` on first use, which keeps imports fast."""
    return regex.compile(pattern, regex.V1)


def strip_control_sequences(text: str) -> str:
    """Remove the terminal escapes that set colors or move the cursor. These carry no text."""
    return compile_regex(_CONTROL_SEQUENCE).sub("", text) if "\x1b" in text else text


def strip_terminal_escapes(text: str) -> str:
    """Remove all terminal escapes, including window titles and the targets of hyperlinks."""
    return compile_regex(_OTHER_ESCAPE).sub("", strip_control_sequences(text)) if "\x1b" in text else text


def _strip_emphasis(text: str) -> str:
    # `re` is several times faster than `regex` on this pattern.
    return re.sub(_EMPHASIS, "", text.replace("\\_", "_"))


def _decode_entity(match: "regex.Match[str]") -> str:
    return html.unescape(match[0])


def _unwrap_links(text: str) -> str:
    """Replace each Markdown link with its text, and append its URL as a separate line."""
    link = compile_regex(_LINK)
    return "\n".join([link.sub(r"\1", text), *(url for _, url in link.findall(text))])


def _convert_latex(text: str) -> str:
    """Rewrite LaTeX math and backslash escapes as plain text."""
    if text.count("$") > 1 and re.search(r"\$(?!\d)", text):  # A digit never follows a closing delimiter.
        text = _unwrap_math_spans(text)
    if "\\" not in text and "{" not in text:
        return text
    text = compile_regex(r"(?<=\d)(?:\{,\}|(?:\\[,; ]|\{\\,\}|\\thinspace ?)(?=\d{3}(?!\d)))").sub(",", text)
    text = compile_regex(r"\^(?:\\circ|\{\\circ\})").sub("°", text)
    text = compile_regex(_LATEX_SYMBOL).sub(lambda match: _LATEX_SYMBOLS[match[1]], text)
    for _ in range(MAX_LATEX_DEPTH):  # Each pass converts the innermost groups.
        previous_text = text
        text = compile_regex(_LATEX_STYLE).sub(r"\1\2", text)
        text = compile_regex(r"(?<=[\^√])\{([^{}]*+)\}").sub(lambda match: _group_term(match[1]), text)
        text = compile_regex(_LATEX_FRACTION).sub(_format_fraction, text)
        if text == previous_text:
            break
    text = compile_regex(r"\\[,;: ]").sub(" ", text)
    return compile_regex(r"\\(?:[!()\[\]]|([$%&#.+\-]))").sub(r"\1", text)


def _unwrap_math_spans(text: str) -> str:
    """Remove the dollar signs that delimit math, and keep those of prices such as "$5 or 6$"."""
    pieces = []
    end = 0
    for match in compile_regex(_MATH_SPAN).finditer(text, overlapped=True):
        delimiter, content = match.groups()
        is_delimited = delimiter == "$$" or content[0].isspace() == content[-1].isspace()
        is_math = "\\" in content or not compile_regex(r"\p{L}{3}|\d,? \p{L}{2} \w").search(content)
        if match.start() >= end and is_delimited and is_math:
            pieces += [text[end : match.start()], content.replace("~", " ")]
            end = match.end()
    return "".join(pieces) + text[end:]


def _format_fraction(match: "regex.Match[str]") -> str:
    separator = "" if match[1] is None else " "  # In a mixed number, it follows the integer part.
    return f"{separator}{_group_term(match[2])}/{_group_term(match[3])}"


def _group_term(term: str) -> str:
    """Parenthesize `term` unless it is a single number or name."""
    term = term.strip()
    return term if compile_regex(r"-?[\w.,√]*+").fullmatch(term) else f"({term})"


class Markup(NamedTuple):
    """One kind of markup."""

    markers: tuple[str, ...]
    """A text that contains none of these substrings does not have this markup."""
    literal_pattern: str
    """If this regex is found in an expected string, that string requires the markup itself."""
    remove: Callable[[str], str]


EMPHASIS = Markup(("*", "_", "`"), _EMPHASIS, _strip_emphasis)
ALL_MARKUP = (
    Markup(("\x1b",), r"\x1b", strip_terminal_escapes),
    Markup(("~~",), "~~", lambda text: compile_regex(_STRIKETHROUGH).sub(" ", text)),
    Markup(("<",), "[<>]", lambda text: compile_regex(_INLINE_TAG).sub("", text)),
    Markup(("&",), r"&#?\w+;", lambda text: compile_regex(_ENTITY).sub(_decode_entity, text)),
    Markup((">",), ">", lambda text: compile_regex(_BLOCKQUOTE).sub("", text)),
    Markup(("](",), r"[\[\]]", _unwrap_links),
    # A backslash outside LaTeX, as in a Windows path or a regex, is literal. So is a shell variable.
    Markup(
        ("\\", "$", "^{", "{,}"),
        rf"(?s)^(?!.*(?:{_LATEX_STYLE}|{_LATEX_SYMBOL}|\\[dt]?frac|\\circ|\\[,%])).*\\|^[^$]*+\$[\p{{L}}{{(][^$]*+$",
        _convert_latex,
    ),
    EMPHASIS,
)
"""In the order of removal."""


def select_ignored_markup(expected: str) -> tuple[Markup, ...]:
    """Return the kinds of markup that `expected` does not spell literally, as `SELECT *` does emphasis."""
    return tuple(kind for kind in ALL_MARKUP if not compile_regex(kind.literal_pattern).search(expected))


def remove_markup(text: str, kinds: tuple[Markup, ...] = ALL_MARKUP) -> str:
    for kind in kinds:
        for marker in kind.markers:
            if marker in text:
                text = kind.remove(text)
                break
    return text
