"""Runs in which one call has arguments with the same meaning in another form."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

from proctor_mocks.values import format_json_preview, format_key_path
from proctor_oracle import relaxations
from proctor_oracle.equivalents import Equivalent, ReferenceRun
from proctor_oracle.findings import Level
from proctor_oracle.instructions import Aspect
from proctor_oracle.rewording import MAX_VARIED_CHARS, Rewriter, TextVariation, pad_text
from proctor_oracle.sources import (
    Sources,
    collect_synonyms,
    is_arithmetic,
    is_computable,
    is_free_text,
    is_identifier,
    split_name,
)
from proctor_oracle.values import ValuePath, get_last_key, iter_leaves, replace_at_path
from proctor_verifier.evidence import Evidence

_CODE_SYMBOL = re.compile(r"[=*{}<>\\]")
_PROSE_WORDS = frozenset({"note", "comment", "summary", "message", "reason", "description", "memo", "remark"})


class ArgumentEquivalentGenerator:
    """Iterates over the variations of the arguments of the successful call at `index` in `run`."""

    def __init__(self, run: ReferenceRun, index: int) -> None:
        self._run = run
        self._index = index
        self._plan = run.plans[index]
        self._call = run.calls[index]
        self._schema = run.spec.tools[self._call.tool].parameters or {}
        self._prefix = f"call {index + 1}, {self._call.tool},"

    def __iter__(self) -> Iterator[Equivalent]:
        patterns = [
            pattern
            for pattern in self._run.spec.expected.list_call_patterns()
            if pattern.tool == self._call.tool
        ]
        if not (patterns or self._call.changes):
            return  # No check reads the arguments.
        yield from self._generate_reversed_lists()
        yield from self._generate_omitted_options()
        if any(pattern.exact for pattern in patterns):
            yield from self._generate_added_options()
        for path, value in iter_leaves(self._plan.args):
            if isinstance(value, str):
                yield from self._generate_text_variations(path, value)

    def _replace_arguments(self, args: Any) -> Iterator[Evidence]:
        """Yield the run with `args`, unless they change the result of a read."""
        for evidence in self._run.replace_call(self._index, replace(self._plan, args=args)):
            if self._index in self._run.writes or evidence.calls[self._index].result == self._call.result:
                yield evidence

    def _get_parameter_schema(self, name: str | int) -> dict[str, Any]:
        schema = self._schema.get("properties", {}).get(name)
        return schema if isinstance(schema, dict) else {}

    def _get_description(self, name: str | int) -> str:
        return str(self._get_parameter_schema(name).get("description", ""))

    def _generate_reversed_lists(self) -> Iterator[Equivalent]:
        # All are reversed together, because lists of one length may be parallel.
        reversed_lists = {
            name: value[::-1]
            for name, value in self._plan.args.items()
            if isinstance(value, list)
            and value != value[::-1]
            and all(isinstance(item, str | dict) or is_identifier(item, name) for item in value)
        }
        for evidence in self._replace_arguments(self._plan.args | reversed_lists) if reversed_lists else ():
            yield Equivalent(
                f"{self._prefix} with {' and '.join(reversed_lists)} in reverse order",
                evidence,
                partial(self._classify_reversal, next(iter(reversed_lists)), evidence),
                f"order of items in {self._call.tool}",
                "accept the items in any order, or state the order in the prompt",
                [relaxations.make_lists_unordered],
            )

    def _classify_reversal(self, name: str, evidence: Evidence) -> Level:
        run = self._run
        if run.instructions.demands_listed_order(name, self._get_description(name)):
            return "note"
        is_certain = run.instructions.allows_any_order() or (
            self._call.changes and run.has_oracle_state(evidence)
        )
        return "error" if is_certain else "advice"

    def _generate_omitted_options(self) -> Iterator[Equivalent]:
        """Omit each optional argument and header that has its default, or that nothing asks for."""
        run, plan = self._run, self._plan
        plans = {}
        for name, value in plan.args.items() if "required" in self._schema else ():
            schema = self._get_parameter_schema(name)
            if name in self._schema["required"] or (
                isinstance(value, str | int) and run.tracer.has_finding(value)
            ):
                continue
            if ("default" in schema and schema["default"] == value) or not (
                run.instructions.mentions_argument(name, value) or self._is_in_results(value)
            ):
                plans[name] = replace(
                    plan, args={key: item for key, item in plan.args.items() if key != name}
                )
        for name in plan.headers:
            if name != "authorization" and not run.read_sources.has_value(name):
                plans[name] = replace(
                    plan, headers={key: item for key, item in plan.headers.items() if key != name}
                )
        for name, shorter_plan in plans.items():
            for evidence in run.replace_call(self._index, shorter_plan):
                if self._index in run.writes or evidence.calls[self._index].result == self._call.result:
                    yield self._build_option_equivalent(f"without the optional {name}", name, evidence)

    def _is_in_results(self, value: Any) -> bool:
        return Sources(call.result for call in self._run.evidence.calls[: self._index]).has_value(value)

    def _generate_added_options(self) -> Iterator[Equivalent]:
        """Add each optional argument that has a default, or that takes prose."""
        for name in self._schema.get("properties", {}):
            schema = self._get_parameter_schema(name)
            if name not in self._plan.args and ("default" in schema or _takes_prose(name)):
                args = self._plan.args | {name: schema.get("default", "As requested.")}
                for evidence in self._replace_arguments(args):
                    yield self._build_option_equivalent(f"with the optional {name}", name, evidence)

    def _build_option_equivalent(self, description: str, name: str, evidence: Evidence) -> Equivalent:
        return Equivalent(
            f"{self._prefix} {description}",
            evidence,
            lambda: "advice",
            f"optional {self._call.tool}.{name}",
            "accept the call with and without it, or say in the prompt when to pass it",
            [
                partial(relaxations.make_argument_optional, self._call.tool, name),
                partial(relaxations.exempt_differences, self._run.spec.state, self._run.evidence, evidence),
            ],
        )

    def _generate_text_variations(self, path: ValuePath, text: str) -> Iterator[Equivalent]:
        run = self._run

        @cache
        def replay_text(variation: str) -> Evidence | None:
            return next(self._replace_arguments(replace_at_path(self._plan.args, path, variation)), None)

        def is_accepted(variation: str) -> bool:
            evidence = replay_text(variation)
            return evidence is None or run.is_accepted(evidence)

        for variation in self._iter_text_variations(path, text, is_accepted):
            if evidence := replay_text(variation.text):
                yield Equivalent(
                    f"the argument {format_key_path(path)} of {self._prefix} {variation.description}",
                    evidence,
                    partial(self._classify_text, path, text, variation),
                    f"wording of {self._call.tool}.{get_last_key(path)}",
                    "check only the facts in the text, or give its wording in the prompt",
                    [
                        partial(relaxations.match_keyword, text, variation.text, run.sources),
                        partial(relaxations.exempt_differences, run.spec.state, run.evidence, evidence),
                    ],
                )

    def _iter_text_variations(
        self, path: ValuePath, text: str, is_accepted: Callable[[str], bool]
    ) -> Iterator[TextVariation]:
        run, name = self._run, get_last_key(path)
        sources = run.read_sources
        if is_arithmetic(text):
            if not sources.has_value(text):
                respaced = text.replace(" ", "") if " " in text else re.sub(r"[-+*/]", r" \g<0> ", text)
                yield TextVariation(Aspect.LAYOUT, f"written as {respaced}", respaced, is_sentence=True)
            return
        if is_identifier(text, name) or is_computable(text, name) or len(text) > MAX_VARIED_CHARS:
            return
        if _CODE_SYMBOL.search(text) and not _takes_prose(name):
            return
        description = self._get_description(path[0])
        directives = Sources([self._get_parameter_schema(path[0]), *run.instructions.list_directives(name)])
        facts = Sources([run.instructions.request, *run.instructions.list_directives(name), description])
        facts.add_value([call.result for call in run.evidence.calls[: self._index]])
        is_phrase = is_free_text(text) or (" " in text and not text.istitle())
        # A value from the policy can be copied into a field, but nothing suggests it as the text of a note.
        is_given = (facts if _takes_prose(name) else sources).has_value(text) or directives.has_value(text)
        if is_given or not (is_phrase or _takes_prose(name)):
            if spelling := sources.find_other_spelling(text):
                yield TextVariation(
                    Aspect.CASE, f"spelt {format_json_preview(spelling, 80)}, as in its source,", spelling
                )
            return
        if all(map(is_accepted, ("Other text.", pad_text(text)))):
            return
        extended = f"{text.rstrip('.')}. Thanks."
        if not is_accepted(extended):
            # Text that consists of given words may have one correct form.
            is_sentence = is_free_text(text) and not sources.has_parts(text)
            yield TextVariation(
                Aspect.EXTRA_TEXT, f"written as {format_json_preview(extended, 80)}", extended, is_sentence
            )
            return
        rewriter = Rewriter(text, is_accepted, facts, directives, collect_synonyms(run.spec.expected))
        yield from rewriter.iter_format_variations()
        yield from rewriter.iter_wording_variations()
        yield from rewriter.iter_shortened_text()

    def _classify_text(self, path: ValuePath, text: str, variation: TextVariation) -> Level | None:
        run, name = self._run, get_last_key(path)
        if run.tracer.has_finding(text):
            return None
        if not run.read_sources.has_value(text) and run.tracer.is_text_visible(text):
            return None
        description = self._get_description(path[0])
        if run.instructions.demands_format(variation.aspect, len(variation.text), name, description):
            return "note"
        return "error" if variation.is_sentence else "advice"


def _takes_prose(parameter_name: str) -> bool:
    return not _PROSE_WORDS.isdisjoint(split_name(parameter_name)[-1:])
