"""Where the words and numbers of a normalized text start and end, and which of them are negated."""

from collections.abc import Iterator

from proctor_verifier.markup import compile_regex

# Scripts that are written without spaces have no word boundaries.
_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_LETTER = rf"[[\p{{L}}\p{{M}}]--[{_UNSPACED_SCRIPTS}]]"
_CJK_NUMERAL = "[〇零一二两三四五六七八九十百千万萬亿億]"
# A hyphen after a word or a number is a separator (us-west-2, 10-15, 5%-8%); elsewhere it is a minus sign.
_MINUS_SIGN = r"(?<![\p{Cased}\d%)\-])-"
# One comma between digits is a decimal mark; several commas, or one inside brackets, separate list items.
_DECIMAL_MARK = r"(?:(?<=\d)\.|(?=,)(?<=(?<![\d,\[])\d+),(?!\d++(?:,\S|\.\d)))"
_INSIDE_NUMBER = (
    rf"(?<=\d)[\d\p{{No}}]|{_DECIMAL_MARK}\d|(?<={_DECIMAL_MARK})\d"
    rf"|(?<={_CJK_NUMERAL}){_CJK_NUMERAL}"
)
_INSIDE_WORD_OR_NUMBER = (
    rf"(?<=[\d{_LETTER}]|\b(?:non|un)-)(?<!%[\da-f]{{2}}){_LETTER}|(?<=\p{{Cased}})\d|{_INSIDE_NUMBER}"
    rf"|(?<={_MINUS_SIGN}\p{{Sc}}?|(?<![\w.)])\.)\d|(?<={_MINUS_SIGN})[\p{{Sc}}.]\d"
    r"|(?<=[\p{Cased}\d])-\d"
)
# Forbidden text may start here, but required text may not.
_STARTS_INSIDE_IDENTIFIER_OR_UNIT = rf"(?<=[_°]){_LETTER}"

# A date, a path or a network such as 10.0.0.0/8 is not a fraction, and file.py:4:10 is not a time.
_NUMERATOR = r"(?<![\w/.])\d{1,20}(?:\.\d{1,20})?"
_HOUR = r"(?<![\w:.])\d\d?"
_STARTS_INSIDE_COMPOUND_NUMBER = (
    rf"(?<={_NUMERATOR}/)\d++(?!/\d)"  # 3/4
    r"|(?<=[\w)]\^-?|√|\de[+\-])\d"  # 10^3, √2, 1e-9
    r"|(?<=\d )\d/\d(?![\d/])"  # 1 1/2
    rf"|(?<={_HOUR}:)[0-5]\d(?!\d)"  # 10:30
    r"|(?<=\d{4}-)\d\d-\d\d(?!\d)|(?<=\d{4}-\d\d-)\d\d(?!\d)"  # 2024-05-20
)
_ENDS_INSIDE_COMPOUND_NUMBER = (
    rf"(?=/)(?<={_NUMERATOR})/\d++(?!/\d)"
    r"|(?<=\d|\d ?\p{L}\p{L}?)\^-?\d"
    r"|(?<=\d) \d/\d(?![\d/])"
    r"|(?<=\d) (?:hundred|thousand|[mb]illion|trillion)\b"
    r"|(?<=\d ?\p{L}{1,3})/(?!mo|yr)(?:\p{L}\p{L}?|sec|min)\b"  # 5 m/s, but not the price 5 USD/mo
    r"|(?<=\d ?\p{L}{1,3}/\p{L}\p{L}?)\^-?\d"  # 9.8 m/s^2
    r"|(?<=(?<![\w.])\d{1,3}) 0\d\d(?!\d)"  # 50 000 cannot be two numbers.
    rf"|(?<={_HOUR}):(?!00)[0-5]\d(?!\d)"
)
# Korean attaches particles to a word, so a match may end before Hangul.
_WORD_CHARACTER = rf"[[\d{_LETTER}]--\p{{Hangul}}]"
_INFLECTION = r"(?<=\p{L}{3}(\p{L}))(?:s|(?<=[sxzho])es|(?<=e)d|\1?(?:ed|ing))" + rf"(?!_?{_WORD_CHARACTER})"
_ENDS_INSIDE_WORD = (
    rf"(?<={_WORD_CHARACTER})(?!{_INFLECTION})_?{_WORD_CHARACTER}"
    r"|(?<=n)'t\b"  # can't
    r"|(?<=\b\p{L})(?:\+\+?|[#\-])(?![\w\-])"  # C++, C#, A-
)

_NEGATION_FILLER = (
    "a an the any in at on to of for from by as be been being have get yet ever even currently actually "
    "really considered located equal able going"
)
_NEGATED = (
    r"(?<=(?:(?:\b(?:(?<!\b(?:or|why) )not|never|cannot|neither|nor|no longer|unable"
    r"|rather than|instead of|without)|n't)"
    rf"(?:\s|(?<=not)-)(?:(?:{_NEGATION_FILLER.replace(' ', '|')})\s){{0,4}}"
    r"""|\bno (?=\D)|(?:≠|!=) ?)["'#\p{Sc}]?)(?!(?:only|just)\b)"""
)
_INVALID_STATEMENT_START = f"{_STARTS_INSIDE_IDENTIFIER_OR_UNIT}|{_STARTS_INSIDE_COMPOUND_NUMBER}|{_NEGATED}"
_INVALID_STATEMENT_END = f"{_ENDS_INSIDE_WORD}|{_ENDS_INSIDE_COMPOUND_NUMBER}"

# The article "a", the pronoun "I", and the letters of "it's" and "e.g.". Case is what identifies them.
_VERB_OR_CONJUNCTION = r"(?:is|was|and|or|because|since|as|but|seems|fits)\b"
_LETTER_AS_WORD = (
    rf"""(?:(?<![\w'’\-])a|(?<=(?:^|[.!?] |\n)[ *_"]{{0,4}})A|\bI)"""
    rf"""(?=[*_]{{0,3}} [*_"`]{{0,3}}(?!{_VERB_OR_CONJUNCTION})\w)"""
    r"|\bI(?=['’]\p{L})|(?<=\p{L})['’][sdmt]\b|\b(?:e\.g|i\.e|[ap]\.m)\."
)
_NO_AS_DETERMINER = r"(?i)\bno(?=[ \-](?!(?:and|or|because|since|but|is|it|i|you)\b)\p{L})"


def iter_occurrences(phrase: str, text: str) -> Iterator[int]:
    """Yield each offset of `phrase` in `text` at which it neither starts in a word nor splits a number."""
    phrase, text = phrase.replace("\n", " "), text.replace("\n", " ")
    invalid_start = compile_regex(_INSIDE_WORD_OR_NUMBER)
    invalid_end = compile_regex(_INSIDE_NUMBER)
    offset = text.find(phrase) if phrase else -1
    while offset >= 0:
        if not (invalid_start.match(text, offset) or invalid_end.match(text, offset + len(phrase))):
            yield offset
        offset = text.find(phrase, offset + 1)


def is_stated(phrase: str, text: str) -> bool:
    """Return whether `phrase` occurs in `text` as whole words and numbers, and is not negated."""
    invalid_start = compile_regex(_INVALID_STATEMENT_START)
    invalid_end = compile_regex(_INVALID_STATEMENT_END)
    return any(
        not (invalid_end.match(text, offset + len(phrase)) or invalid_start.match(text, offset))
        for offset in iter_occurrences(phrase, text)
    )


def is_negated(text: str, offset: int) -> bool:
    """Return whether a negation precedes `offset`, with at most a few words such as "in the" between."""
    return bool(compile_regex(_NEGATED).match(text, offset))


def remove_homographs(text: str, word: str) -> str:
    """Remove the English function words that are spelled as the normalized `word` from the raw `text`.

    In "Yes, it is a mammal with no tail", "a" is not the choice A, and "no" is not the answer No.
    """
    if len(word) == 1 and word.isalpha():
        return compile_regex(_LETTER_AS_WORD).sub("", text)
    if word == "no":
        has_yes = compile_regex(r"(?i)(?<!\p{L})yes(?!\p{L})").search(text)
        return compile_regex(_NO_AS_DETERMINER if has_yes else r"(?i)\bno(?= (?:idea|clue)\b)").sub("", text)
    return text
