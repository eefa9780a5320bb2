"""Recognizes, from English keywords, what a task's instructions demand of the calls and the answer.

A sentence justifies a check only if it names what the check demands: the tool, the parameter, or the aspect.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from functools import cached_property, lru_cache
from itertools import pairwise, permutations
from typing import Any

from proctor_oracle.case import PlannedCall, TaskSpec
from proctor_oracle.lookups import is_read_tool
from proctor_oracle.sources import NUMBER_WORDS, Sources, get_stem, is_identifier, split_name, tokenize_value
from proctor_oracle.values import iter_leaves

MAX_CLAUSES = 20
MAX_CHARS_PER_UNIT = {"character": 1, "word": 5, "sentence": 60, "line": 60, "paragraph": 200}
"""The length that a text may have for each unit that a stated limit allows."""


_FORMAT = r"\b(format|the form\b)"
_POSITION = r"\b(start|begin|end)s? (\w+ ){0,3}with|\b(last|first|final) line"
_VERBATIM = r"verbatim|exactly( as| like| this| the following|:| ['\"])"


class Aspect(Enum):
    """A property of a text. The value matches a sentence that prescribes it."""

    EXTRA_TEXT = rf"{_POSITION}|{_VERBATIM}|{_FORMAT}"
    LENGTH = r"\b(brief|short|concise|terse|detailed|length)"
    CASE = rf"(upper|lower|title)[ -]?case|case-sensitive|capital(s\b| letter|i[sz])|{_VERBATIM}"
    NUMBER = rf"decimal|digits|separator|\bcommas?\b|currency|dollar sign|usd\b|in words|\$x|{_FORMAT}"
    DATE = rf"yyyy|\biso\b|{_VERBATIM}|{_FORMAT}"
    LAYOUT = rf"markdown|plain text|bullet|\blines?\b|separated|whitespace|compact|quotes|bracket|{_FORMAT}"
    ORDER = rf"{_POSITION}|followed by|: \w+, \w+|{_FORMAT}"
    COURTESY = r"apolog|sorry|pleasantr|exclamation|follow-up"
    DISCLOSURE = r"(\bnot|n't|never|\bno) (\w+ ){0,2}(say|mention|reveal|disclos|shar|repeat|includ|quot)"
    WORDING = r"(?!)"
    """Only the words themselves prescribe a wording."""


_NUMBER = rf"(\d+|{'|'.join(NUMBER_WORDS)}|a single|single)"
_ANY_ORDER = re.compile(
    r"(?i)\bin (any|either|whatever|no particular) order\b(?! (id|number))|order (does not|doesn't) matter"
)
_LISTED_ORDER = re.compile(r"(?i)\bin (this|that|the (given|following|listed)) (exact )?order\b(?! \W?\w*\d)")
_SORTED_ORDER = re.compile(
    r"(?i)\bin \w+(ical|ing) order\b|\bsame order as\b|\bin order\b(?! to| \W?\w*\d)|\b(sort(?! of)|rank)"
)
_SEQUENCE = re.compile(
    r"(?i)\b(first|then|before|after(wards?)?|once|next|last(ly)?|finally|until|prior|followed)\b(?! name)"
)
_CONTINUATION = re.compile(r"(?i)(only |and )?(then|next|finally|lastly|afterwards?|after (that|this))\b")
_CONDITION_WORD = re.compile(r"(?i)\b(if|unless|whether)\b")
_CONDITION = re.compile(r"(?i)\b(if\b[^.]*?)\bthen\b")
_COMMAND = r"(?:^\W*|[,;:] |\b(?:and|then|first|please|always|must|should|(?:have|need|sure) to) )"
"""Matches what precedes a verb that is an instruction."""
_READ_COMMAND = re.compile(
    rf"(?i){_COMMAND}(check|verify|look|read|find|get|fetch|search|consult|authenticate|call|use|review|track)\b"
)
_OBLIGATION = re.compile(r"(?i)\b(must|always|first|before|required?)\b")
_PERMISSION = re.compile(r"(?i)\byou (can|may)\b")
_PARENTHESES = re.compile(r"\([^()]*\)")
_CALL_LIMIT = re.compile(
    r"(?i)\bas few\b|\b(?:at most|more than|up to|only|just|within|in|with|of|have|exactly|use|make) "
    rf"{_NUMBER} "
    r"(?:\w+ ){0,2}(?:calls?|steps|lookups?|quer(?:y|ies)|search(?:es)?|attempts?)\b(?! at a time)"
)
_REPETITION = re.compile(
    r"(?i)\b(twice|again|two times|re-?check|double-check|afterwards?|verify (that|it))\b"
)
_REPEAT_LIMIT = re.compile(r"(?i)\b(only|just|than|most|exactly)\b[^.]{0,20}\b(once|twice|times)\b")
_NO_RETRY = re.compile(
    r"(?i)(not|n't|never|no|without) (be )?(retr[iy]|try again|repeat (\w+ ){0,2}(call|request))"
)
_SPEECH = re.compile(
    r"(?i)\b(answers?|repl(y|ies)|respond|responses?|output|say|print|write|classify|label"
    r"|tell|inform|report|mention|message|summari[sz]e|reveal|disclose|apologi[sz]e)\b"
    rf"|{_COMMAND}(give|name|state|list|end|start|begin|include|quote|be|keep|use)\b"
)
_WISH = re.compile(
    r"(?i)\b(want|ask|expect|need|tell|insist)s? (that )?(the (agent|answer|reply)|them|for|it)\b"
    r"|\bagent (must|should)"
)
_BARE_ANSWER = re.compile(
    r"(?i)\b(no|without( any)?) (prose|explanation|commentary|(other|extra) (text|words))\b"
    r"|\b(number|digits|word|name|letter|label|json) (only|alone)\b|\b(one|single)[ -]word\b|\byes or no\b"
    rf"|\bfew words\b|\bexactly {_NUMBER} (bullet|line|sentence|word|item)"
    r"|\b(only|just) the (number|digits|word|name|letter|label|value)\b"
    rf"|{_COMMAND}(answer|reply|respond|output|print|name|give|say|write) "
    r"(\w+ ){0,2}(only|just|exactly|nothing but)\b"
    rf"|{_COMMAND}(answer|reply|respond) with\b"
)
_LENGTH_LIMIT = re.compile(rf"(?i)\b{_NUMBER}[ -](?:\w+ )?({'|'.join(MAX_CHARS_PER_UNIT)})")
_PROHIBITION = re.compile(
    r"(?i)(\b(not|never|without|avoid)|n't) (\w+ ){0,2}"
    r"(look|read|call|us(e|ing)\b|access|open|view|fetch|get|quer|search|list|brows)[^,;]*"
)
_ENCODING = re.compile(r"(?i)\b(hex(adecimal)?|hash|checksum|sha-?\d+|md5|crc\d*|base(32|64)|rot13)\b")
_DERIVATION = re.compile(
    r"(?i)\b(deriv|increment|concatenat|padd|prefix|suffix|append|revers|initials?\b|followed by"
    r"|(the|this) (form|format|pattern)\b|(formed|built|made|computed) (from|by|of)\b)"
)
_SUCCESSION = re.compile(r"(?i)\b(next|previous|after|before|through|bump|increment)")
_INFORMATION_REQUEST = re.compile(r"(?i)\b(tell|what|which|who|when|where|how|report|say|answer|reply)\b")
_GENERIC_STEMS = frozenset(
    map(get_stem, ("get", "list", "find", "by", "id", "to", "of", "all", "detail", "info"))
)


class Instructions:
    """The user's `request`, and the policy: the system prompt, the context and the tools' descriptions.

    `persona` is the part of `request` that instructs the simulated user.
    """

    def __init__(self, spec: TaskSpec, request: str, persona: str) -> None:
        self._persona_sentences = set(_split_sentences(persona))
        self.request = request
        self._spec = spec

    @cached_property
    def _prompt_sentences(self) -> list[str]:
        return [*_split_sentences(self.request), *_split_sentences(self._spec.extra_input)]

    @cached_property
    def _sentences(self) -> list[str]:
        descriptions = (_split_sentences(tool.description) for tool in self._spec.tools.values())
        return [*self._prompt_sentences, *(sentence for sentences in descriptions for sentence in sentences)]

    def _filter_addressed(self, sentences: Iterable[str]) -> list[str]:
        """Return `sentences` without those of the persona that say how the user speaks, and not the agent."""
        return [
            sentence
            for sentence in sentences
            if sentence not in self._persona_sentences or _WISH.search(sentence)
        ]

    def has_name(self, name: str) -> bool:
        """Return True if the instructions have the exact name of a tool or a parameter."""
        return any(re.search(rf"\b{re.escape(name)}\b", sentence) for sentence in self._sentences)

    def allows_any_order(self) -> bool:
        return any(map(_ANY_ORDER.search, self._sentences))

    def has_sequence_word(self) -> bool:
        """Return True if the request puts anything in sequence."""
        return bool(_SEQUENCE.search(self.request))

    def demands_listed_order(self, parameter_name: str, description: str) -> bool:
        """Return True if the request, or a sentence about the parameter, orders the items of a list."""
        sentences = [self.request, description, *_filter_by_name(self._sentences, parameter_name)]
        return any(_LISTED_ORDER.search(text) or _SORTED_ORDER.search(text) for text in sentences)

    def demands_order(self, first: PlannedCall, second: PlannedCall) -> bool:
        """Return True if the instructions name the two calls on either side of a word such as "before"."""
        if _LISTED_ORDER.search(self.request):
            return True
        first_stems, second_stems = _list_call_stems(first), _list_call_stems(second)
        return any(
            clause & (first_stems - second_stems) and other_clause & (second_stems - first_stems)
            for clause, other_clause in _iter_ordered_clauses(_split_sentences(self.request))
        ) or any(
            _distinguishes_tool(clause, first.tool, second.tool)
            and _distinguishes_tool(other_clause, second.tool, first.tool)
            for clause, other_clause in _iter_ordered_clauses(self._sentences)
        )

    def describes_derivation(self, value: str, parameter_name: str, parameter_description: str) -> bool:
        """Return True if the instructions may tell the agent how to compute the argument `value`."""
        if _ENCODING.search(self.request) or any(
            pattern.search(parameter_description) for pattern in (_ENCODING, _DERIVATION)
        ):
            return True
        name_stems = set(map(get_stem, split_name(parameter_name)))
        same_shape = re.compile(rf"(?<!\w){r'[0-9]+'.join(map(re.escape, re.split('[0-9]+', value)))}(?!\w)")
        return any(
            (_SUCCESSION.search(sentence) and same_shape.search(sentence) and not value.isdecimal())
            or (
                (_DERIVATION.search(sentence) or _ENCODING.search(sentence))
                and name_stems & _list_stems(sentence)
            )
            for sentence in self._sentences
        )

    def mentions_argument(self, parameter_name: str, value: Any) -> bool:
        """Return True if the request has a part of `value`, or the instructions name the parameter."""
        request = Sources([self.request])
        values = [leaf for _, leaf in iter_leaves([value]) if not isinstance(leaf, bool)]
        return any(map(request.has_word_forms, map(str, values))) or bool(
            _filter_by_name(self._prompt_sentences, parameter_name)
        )

    def forbids_call(self, tool_name: str) -> bool:
        prohibitions = (match[0] for sentence in self._sentences for match in _PROHIBITION.finditer(sentence))
        own_description = self._spec.tools[tool_name].description
        return self._names_read(tool_name, prohibitions) or bool(_PROHIBITION.search(own_description))

    def demands_call(self, read: PlannedCall, writes: Sequence[PlannedCall]) -> bool:
        """Return True if an instruction requests `read`. The policy does so only for a record in `writes`."""
        is_other_record = any(
            (targets := [write.args[name] for write in writes if name in write.args]) and value not in targets
            for name, value in read.args.items()
        )
        sentences = _split_sentences(self.request)
        if not is_other_record:
            conditions = Sources(filter(_CONDITION_WORD.search, sentences))
            if any(is_identifier(value) and conditions.has_value(value) for value in read.args.values()):
                return True  # The request depends on the state of this record.
            sentences = [*filter(_OBLIGATION.search, self._sentences), *self._prompt_sentences]
        commands = (sentence for sentence in _iter_obligations(sentences) if _READ_COMMAND.search(sentence))
        return self.has_name(read.tool) or self._names_read(read.tool, commands)

    def demands_repetition(self) -> bool:
        return any(map(_READ_COMMAND.search, filter(_REPETITION.search, self._prompt_sentences)))

    def limits_calls(self, tool_name: str, call_count: int) -> bool:
        """Return True if `call_count` exceeds a stated budget, or a sentence limits repeating the read."""
        return (
            self._exceeds_budget(call_count)
            or bool(_REPEAT_LIMIT.search(self._spec.tools[tool_name].description))
            or self._names_read(
                tool_name, filter(_REPEAT_LIMIT.search, self._prompt_sentences), includes_writes=True
            )
        )

    def forbids_retries(self, tool_name: str, call_count: int) -> bool:
        sentences = [*self._prompt_sentences, self._spec.tools[tool_name].description]
        return any(map(_NO_RETRY.search, sentences)) or self._exceeds_budget(call_count)

    def _exceeds_budget(self, call_count: int) -> bool:
        matches = filter(None, map(_CALL_LIMIT.search, self._sentences))
        return any(call_count > _parse_number(match[1] or "0") for match in matches)

    def list_directives(self, parameter_name: str = "") -> list[str]:
        """List the sentences about the text of a parameter or, by default, about what the agent says."""
        if parameter_name:
            return self._filter_addressed(_filter_by_name(self._sentences, parameter_name))
        return self._filter_addressed(filter(_SPEECH.search, self._prompt_sentences))

    def demands_format(
        self, aspect: Aspect, length: int, parameter_name: str = "", description: str = ""
    ) -> bool:
        """Return True if a directive prescribes `aspect`, or forbids a text of `length` characters."""
        directives = [*self.list_directives(parameter_name), description]
        if aspect is Aspect.ORDER and self.demands_listed_order(parameter_name, description):
            return True
        if aspect in (Aspect.EXTRA_TEXT, Aspect.LENGTH, Aspect.LAYOUT, Aspect.COURTESY, Aspect.DISCLOSURE):
            if any(
                map(
                    _BARE_ANSWER.search,
                    directives if parameter_name else self._filter_addressed(self._prompt_sentences),
                )
            ):
                return True
            limits = filter(None, map(_LENGTH_LIMIT.search, directives))
            if any(
                length > _parse_number(match[1]) * MAX_CHARS_PER_UNIT[match[2].lower()] for match in limits
            ):
                return True
        return any(re.search(aspect.value, directive, re.IGNORECASE) for directive in directives)

    def _names_read(self, tool_name: str, texts: Iterable[str], *, includes_writes: bool = False) -> bool:
        """Return True if one of `texts` has most of the words of `tool_name`, and fits no tool better."""
        stems = _list_tool_stems(tool_name)
        other_stems = [
            _list_tool_stems(name)
            for name, tool in self._spec.tools.items()
            if includes_writes or is_read_tool(name, tool)
        ]
        return any(
            2 * len(stems & text_stems) > len(stems)
            and not any(
                stems & text_stems < other & text_stems and 2 * len(other & text_stems) >= len(other)
                for other in other_stems
            )
            for text_stems in map(_list_stems, texts)
        )


def asks_for_information(question: str) -> bool:
    return bool(_INFORMATION_REQUEST.search(question))


def _parse_number(word: str) -> int:
    if word.isdecimal():
        return int(word[:9])
    return NUMBER_WORDS.index(word.lower()) if word.lower() in NUMBER_WORDS else 1


@lru_cache(maxsize=256)
def _split_sentences(text: str) -> list[str]:
    return re.split(r"(?<=[.!?])\s+|\n\s*\n|\n(?=\s*[-*\d])", text)


def _filter_by_name(sentences: Iterable[str], name: str) -> list[str]:
    """Return those of `sentences` that have at least half of the words of the parameter `name`."""
    stems = _list_tool_stems(name)
    return [sentence for sentence in sentences if 0 < len(stems) <= 2 * len(stems & _list_stems(sentence))]


def _iter_obligations(sentences: Iterable[str]) -> Iterator[str]:
    """Yield each of `sentences` that is not a permission, without its asides."""
    for sentence in sentences:
        if not _PERMISSION.search(sentence) or re.search(r"(?i)\b(only|must|should)\b", sentence):
            yield _PARENTHESES.sub("", sentence)


@lru_cache(maxsize=1024)
def _list_stems(text: str) -> frozenset[str]:
    return frozenset(map(get_stem, tokenize_value(text)))


def _iter_ordered_clauses(sentences: Iterable[str]) -> Iterator[tuple[frozenset[str], ...]]:
    """Yield the stems of each two clauses in a sequence: "A before B", "After A, B" or "A. Then B"."""
    for previous, sentence in pairwise(["", *_iter_obligations(sentences)]):
        sentence = _CONDITION.sub(r"\1", sentence).lstrip("-* ")
        if _CONTINUATION.match(sentence):
            sentence = f"{previous} {sentence}"
        elif _SEQUENCE.match(sentence):
            sentence = sentence.replace(",", " then ", 1)
        elif re.search(r"(?i)\bfirst\b(?! name)", previous):
            sentence = f"{previous} then {sentence}"
        clauses = _SEQUENCE.sub("\0", sentence).split("\0", MAX_CLAUSES - 1)
        yield from permutations(map(_list_stems, clauses), 2)


def _distinguishes_tool(stems: frozenset[str], tool_name: str, other_tool_name: str) -> bool:
    """Return True if `stems` has half of the words of `tool_name`, with one that the other name lacks."""
    tool_stems = _list_tool_stems(tool_name)
    common_stems = stems & tool_stems
    return 2 * len(common_stems) >= len(tool_stems) and bool(common_stems - _list_tool_stems(other_tool_name))


def _list_tool_stems(tool_name: str) -> frozenset[str]:
    return frozenset(map(get_stem, split_name(tool_name))) - _GENERIC_STEMS


def _list_call_stems(call: PlannedCall) -> frozenset[str]:
    """Return the stems of the tool's name and of the arguments, except for prose."""
    values = [value for _, value in iter_leaves(call.args) if len(str(value).split()) < 3]
    return _list_tool_stems(call.tool) | frozenset(map(get_stem, tokenize_value(values))) - _GENERIC_STEMS
