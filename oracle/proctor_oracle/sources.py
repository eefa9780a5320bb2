"""The text that an agent can see, and the classification of values by whether they need a source in it."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from proctor_mocks.values import iter_strings
from proctor_oracle.values import is_multiword_string, iter_leaves
from proctor_verifier.expected import Expected

NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")

_TOKEN = re.compile(r"[0-9a-z\u00df-\u052f]+|[^\W_]")
"""A run of digits and letters, or one character of a script that has no spaces."""
_INFLECTION = re.compile(
    r"(?<=[a-z]{4})(ations?|ions?|ments?|ie[sd]|e[sd]|[ey])$|(?<=[a-z]{3})(ings?|ments?|(?<!s)s|(?<=e)d)$"
)
_ARITHMETIC = re.compile(r"(?=.*\d\)?( - | ?[+*] ?| / ))[\d. ()+*/-]+")
_ESCAPED_WHITESPACE = re.compile(r"\\+[nrt]")
_NAME_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_IDENTIFIER_WORDS = frozenset(
    {
        "id",
        "uuid",
        "code",
        "key",
        "token",
        "sku",
        "ref",
        "reference",
        "zip",
        "pin",
        "coupon",
        "promo",
        "password",
    }
)
_COMPUTABLE_NAME = re.compile(
    r"amount|total|price|quantity|count|sum|cent|date|time|timestamp|statu|country|language|locale|currency"
)
"""Matches a word, from `split_name`, of a parameter that takes a computed value or a standard code.

`split_name` strips a final s, so `status` is "statu".
"""
_COMPUTABLE = re.compile(
    r"""(?ix) [-+$€£]? \d{1,3} (,\d{3})* (\.\d+)? (%|[a-z]{1,5})?   # A quantity
    | [-+$€£]? \d+ \.\d+ (%|[a-z]{1,5})?
    | \d{4} [-/] (\d\d?|q\d|w\d\d) ([-/]\d\d? ([t\ ]\d\d:[\d:.]+ (z|[-+][\d:]+)?)?)?   # A date
    | \d\d? [-/.] \d\d? [-/.] \d{2,4} | (19|20)\d\d ([01]\d[0-3]\d)?
    | \d\d?:\d\d (:\d\d)? \ ?([ap]m|z)? | p(?=t?\d)[\dymwdths]+   # A time or a duration
    | (?=.+ ([+*/]|\ -\ )) [\d.\ ()+*/-]+   # An arithmetic expression
    """
)


def _format_value(value: Any) -> str:
    string = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return _ESCAPED_WHITESPACE.sub(" ", string)


def tokenize_value(value: Any) -> list[str]:
    """Split the JSON of `value` into lower-case tokens, without punctuation."""
    return _TOKEN.findall(_format_value(value).casefold())


def normalize_value(value: Any) -> str:
    """Return the tokens of `value` between spaces, so that a substring test matches whole tokens."""
    return f" {' '.join(tokenize_value(value))} "


@lru_cache(maxsize=4096)
def split_name(name: str) -> tuple[str, ...]:
    """Split a name in snake case or camel case into singular, lower-case words."""
    return tuple(word.lower().removesuffix("s") or "s" for word in _NAME_WORD.findall(name))


def is_identifier(value: Any, parameter_name: str = "") -> bool:
    """Return True if an agent can only copy `value`, the argument `parameter_name`, and not compute it."""
    if type(value) not in (str, int) or not re.fullmatch(r"\S+", string := str(value)):
        return False
    if has_identifier_name(parameter_name):
        return bool(re.search(r"\d|[^\W_][-_@.:][^\W_]", string))
    return not is_computable(value, parameter_name) and bool(re.search(r"\d|\w@\w", string))


def has_identifier_name(parameter_name: str) -> bool:
    last_words = split_name(parameter_name)[-1:]
    return not (_IDENTIFIER_WORDS.isdisjoint(last_words) or _has_computable_name(parameter_name))


def is_unguessable_name(value: Any, parameter_name: str) -> bool:
    """Return True if `value` is a code in capitals, a slug of three or more words, or a street address."""
    if has_identifier_name(parameter_name) and re.fullmatch("[A-Z]{6,}", str(value)):
        return True
    if {"addres", "street"}.intersection(split_name(parameter_name)) and re.match(r"\d+ \w", str(value)):
        return True
    return bool(re.fullmatch(r"[a-z]+([-_][a-z]+){2,}", str(value)))


def is_computable(value: Any, parameter_name: str) -> bool:
    """Return True if `value` is not a string, or is a quantity, a date, a time or an expression."""
    if not isinstance(value, str) or _COMPUTABLE.fullmatch(value[:200]):
        return True
    return _has_computable_name(parameter_name) and not value.isalpha()


def _has_computable_name(parameter_name: str) -> bool:
    words = split_name(parameter_name)
    return "id" not in words and any(map(_COMPUTABLE_NAME.fullmatch, words))


def is_free_text(value: Any) -> bool:
    """Return True if `value` has three or more words, and is not a name or an address."""
    return is_multiword_string(value) and not value.istitle()


def is_arithmetic(value: Any) -> bool:
    return isinstance(value, str) and bool(_ARITHMETIC.fullmatch(value[:200]))


@lru_cache(maxsize=16384)
def get_stem(token: str) -> str:
    """Return the lower-case `token` without its English ending: "cancelled" gives "cancel"."""
    return re.sub(r"([a-z])\1$", r"\1", _INFLECTION.sub("", token)) if token.isalpha() else token


class Sources:
    """A growing collection of text. Comparisons ignore case and punctuation."""

    def __init__(self, values: Iterable[Any] = ()) -> None:
        self.tokens: dict[str, None] = {}
        """An ordered set."""
        self._texts: list[str] = []
        self._raw_texts: list[str] = []
        for value in values:
            self.add_value(value)

    def add_value(self, value: Any) -> None:
        self._raw_texts.append(_format_value(value))
        tokens = _TOKEN.findall(self._raw_texts[-1].casefold())
        self.tokens.update(dict.fromkeys(tokens))
        self._texts.append(f" {' '.join(tokens)} ")

    def copy(self) -> "Sources":
        sources = Sources()
        sources.tokens, sources._texts = self.tokens.copy(), self._texts.copy()
        sources._raw_texts = self._raw_texts.copy()
        return sources

    def has_value(self, value: Any) -> bool:
        """Return True if the tokens of `value` occur consecutively."""
        tokens = tokenize_value(value)
        if not all(token in self.tokens for token in tokens):
            return False
        phrase = f" {' '.join(tokens)} "
        return len(tokens) < 2 or any(phrase in text for text in self._texts)

    def has_spelling(self, string: str) -> bool:
        """Return True if `string` occurs with the same case and punctuation."""
        return self.has_value(string) and any(string in text for text in self._raw_texts)

    def find_other_spelling(self, string: str) -> str | None:
        """Return how the sources spell `string`, if they have it only with other case or punctuation."""
        if self.has_spelling(string) or not self.has_value(string):
            return None
        pattern = re.compile(rf"(?i)\b{'[^a-z0-9]{1,2}'.join(tokenize_value(string))}\b")
        return next((match[0] for match in map(pattern.search, self._raw_texts) if match and match[0]), None)

    def has_word_forms(self, words: str) -> bool:
        """Return True if each of `words` occurs, possibly with another ending."""
        return all(
            token in self.tokens
            or any(get_stem(other) == get_stem(token) for other in self.tokens if other[:3] == token[:3])
            for token in tokenize_value(words)
        )

    def has_parts(self, value: Any) -> bool:
        """Return True if the tokens of `value` occur apart, or with other separators or prefixes."""
        tokens = tokenize_value(value)
        if all(token in self.tokens for token in tokens):
            return True
        characters = "".join(tokens)[:200]
        numbers = re.findall(r"\d+", characters)
        if len(numbers) == 1 and len(numbers[0]) > 3 and numbers[0] in self.tokens:
            return True
        pattern = re.compile(f" {' ?'.join(characters)} ")
        return any(map(pattern.search, self._texts))


def collect_synonyms(expected: Expected) -> Sources:
    """Return the words for which a regex or `$any_of` in `expected` accepts an alternative."""
    checks = expected.model_dump(mode="json", exclude_defaults=True)
    strings = [leaf for path, leaf in iter_leaves(checks) if "$any_of" in path or "any_of" in path]
    for string in iter_strings(checks):
        plain_string = re.sub(r"\\.", " ", string)
        strings += re.findall(r"[^()|]*\|[^()]*", plain_string[:2000])
    return Sources(strings)
