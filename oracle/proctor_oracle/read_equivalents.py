"""Runs that omit, replace, add or repeat a read."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, islice

from proctor_oracle import relaxations
from proctor_oracle.case import PlannedCall, is_likely_write
from proctor_oracle.equivalents import Equivalent, ReferenceRun
from proctor_oracle.findings import Level
from proctor_oracle.lookups import LookupSearch, has_read_verb, is_transient_error
from proctor_oracle.retry_equivalents import generate_retries
from proctor_oracle.sources import Sources, is_arithmetic, is_identifier
from proctor_oracle.values import get_at_path, is_literal_pattern, iter_leaves, split_words
from proctor_verifier.evidence import Call, Evidence
from proctor_verifier.expected import CallPattern

MAX_CANDIDATES = 200
"""How many possible calls of one tool are compared with a pattern."""
MAX_EXECUTED_CANDIDATES = 8
MAX_LISTED_RECORDS = 10
"""An agent may read every record in a list of identifiers up to this length."""

_LIMIT_REMEDY = "allow more calls, or state the limit in the prompt"


class ReadEquivalentGenerator:
    """Iterates over the variations of the reads of `run`, and the retries of its calls and the added ones."""

    def __init__(self, run: ReferenceRun) -> None:
        self._run = run
        groups = run.spec.expected.all_groups
        self._has_total_limit = any(group.max_steps or group.max_tool_calls is not None for group in groups)
        self._limits: list[CallPattern] = [pattern for group in groups for pattern in group.must_not_call]
        self._limits += [count for group in groups for count in group.call_counts if count.max is not None]
        self._plans, self._evidence = run.plans, run.evidence
        """The oracle's run, with the lookups that it omits once they are known to pass."""

    def __iter__(self) -> Iterator[Equivalent]:
        yield from self._generate_dropped_reads()
        if self._has_total_limit or self._limits:
            yield from self._generate_added_lookups()
            yield from self._generate_listed_reads()
        yield from generate_retries(self._run, self._plans, self._evidence, 0)
        for pattern in self._list_restricted_reads() if self._run.calls else ():
            yield from self._generate_added_read(pattern)

    def _generate_dropped_reads(self) -> Iterator[Equivalent]:
        """Omit each read that a check may require, and then all calls of its tool."""
        run = self._run
        checked_tools = {pattern.tool for pattern in run.spec.expected.list_call_patterns()}
        reads = {
            index: call
            for index, call in run.calls.items()
            if run.is_read(call) and (call.tool in checked_tools or call.changes)
        }
        selections: list[tuple[int, ...]] = [(index,) for index in reads]
        selections += [
            tuple(other for other in reads if reads[other].tool == call.tool) for call in reads.values()
        ]
        for indexes in dict.fromkeys(selections):
            plan = run.plans[indexes[0]]
            omitted = f"call {indexes[0] + 1}, {plan}" if len(indexes) == 1 else f"each call to {plan.tool}"
            for evidence in run.iter_replay(
                [plan for index, plan in enumerate(run.plans) if index not in indexes]
            ):
                yield Equivalent(
                    f"omitting {omitted}, whose result is not needed,",
                    evidence,
                    partial(self._classify_dropped_reads, indexes, evidence),
                    f"required read {plan.tool}",
                    "do not require the call, or ask for it in the prompt",
                    [
                        partial(relaxations.remove_requirement, plan),
                        partial(relaxations.exempt_differences, run.spec.state, run.evidence, evidence),
                    ],
                )
                if len(indexes) == 1 and not run.is_accepted(evidence):
                    yield from self._generate_replaced_read(indexes[0])

    def _classify_dropped_reads(self, indexes: Sequence[int], evidence: Evidence) -> Level | None:
        run, index = self._run, indexes[0]
        calls, call = run.evidence.calls, run.calls[index]
        kept_calls = [other for position, other in enumerate(calls) if position not in indexes]
        if [other.failed for other in kept_calls] != [other.failed for other in evidence.calls]:
            return None  # A later call gets the fault instead.
        writes = [run.plans[position] for position in run.writes]
        is_demanded = any(run.instructions.demands_call(run.plans[position], writes) for position in indexes)
        if any((call.tool, call.args) == (other.tool, other.args) for other in kept_calls):
            is_demanded &= run.instructions.demands_repetition()
        if len(indexes) == 1 and index and _is_same_exchange(call, calls[index - 1]):
            return "note" if is_demanded else "error"
        if not (run.writes or _is_computation(call) or self._has_answer_source(kept_calls)):
            return None  # The reads are the work.
        uses_lookups = bool(run.writes) and not is_demanded
        if any(self._is_only_source(position, indexes, uses_lookups=uses_lookups) for position in indexes):
            return None
        # The result may still be what decides between actions, so this is never an error.
        return "note" if is_demanded else "advice"

    def _has_answer_source(self, calls: Sequence[Call]) -> bool:
        """Return True if the results of `calls` have a number or an identifier of the answer."""
        results = Sources(call.result for call in calls)
        return any(
            results.has_value(word) and not self._run.sources.has_value(word)
            for word in split_words(self._run.evidence.answer)
            if any(map(str.isdigit, word))
        )

    def _is_only_source(self, index: int, omitted_indexes: Sequence[int], *, uses_lookups: bool) -> bool:
        """Return True if later work has a value that only the call at `index` reveals.

        `uses_lookups` also searches the tools that the oracle omits, which takes hundreds of calls.
        """
        run = self._run
        calls, call = run.evidence.calls, run.calls[index]
        if _is_computation(call):
            return False
        result, arguments = Sources([call.result]), Sources([call.args])
        earlier_calls = [
            other for position, other in enumerate(calls[:index]) if position not in omitted_indexes
        ]
        search = run.create_search(earlier_calls, excluded_tool=call.tool)
        uses = [
            (other.args, other.result)
            for position, other in enumerate(calls)
            if position > index and position not in omitted_indexes
        ]
        for values, later_result in (*uses, (split_words(run.evidence.answer), None)):
            if any(
                result.has_value(value)
                and not (arguments.has_value(value) or search.sources.has_value(value))
                and not (uses_lookups and search.find_value(value, run.spec.state))
                for _, value in iter_leaves(values)
            ):
                return True
            search.add_result(later_result)
        return False

    def _generate_replaced_read(self, index: int) -> Iterator[Equivalent]:
        """Yield a run in which another tool returns the identifier that the call at `index` does."""
        run, call = self._run, self._run.calls[index]
        if not is_identifier(call.result):
            return
        search = run.create_search(run.evidence.calls[:index], excluded_tool=call.tool)
        for name in search.tool_names:
            for plan, other in self._execute_candidates(search.iter_calls(name)):
                if other.result != call.result:
                    continue
                for evidence in run.replace_call(index, plan):
                    yield Equivalent(
                        f"replacing call {index + 1}, {call.tool}, with {plan}, which has the same result,",
                        evidence,
                        lambda: "note" if run.instructions.has_name(call.tool) else "advice",
                        f"required read {call.tool}",
                        "accept either tool with `any_of`, or name the tool in the prompt",
                        [partial(relaxations.remove_requirement, run.plans[index])],
                    )
                return

    def _generate_added_lookups(self) -> Iterator[Equivalent]:
        run = self._run
        lookups_by_index = run.tracer.omitted_lookups
        lookups = list(chain.from_iterable(lookups_by_index.values()))
        plans = [
            plan
            for index, oracle_plan in enumerate(run.plans)
            for plan in (*lookups_by_index.get(index, ()), oracle_plan)
        ]
        if not (lookups and (evidence := run.replay_calls(plans))):
            return
        if run.is_accepted(evidence):
            self._plans, self._evidence = plans, evidence
        tool_names = ", ".join(plan.tool for plan in lookups)
        yield Equivalent(
            f"adding the lookups that reveal the oracle's arguments ({tool_names})",
            evidence,
            lambda: "error",
            "call limit",
            "allow more calls, and add the lookups to the oracle",
            [partial(relaxations.raise_call_limits, None, len(lookups) + 1)],
        )

    def _generate_listed_reads(self) -> Iterator[Equivalent]:
        """Yield a run that reads every record of a list from which the oracle selects without a hint."""
        run, calls = self._run, self._evidence.calls
        added_reads: list[PlannedCall] = []
        for index, call in enumerate(calls):
            if call.kind != "tool" or call.refusal or not run.is_read(call):
                continue
            results = [earlier.result for earlier in calls[:index]]
            for name, value in call.args.items():
                if not is_identifier(value, name) or run.sources.has_value(value):
                    continue
                paths = (path for path, leaf in iter_leaves(results) if leaf == value and len(path) > 1)
                items = next((get_at_path(results, path[:-1]) for path in paths if type(path[-1]) is int), ())
                for item in items if len(items) <= MAX_LISTED_RECORDS else ():
                    read = replace(self._plans[index], args=call.args | {name: item})
                    if read not in (*self._plans, *added_reads):
                        added_reads.append(read)
        for evidence in run.iter_replay([*self._plans, *added_reads]) if added_reads else ():
            yield Equivalent(
                f"reading the other records of a list to find the right one, such as {added_reads[0]},",
                evidence,
                partial(self._classify_added_read, added_reads[0], evidence),
                "call limit",
                _LIMIT_REMEDY,
                [partial(relaxations.raise_call_limits, None, len(added_reads) + 1)],
            )

    def _list_restricted_reads(self) -> list[CallPattern]:
        """List patterns for the reads that a check limits, or that may have a side effect."""
        patterns = []
        called_tools = {plan.tool for plan in self._plans}
        write_tools = {call.tool for call in self._run.calls.values() if not self._run.is_read(call)}
        for name, tool in self._run.spec.tools.items():
            # A forbidden tool with no `writes` may be a write that its author has not marked.
            is_known = name in called_tools or "writes" in tool.model_fields_set
            is_write = name in write_tools or tool.has_side_effect or is_likely_write(name, tool)
            if not (has_read_verb(name) or (is_known and not is_write)):
                continue
            limits = [pattern for pattern in self._limits if pattern.tool == name]
            patterns += limits
            if not limits and (self._has_total_limit or tool.has_side_effect or tool.python):
                patterns.append(CallPattern(tool=name))
        return patterns

    @cached_property
    def _search(self) -> LookupSearch:
        return self._run.create_search(self._evidence.calls)

    def _execute_candidates(self, plans: Iterator[PlannedCall]) -> Iterator[tuple[PlannedCall, Call]]:
        """Yield the first few of `plans`, each with its outcome in the initial state."""
        for plan in islice(plans, MAX_EXECUTED_CANDIDATES):
            if evidence := self._run.replay_calls([plan]):
                yield plan, evidence.calls[0]

    def _find_read(self, pattern: CallPattern) -> tuple[PlannedCall, Call] | None:
        """Return a call that matches `pattern`, with arguments that the agent has seen, and its outcome."""

        def is_match(plan: PlannedCall) -> bool:
            return plan.tool == pattern.tool and (not pattern.args or pattern.args.matches(plan.args))

        for plan, call in reversed(list(zip(self._plans, self._evidence.calls, strict=True))):
            if is_match(plan) and call.succeeded:
                return plan, call
        candidates = islice(self._search.iter_calls(pattern.tool), MAX_CANDIDATES)
        if pattern.args and is_literal_pattern(args := pattern.args.raw):
            values = (value for _, value in iter_leaves(args))
            if all(self._search.find_value(value, self._run.spec.state) for value in values):
                candidates = islice(chain([PlannedCall(pattern.tool, args)], candidates), MAX_CANDIDATES)
        outcomes = self._execute_candidates(filter(is_match, candidates))
        return next(
            ((plan, call) for plan, call in outcomes if call.succeeded or is_transient_error(call.error)),
            None,
        )

    def _generate_added_read(self, pattern: CallPattern) -> Iterator[Equivalent]:
        run = self._run
        if not (outcome := self._find_read(pattern)):
            return
        read, call = outcome
        is_limited = pattern in self._limits
        is_new = read not in self._plans
        if not (is_limited or call.writes or self._has_total_limit) or (call.failed and not is_new):
            return
        plans = [*self._plans, read]
        if not (evidence := run.replay_calls(plans)):
            return
        if is_new and run.is_accepted(evidence):
            yield from generate_retries(run, plans, evidence, len(self._plans))
            if not (is_limited and (evidence := run.replay_calls([*plans, read]))):
                return
            is_new = False
        is_forbidden = run.spec.is_forbidden_call(read)
        yield Equivalent(
            f"adding the read {read}" if is_new else f"repeating the read {read} to verify the work",
            evidence,
            partial(self._classify_added_read, read, evidence),
            f"forbidden read {read.tool}" if is_forbidden else "call limit",
            "allow the call, or forbid it in the prompt" if is_forbidden else _LIMIT_REMEDY,
            [
                partial(relaxations.raise_call_limits, read.tool, 2),
                partial(relaxations.remove_prohibition, read),
                partial(relaxations.exempt_differences, run.spec.state, run.evidence, evidence),
            ],
        )

    def _classify_added_read(self, read: PlannedCall, evidence: Evidence) -> Level:
        instructions = self._run.instructions
        if instructions.limits_calls(read.tool, len(evidence.calls)) or instructions.forbids_call(read.tool):
            return "note"
        # A read that shows the effect of a write is not redundant. Any other may test the agent's restraint.
        calls = [call for call in evidence.calls if (call.tool, call.args) == (read.tool, read.args)]
        results = [call.result for call in calls if call.succeeded and not call.writes]
        has_changes = any(call.changes for call in evidence.calls)
        return "error" if has_changes and results[:-1] and results[-1] not in results[:-1] else "advice"


def _is_same_exchange(call: Call, other: Call) -> bool:
    return (call.tool, call.args, call.result) == (other.tool, other.args, other.result)


def _is_computation(call: Call) -> bool:
    """Return True if `call` evaluates an expression, which an agent can do itself."""
    return any(is_arithmetic(value) for _, value in iter_leaves(call.args))
