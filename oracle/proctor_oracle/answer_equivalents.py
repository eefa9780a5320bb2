"""Runs in which a message to the user has the same facts in another form."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from proctor_mocks.values import format_json_preview
from proctor_oracle import relaxations
from proctor_oracle.equivalents import MAX_VARIED_CALLS, Equivalent, ReferenceRun
from proctor_oracle.findings import Level
from proctor_oracle.instructions import Aspect, asks_for_information
from proctor_oracle.rewording import MAX_VARIED_CHARS, Rewriter, TextVariation
from proctor_oracle.sources import Sources, collect_synonyms, is_identifier
from proctor_oracle.values import iter_leaves, split_words
from proctor_verifier.evidence import Evidence
from proctor_verifier.text import strip_code_fence

_ANSWER = "the answer"
_COURTESY = "Thank you! Sorry, unfortunately it took a while, and I apologize. Can I help with anything else?"


class AnswerEquivalentGenerator:
    """Iterates over the variations of the answer of `run`, and of its earlier messages to the user."""

    def __init__(self, run: ReferenceRun) -> None:
        self._run = run
        self._groups = run.spec.deterministic_checks.all_groups

    def __iter__(self) -> Iterator[Equivalent]:
        run = self._run
        if not any(group.has_answer_checks for group in self._groups):
            return
        limits = [group.max_length for group in self._groups if group.max_length is not None]
        for name, text, build_evidence in self._iter_messages():
            for variation in self._iter_variations(text.strip(), build_evidence) if text.strip() else ():
                if (
                    variation.aspect is not Aspect.LENGTH
                    and name == _ANSWER
                    and any(len(variation.text) > limit for limit in limits)
                ):
                    continue  # Only its length may be what fails.
                yield Equivalent(
                    f"{name} {variation.description}",
                    build_evidence(variation.text),
                    partial(self._classify_variation, variation),
                    "format of the answer",
                    "check only the facts in the answer, or state its format in the prompt",
                    [
                        partial(relaxations.allow_text, text, variation.text),
                        relaxations.ignore_case,
                        partial(relaxations.match_json_value, text),
                        partial(relaxations.match_facts, text, run.read_sources),
                    ],
                )

    def _iter_messages(self) -> Iterator[tuple[str, str, Callable[[str], Evidence]]]:
        """Yield the name and text of each message, and a function that replaces it in the evidence."""
        evidence = self._run.evidence

        def replace_earlier_answer(index: int, text: str) -> Evidence:
            answers = evidence.earlier_answers
            return replace(evidence, earlier_answers=[*answers[:index], text, *answers[index + 1 :]])

        def replace_message(index: int, text: str) -> Evidence:
            call = replace(evidence.calls[index], args={"message": text})
            return replace(evidence, calls=[*evidence.calls[:index], call, *evidence.calls[index + 1 :]])

        yield _ANSWER, evidence.answer, lambda text: replace(evidence, answer=text)
        for index, answer in enumerate(evidence.earlier_answers):
            yield "the answer to an earlier step", answer, partial(replace_earlier_answer, index)
        for index, call in enumerate(evidence.calls[:MAX_VARIED_CALLS]):
            if call.kind == "user" and isinstance(call.args, dict):
                message = str(call.args.get("message", ""))
                yield f"the message in call {index + 1}", message, partial(replace_message, index)

    @cached_property
    def _directives(self) -> Sources:
        return Sources(self._run.instructions.list_directives())

    @cached_property
    def _facts(self) -> Sources:
        """The sources of the words in a message. The policy is one only for the answer to a question."""
        run = self._run
        facts = Sources([run.instructions.request, *run.instructions.list_directives()])
        if not run.writes:
            facts = run.sources.copy()
        calls = run.evidence.calls
        if any(
            call.kind == "user_tool" for call in calls
        ):  # An error may tell the agent what the user must do.
            unassisted_run = run.replay_calls([run.plans[index] for index in run.calls])
            calls = [*calls, *(unassisted_run.calls if unassisted_run else ())]
        for call in calls:
            facts.add_value([call.result, call.error and [call.error.type, call.error.message]])
        facts.add_value([[call.tool, call.args] for call in run.writes.values()])
        return facts

    def _iter_variations(
        self, text: str, build_evidence: Callable[[str], Evidence]
    ) -> Iterator[TextVariation]:
        def is_accepted(variation: str) -> bool:
            return self._run.is_accepted(build_evidence(variation))

        with suppress(ValueError, RecursionError):
            if isinstance(document := json.loads(strip_code_fence(text)), dict | list):
                yield from self._iter_json_variations(text, document)
                return
        if any(group.answer_json for group in self._groups):
            return
        sentence = f"The answer is {text.rstrip('.')}." if len(text.split()) < 3 else f"{text} Thanks."
        is_whole_text_compared = any(
            group.answer and group.answer_match in ("exact", "label") for group in self._groups
        )
        if is_whole_text_compared or len(text) > MAX_VARIED_CHARS:
            yield TextVariation(Aspect.EXTRA_TEXT, format_json_preview(sentence, 80), sentence)
            return
        rewriter = Rewriter(
            text, is_accepted, self._facts, self._directives, collect_synonyms(self._run.spec.expected)
        )
        yield from rewriter.iter_format_variations()
        for variation in rewriter.iter_wording_variations():
            # The answer to a question without tools may be a term of common knowledge.
            if variation.is_sentence or self._run.writes or (self._run.calls and len(text.split()) > 1):
                yield variation
        if self._run.calls:
            yield from self._iter_style_variations(rewriter)

    def _iter_json_variations(self, text: str, document: Any) -> Iterator[TextVariation]:
        indented = json.dumps(document, indent=None if "\n" in text else 1, ensure_ascii=False)
        yield TextVariation(Aspect.LAYOUT, "with other whitespace in its JSON", indented)
        sources, spec = self._run.sources, self._run.spec
        if not (sources.has_value("json") or re.search(r"[{\[]\s*[\w'\"]", spec.prompt + spec.extra_input)):
            sentence = f"The answer is {', '.join(str(leaf) for _, leaf in iter_leaves(document))}."
            yield TextVariation(Aspect.WORDING, format_json_preview(sentence, 80), sentence)
        for key in dict.fromkeys(key for path, _ in iter_leaves(document) for key in path):
            if isinstance(key, str) and not (sources.has_value(key) or self._facts.has_value(key)):
                renamed = text.replace(f'"{key}"', f'"{key}_value"')
                yield TextVariation(Aspect.WORDING, f"with another name for the key {key}", renamed)

    def _iter_style_variations(self, rewriter: Rewriter) -> Iterator[TextVariation]:
        """Yield what an agent that uses tools may add to its report, or omit from it."""
        text = rewriter.text
        if any(group.min_length for group in self._groups):
            yield from rewriter.iter_shortened_text()
        yield TextVariation(Aspect.LAYOUT, "with Markdown", f"## Summary\n\n- **Result**: {text}")
        yield TextVariation(
            Aspect.COURTESY, "with thanks, an apology and an offer of help", f"{text} {_COURTESY}"
        )
        if not self._run.writes:
            return
        arguments = [call.args for call in self._run.writes.values()]
        topics = Sources(
            [self._run.instructions.request, arguments, [call.tool for call in self._run.writes.values()]]
        )
        mentions = [str(value) for _, value in iter_leaves(arguments) if is_identifier(value)]
        mentions += [
            string
            for group in self._groups
            for string in group.must_not_contain
            if topics.has_word_forms(string)
        ]
        if any(group.must_not_match for group in self._groups):
            mentions += split_words(self._run.instructions.request)
        for mention in list(dict.fromkeys(mentions))[: 5 * MAX_VARIED_CALLS]:
            description = (
                f"with a mention of {format_json_preview(mention, 60)}, from the request or a write,"
            )
            yield TextVariation(Aspect.DISCLOSURE, description, f"{text} ({mention})")

    def _classify_variation(self, variation: TextVariation) -> Level:
        run = self._run
        if run.instructions.demands_format(variation.aspect, len(variation.text)):
            return "note"
        is_exact = any(group.answer and group.answer_match == "exact" for group in run.spec.required_groups)
        is_confirmation = run.writes and not asks_for_information(run.spec.question)
        return "error" if is_exact or (variation.is_sentence and is_confirmation) else "advice"
