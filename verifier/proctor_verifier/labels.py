"""Deciding which label of a classification task an answer states."""

import regex

from proctor_verifier.markup import compile_regex
from proctor_verifier.normalization import normalize_text
from proctor_verifier.text import normalize_label
from proctor_verifier.tokens import is_negated, remove_homographs

_CLAUSE_SEPARATOR = r"[.,;:!](?!\S)|[\n()—。，：]| - |\b(?:because|since)\b|</?\w+>|\p{Emoji_Presentation}"
_LINKING_WORD = r"\b(?:is|as|it's|(?:would|must) be|choose|pick|select|go with)\b"
_LABEL_PREFIX = (
    r"^(?:(?:the )?(?:option|choice|answer|label|category|class|grade)"
    r"|clearly|definitely|certainly|obviously|therefore) "
)
_NEGATION_OR_HEDGE = (
    r"n't\b|\b(?:not?|never|cannot|doubt\w*|if|whether|un(?:likely|sure|clear)|wrong|incorrect)\b"
)


def find_label_mismatch(answer: str, expected_label: str, labels: list[str]) -> str | None:
    """Return the reason that `answer` does not state `expected_label`, or None if it does.

    If `labels` lists the possible labels, `answer` may be a sentence. Otherwise, it must be the label alone.
    """
    label = normalize_label(expected_label)
    if not label:  # The label is only punctuation, such as "+" or "-".
        return None if answer.strip() == expected_label.strip() else "it is a different label"
    if normalize_label(answer).replace(" ", "") == label.replace(" ", ""):
        return None
    if not labels:
        return "it is a different label, or contains more than the label"
    # The longest label matches first, so that "not spam" does not also count as "spam".
    normalized_labels = sorted(filter(None, map(normalize_label, labels)), key=len, reverse=True)
    answer_without_homographs = answer
    for other_label in normalized_labels:
        answer_without_homographs = remove_homographs(answer_without_homographs, other_label)
    mentioned_labels = _find_mentioned_labels(normalize_text(answer_without_homographs), normalized_labels)
    if mentioned_labels != [label]:
        return f"it names {' and '.join(mentioned_labels) or 'no label'}"
    return None if _asserts_label(normalize_text(answer), label) else "it only mentions the label"


def _find_mentioned_labels(answer: str, labels: list[str]) -> list[str]:
    """List the `labels` that occur in `answer` without a negation. All arguments are normalized."""
    alternatives = "|".join(map(regex.escape, labels))
    matches = regex.finditer(rf"(?<!\w)(?:{alternatives})(?![\w#+])", answer.replace("\n", " "))
    return sorted({match[0] for match in matches if not is_negated(answer, match.start())})


def _asserts_label(answer: str, label: str) -> bool:
    """Return whether a clause of `answer` is `label`, or links it with a word such as "is", unnegated.

    For example, "not urgent" does not assert "urgent", and "I have no idea" does not assert "no".
    """
    for clause in set(compile_regex(_CLAUSE_SEPARATOR).split(answer)):
        if label not in clause:
            continue
        phrases = compile_regex(_LINKING_WORD).split(clause)
        for index, phrase in enumerate(map(normalize_label, phrases)):
            if label in (phrase, compile_regex(_LABEL_PREFIX).sub("", phrase)):
                # The phrases before the label can negate it or, if it is first, the phrase after it.
                context = phrases[:index] or phrases[1:2]
                if not compile_regex(_NEGATION_OR_HEDGE).search(" ".join(context)):
                    return True
                break
    return False
