"""The normal forms of a text: of its case, whitespace, Unicode characters and numbers."""

import re
import unicodedata
from decimal import Decimal

import regex

from proctor_verifier.markup import ALL_MARKUP, Markup, compile_regex, remove_markup

# Digits grouped in thousands (1,234,567 and 1'234'567) or lakhs (12,34,567), except within a CSV row.
_GROUPED_NUMBER = (
    r"[1-9](?<!(?:[\d,]|\d[.']).)(?:\d{0,2}(?:[,']\d{3})++|\d?(?:,\d\d(?!\d))++,\d{3})(?![,']?\d)"
)
_SPACE_GROUPED_NUMBER = r"[1-9](?<!(?:[\d.,]|\d ).)\d{0,2}(?: \d{3}(?!\d))++"
_ZERO_FRACTION = r"\.(?<=(?<!\d\.?)\d++\.)0++(?!\.?\d)"
_TRAILING_FRACTION_ZEROS = r"(\.(?<=(?<!\d\.?)\d++\.)(?:0*+[1-9])++)0++(?!\.?\d)"
_POWER_OF_TEN = r"(?<=\d) ?[×x*·] ?10\^(?=[+\-]?\d)"
_EXPONENT_BY_SCALE = {"k": 3, " thousand": 3, " million": 6, "bn": 9, " billion": 9, " trillion": 12}
# 5M and $5m are millions, whereas 5m is a length or a duration.
_SCALE_LETTER = r"(?<=\d)(?:[MB]|(?=[mb])(?<=\p{Sc}[\d.,]{1,20})[mb])\b"
# A number that is not part of an identifier such as us-west-2, followed by an exponent, a scale or a unit.
_NUMBER_WITH_SUFFIX = (
    r"([0-9](?<!(?:[\w.]|\w-).)[0-9]{0,30}+(?:\.[0-9]{1,30}+)?+)"
    rf"(?:e([+\-]?[0-9]{{1,2}})|({'|'.join(_EXPONENT_BY_SCALE)})|(\p{{Cased}}++))(?!\w)"
)
_POSSIBLE_SUFFIX = re.compile(r"[0-9](?:[^\W\d]| [tmb])")  # Much faster than the full pattern.
_PUNCTUATION_TRANSLATION = str.maketrans(
    "−‐‑‒–‘’ʼ“”⁄", "-----'''\"\"/", "\u200b\u200e\u200f\u2060\ufeff\u00ad\ufe0f"
)


def normalize_unicode(text: str) -> str:
    """Convert `text` to NFC, with LF line endings."""
    # Normalizing a run of combining marks takes quadratic time. Unicode's stream-safe format allows 30.
    text = compile_regex(r"([\p{M}\uff9e\uff9f]{30})[\p{M}\uff9e\uff9f]++").sub(r"\1", text)
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n")


def normalize_text(text: str, markup: tuple[Markup, ...] = ALL_MARKUP, expand_scales: bool = False) -> str:
    """Remove `markup` from `text`, and normalize its case, punctuation, digit grouping and whitespace.

    Each run of whitespace becomes one character: a line feed if it has a line break or a tab, else a space.
    With `expand_scales`, "5M" becomes "5 million", which only its original case can decide.
    """
    if not text.isascii():
        text = _normalize_non_ascii(text)
    text = remove_markup(text, markup)
    if expand_scales:
        text = compile_regex(_SCALE_LETTER).sub(
            lambda match: " million" if match[0] in "Mm" else " billion", text
        )
    text = text.casefold()
    if "," in text or "'" in text:
        text = compile_regex(_GROUPED_NUMBER).sub(
            lambda match: match[0].replace(",", "").replace("'", ""), text
        )
    if "-" in text:
        text = compile_regex(r"(\p{Sc})-(?=\d)").sub(r"-\1", text)  # $-5 becomes -$5.
    if "^" in text:
        text = compile_regex(_POWER_OF_TEN).sub("e", text)
    lines = (" ".join(line.split()) for line in text.replace("\t", "\n").splitlines())
    return "\n".join(filter(None, lines))


def _normalize_non_ascii(text: str) -> str:
    # A no-break or thin space between digits groups thousands, as does a full-width comma between digits.
    text = compile_regex(r"(?<=\d)[\u00a0\u2009\u202f](?=\d{3}(?!\d))").sub(",", text)
    text = compile_regex(r"(?<![０-９])，|，(?![０-９])").sub(", ", text)
    # NFKC converts full-width forms and ligatures. Unseparated, it would make 10² into 102, and 1½ into 11/2.
    text = compile_regex(r"⁻?[⁰¹²³⁴-⁹]++").sub(r"^\g<0>", normalize_unicode(text))
    text = compile_regex(r"(?<=\d)(?=[¼-¾⅐-⅞])").sub(" ", text)
    text = compile_regex(r"[\P{No}⁰¹²³⁴-⁹¼-¾⅐-⅞]+").sub(
        lambda match: unicodedata.normalize("NFKC", match[0]), text
    )
    return text.replace("İ", "i").translate(_PUNCTUATION_TRANSLATION)


def canonicalize_numbers(text: str, is_decimal: bool) -> str:
    """Rewrite each number in the normalized `text` in one form. For `is_decimal`, see `strip_trailing_zeros`.

    For example, "12 100", "1.21e4" and "12.1k" become "12100", ".5" becomes "0.5", and "5kg" becomes "5 kg".
    """
    text = compile_regex(_SPACE_GROUPED_NUMBER).sub(lambda match: match[0].replace(" ", ""), text)
    if "-" in text:
        text = compile_regex(r"-\p{Sc}(?=\d)").sub("-", text)  # -$5 becomes -5.
        text = compile_regex(r"t(?<=-\d\dt)(?=\d\d:)").sub(" ", text)  # The T of an ISO 8601 timestamp.
    text = compile_regex(r"\.(?<![\w.)\]]\.)(?=\d)").sub("0.", text)
    if _POSSIBLE_SUFFIX.search(text):
        text = compile_regex(_NUMBER_WITH_SUFFIX).sub(_expand_suffix, text)
    if " %" in text or " per" in text:
        text = compile_regex(r"(?<=\d) (?:%|per ?cent\b)").sub("%", text)
    if " °" in text or " / " in text:
        text = compile_regex(r"(?<=\d) (?:(°)|(/) (?=\d))").sub(r"\1\2", text)
    return strip_trailing_zeros(text, is_decimal)


def _expand_suffix(match: "regex.Match[str]") -> str:
    number, exponent, scale, unit = match.groups()
    if unit:
        return f"{number} {unit}"
    return format(Decimal(f"{number}e{exponent or _EXPONENT_BY_SCALE[scale]}"), "f")


def strip_trailing_zeros(text: str, is_decimal: bool) -> str:
    """Replace 20.00 with 20. Replace 3.10 with 3.1 only if `is_decimal`, because it may be a version."""
    text = compile_regex(_ZERO_FRACTION).sub("", text)
    return compile_regex(_TRAILING_FRACTION_ZEROS).sub(r"\1", text) if is_decimal else text
