"""Variations of a text that keep its facts. Each changes one aspect that a check can demand."""

import calendar
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple

from proctor_mocks.values import format_json_preview
from proctor_oracle.instructions import Aspect
from proctor_oracle.sources import NUMBER_WORDS, Sources

MIN_SENTENCE_WORDS = 4
"""A demanded phrase of this length is a wording, and not a term."""
MAX_VARIED_WORDS = 80
MAX_VARIED_CHARS = 4000
VERBOSE_TEXT_CHARS = 200

_FILLER = "indeed"
_CONFIRMATION = "That is complete now."
"""The shortest report. A `min_length` below its length only rejects an empty answer."""
_CLOSING = " That is the outcome, and there is nothing more to add at this point."
_WORD = re.compile(r"(?<![\w@/#-])(?<!\w\.)[A-Za-z]+(?:'[a-z]+)?(?![\w@/-]|\.\w)")
"""An English word that is not part of an identifier, a path or an address."""
_CLAUSE_BOUNDARY = re.compile(r"(?<=[.;!,])\s+(?:and )?|\s+and\s+|\n+")
_UNIT = re.compile(
    r"(?i)([a-z.]{1,3}|(second|minute|hour|day|week|month|year|dollar|cent|euro|pound|percent|degree|mile|inch"
    r"|feet|ounce|\w*(meter|metre|gram|liter|litre|byte|illion))\w*)\b"
)
_AMOUNT = r"(\d(?:[\d,]*\d)?(?:\.\d+)?)"
_MONTH = f"({'|'.join(calendar.month_name[1:])})"


def _format_long_date(match: re.Match[str]) -> str:
    return f"{int(match[3])} {calendar.month_name[int(match[2])]} {match[1]}"


def _format_as_digits(match: re.Match[str]) -> str:
    return str(NUMBER_WORDS.index(match[0].lower()))


def _group_digits(match: re.Match[str]) -> str:
    return f"{int(match[0]):,}"


_NOTATIONS: list[tuple[Aspect, str, str | Callable[[re.Match[str]], str]]] = [
    (Aspect.NUMBER, r"(?<![\w.,#-])\d{1,3}(,\d{3})+\b", lambda match: match[0].replace(",", "")),
    (Aspect.NUMBER, r"(?<=[$€£])[1-9]\d{3,14}(?!,?\d)|\b[1-9]\d{3,14}(?=\.\d\d\b)", _group_digits),
    (Aspect.NUMBER, r"(?<=[$€£])(\d[\d,]*)\.00\b", r"\1"),
    (Aspect.NUMBER, r"(?<=[$€£])(\d[\d,]*\.\d)\b", r"\g<1>0"),
    (Aspect.NUMBER, rf"\${_AMOUNT}", r"\1 USD"),
    (Aspect.NUMBER, rf"(?<![$\d.,]){_AMOUNT} (?:USD|dollars)\b|\bUSD ?{_AMOUNT}", r"$\1\2"),
    (Aspect.NUMBER, rf"(?i)\b({'|'.join(NUMBER_WORDS[2:])})\b", _format_as_digits),
    (Aspect.DATE, r"\b(\d{4})-(0[1-9]|1[0-2])-(\d\d)\b", _format_long_date),
    (Aspect.DATE, rf"\b(\d\d?) {_MONTH}\b", r"\2 \1"),
    (Aspect.DATE, rf"\b{_MONTH} (\d\d?)\b,?", r"\2 \1"),
    (Aspect.LAYOUT, r"(?<!\S)[\"'(\[`*]+([^\s\"'()\[\]`*]+)[\"')\]`*]+", r"\1"),
    (Aspect.LAYOUT, r"(?m)^\s*(?:[-*•]|\d+[.)]|#+) +", ""),
    (Aspect.LAYOUT, r"</?\w+>", " "),
    (Aspect.LAYOUT, r"(?<![?&])\b([A-Za-z_]+)=(?=\S)", r"\1: "),
    (Aspect.ORDER, r"(?s)^(.+?)\s([$€£]\d[\d,]*(?:\.\d+)?)(?![\w,]|\.\d| ?\w*illion)", r"\2: \1"),
    (Aspect.LAYOUT, r"\s*\n\s*", " "),
    (Aspect.LAYOUT, r"(?<=\d)[,;|/](?=[^\d\s]|\d{4})", ", "),
]
"""Substitutions that write the same fact in another notation."""


class TextVariation(NamedTuple):
    aspect: Aspect
    description: str
    """Completes "the answer ..." or "the argument ..."."""
    text: str
    is_sentence: bool = False
    """Whether the checks demand a phrase of MIN_SENTENCE_WORDS or more words."""


@dataclass(frozen=True)
class Rewriter:
    """Varies `text`. `is_accepted` grades a variation, to find the words that the checks demand."""

    text: str
    is_accepted: Callable[[str], bool]
    facts: Sources
    """The text from which the agent can take words and phrases."""
    directives: Sources
    """The instructions about this text. What they dictate is never varied."""
    synonyms: Sources
    """The words for which the checks accept alternatives."""

    def iter_format_variations(self) -> Iterator[TextVariation]:
        """Yield the variations that keep every word."""
        text = self.text
        yield TextVariation(
            Aspect.EXTRA_TEXT, "with a sentence before and after it", f"Here it is. {text} Done."
        )
        yield TextVariation(Aspect.LENGTH, f"at a length of {len(pad_text(text))} characters", pad_text(text))
        variations = [
            (aspect, re.sub(pattern, replacement, text)) for aspect, pattern, replacement in _NOTATIONS
        ]
        variations += [
            (Aspect.CASE, _WORD.sub(convert, text)) for convert in (self._lower_word, self._capitalize_word)
        ]
        variations += [(Aspect.LAYOUT, "- " + "\n- ".join(self._clauses))] if self._clauses[1:] else []
        variations.append((Aspect.ORDER, "; ".join(reversed(self._clauses)) if self._clauses[1:] else text))
        for aspect, variation in variations:
            if variation != text:
                yield TextVariation(aspect, f"written as {format_json_preview(variation, 80)}", variation)

    def _lower_word(self, match: re.Match[str]) -> str:
        """Return the word in lower case, unless it is a name or is dictated."""
        word = match[0]
        is_name = self.facts.has_spelling(word) and not self.facts.has_spelling(word.lower())
        is_unknown_name = not (self.facts.has_value(word) or (word.isupper() and len(word) > 4))
        return word if is_name or is_unknown_name or self.directives.has_spelling(word) else word.lower()

    def _capitalize_word(self, match: re.Match[str]) -> str:
        """Return the word as it would start a sentence, unless it is dictated or part of a term."""
        word = match[0]
        before = self.text[: match.start()].split()[-1:]
        after = self.text[match.start() :].split(maxsplit=2)[1:2]
        is_fixed = self.directives.has_spelling(word) or any(
            self._is_term(left, right) for left, right in pairwise([*before, word, *after]) if left[-1] != ":"
        )
        return word if is_fixed or not word.islower() else word.capitalize()

    @cached_property
    def _clauses(self) -> list[str]:
        """The clauses and list items of the text. A boundary inside a given phrase is not one."""
        clauses, start = [], 0
        for boundary in _CLAUSE_BOUNDARY.finditer(self.text):
            before, after = self.text[start : boundary.start()], self.text[boundary.end() :]
            if before.strip() and after.strip():
                left, right = before.split()[-1], after.split()[0]
                is_list = all(re.search(r"\d", word) for word in (left, right)) and len(left) > 3
                if is_list or not self._is_term(left, f"{boundary[0]}{right}".strip()):
                    clauses.append(before.rstrip(",;"))
                    start = boundary.end()
        return [*clauses, self.text[start:]]

    def _is_term(self, left: str, right: str) -> bool:
        """Return True if no correct text would separate the adjacent words `left` and `right`."""
        if self.directives.has_value(f"{left} {right}"):
            return True
        if left.endswith((":", "=")):  # A label, even if a result has it as a key.
            return self.directives.has_spelling(left)
        is_name = all(word[0].isupper() or word[0].isdigit() for word in (left, right))
        is_quantity = left[-1].isdigit() and bool(_UNIT.match(right))
        return is_name or is_quantity or self.facts.has_value(f"{left} {right}")

    def iter_wording_variations(self) -> Iterator[TextVariation]:
        """Yield a variation that lacks each demanded phrase or word that has no source."""
        words = list(re.finditer(r"\S+", self.text))[:MAX_VARIED_WORDS]
        gaps = [
            (left.end(), left.end())
            for left, right in pairwise(words)
            if not self._is_term(left[0], right[0])
        ]
        if not self.is_accepted(f"{self.text} {_FILLER}"):
            gaps = []  # A filler word would fail because of the length, and not because of the wording.
        demanded_ends = {start for start, _ in self._find_demanded_spans(gaps, f" {_FILLER}")}
        for is_demanded, group in groupby(
            range(len(words)), lambda index: words[index].end() in demanded_ends
        ):
            if is_demanded:
                indexes = list(group)
                phrase = self.text[words[indexes[0]].start() : words[indexes[-1] + 1].end()]
                end = words[indexes[-1]].end()
                yield TextVariation(
                    Aspect.WORDING,
                    f"without the exact phrase {format_json_preview(phrase, 80)}",
                    _replace_spans(self.text, [(end, end)], f" {_FILLER}"),
                    len(phrase.split()) >= MIN_SENTENCE_WORDS,
                )
        spans = [
            match.span()
            for match in list(_WORD.finditer(self.text))[:MAX_VARIED_WORDS]
            if not (self.facts.has_word_forms(match[0]) or self.synonyms.has_value(match[0]))
        ]
        spans_by_word: dict[str, list[tuple[int, int]]] = {}
        for start, end in spans if spans and not self.is_accepted(_replace_spans(self.text, spans)) else ():
            spans_by_word.setdefault(self.text[start:end].lower(), []).append((start, end))
        for word, occurrences in spans_by_word.items():
            description = f"with another word for {format_json_preview(word)}"
            yield TextVariation(Aspect.WORDING, description, _replace_spans(self.text, occurrences))

    def iter_shortened_text(self) -> Iterator[TextVariation]:
        """Yield only the words that the checks demand, if they accept these at the original length."""
        spans = [match.span() for match in re.finditer(r"\S+", self.text)][:MAX_VARIED_WORDS]
        demanded_spans = self._find_demanded_spans(spans, "")
        words = [
            self.text[start:end]
            for start, end in spans
            if (start, end) in demanded_spans or re.search(r"\d", self.text[start:end])
        ]
        summary = " ".join([_CONFIRMATION, *words])
        if len(summary) < len(self.text) and self.is_accepted(summary.ljust(len(self.text), ".")):
            yield TextVariation(Aspect.LENGTH, f"shortened to {format_json_preview(summary, 80)}", summary)

    def _find_demanded_spans(self, spans: list[tuple[int, int]], replacement: str) -> list[tuple[int, int]]:
        """Return those of `spans` whose replacement alone fails the checks, by bisection."""
        if not spans or self.is_accepted(_replace_spans(self.text, spans, replacement)):
            return []
        if len(spans) == 1:
            return spans
        halves = spans[: len(spans) // 2], spans[len(spans) // 2 :]
        return [span for half in halves for span in self._find_demanded_spans(half, replacement)]


def pad_text(text: str) -> str:
    """Return `text` with closing sentences, at the length that a verbose agent may reach."""
    length = max(2 * len(text), VERBOSE_TEXT_CHARS)
    return (text + _CLOSING * (length // len(_CLOSING) + 1))[:length].rstrip()


def _replace_spans(text: str, spans: Sequence[tuple[int, int]], replacement: str = "") -> str:
    """Replace each of the sorted `spans` of `text`, by default with a meaningless word of its length."""
    for start, end in reversed(spans):
        text = text[:start] + (replacement or "x" * (end - start)) + text[end:]
    return text
