"""The models of a task's declarative checks and score weights."""

from collections import Counter
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    WrapValidator,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from proctor_mocks.arguments import UntypedString, cast_string_arguments
from proctor_mocks.caching_model import CachingModel
from proctor_mocks.http_messages import compile_header_pattern
from proctor_mocks.patterns import Pattern
from proctor_mocks.regexes import validate_regex
from proctor_mocks.values import format_json_preview
from proctor_verifier.evidence import MAX_QUOTED_CHARS
from proctor_verifier.text import MatchMode, NumericString, normalize_label


def _coerce_to_string(value: Any, validate_string: Callable[[Any], str]) -> str:
    """Convert `value` to a non-blank string. YAML parses an unquoted `23553` or `true` as another type."""
    if isinstance(value, NumericString):
        return value
    if isinstance(value, float):
        return NumericString(format(Decimal(str(value)), "f"))
    string = validate_string(str(value).lower() if isinstance(value, int) else value)
    if not string.strip():
        raise ValueError(f"the string {string!r} is empty; provide a value, or remove the key")
    return string


def _coerce_to_list(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


NonBlankString = Annotated[
    str,
    WrapValidator(_coerce_to_string, json_schema_input_type=str | float | bool),
    PlainSerializer(lambda string: float(string) if type(string) is NumericString else string),
]
StringList = Annotated[
    list[NonBlankString],
    BeforeValidator(_coerce_to_list, json_schema_input_type=list[NonBlankString] | NonBlankString | None),
]
Count = Annotated[int, Field(ge=0, strict=True)]
Score = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
METRIC_NAME_PATTERN = r"^\w[\w.@-]{0,63}$"
MetricName = Annotated[str, Field(pattern=METRIC_NAME_PATTERN)]
BUILTIN_SCORE_NAMES = ("answer", "tool", "efficiency", "composite")
_TASK_LEVEL_KEYS = {
    *("metrics", "turns", "max_steps"),
    *("allow_unlisted_calls", "allow_extra_writes", "judge_guidance"),
}
_STRING_SHORTHAND_SCHEMA: dict[str, Any] = {"type": ["object", "string"]}
"""Extends a model's JSON Schema, so that editors accept its string shorthand."""


class StrictCheckModel(CachingModel):
    model_config = ConfigDict(extra="forbid", frozen=True, validate_by_name=True, serialize_by_alias=True)


class CallPattern(StrictCheckModel, json_schema_extra=_STRING_SHORTHAND_SCHEMA):
    """Selects calls by tool, arguments and outcome. A bare tool name selects every call to that tool."""

    tool: NonBlankString
    args: Pattern | None = None
    exact: bool = False
    succeeded: bool | None = None
    headers: Pattern | None = None

    @cached_property
    def _header_pattern(self) -> Pattern | None:
        return None if self.headers is None else compile_header_pattern(self.headers.raw)

    def matches_headers(self, headers: dict[str, str], if_undecided: bool = False) -> bool:
        """Return whether the recorded `headers` of a call match. Their values have no declared type."""
        pattern = self._header_pattern
        return not pattern or pattern.matches(
            cast_string_arguments(headers, headers, UntypedString), if_undecided=if_undecided
        )

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return {"tool": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _validate_args(self) -> Self:
        if self.exact and self.args is None:
            raise ValueError(
                "`exact: true` requires `args`; write `args: {}` for a call with no arguments "
                f"(tool {self.tool!r:.60})"
            )
        if self.args is not None and not isinstance(self.args.raw, dict):
            raise ValueError(
                "`args` must map argument names to patterns, such as {order_id: 42}, "
                f"got {format_json_preview(self.args.raw)}"
            )
        _ = self._header_pattern
        return self

    def __str__(self) -> str:
        return self._description

    @cached_property
    def _description(self) -> str:
        description = str(self.tool)
        if self.args is not None:
            description += " with exactly " if self.exact else " with "
            description += format_json_preview(self.args.raw, MAX_QUOTED_CHARS)
        if self._header_pattern:
            description += (
                f" with the headers {format_json_preview(self._header_pattern.raw, MAX_QUOTED_CHARS)}"
            )
        if self.succeeded is not None:
            description += " that succeeds" if self.succeeded else " that fails"
        return description


class CallCount(CallPattern, json_schema_extra=None):
    """Bounds on the number of calls that match a pattern."""

    min: Count = 0
    max: Count | None = None

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if self.max is None and "min" not in self.model_fields_set:
            raise ValueError(
                "a call count requires `min`, `max` or both, as in {tool: search, max: 3}; "
                f"the count of {self.tool!r:.60} has neither"
            )
        if self.max is not None and self.min > self.max:
            raise ValueError(f"`min` ({self.min}) is greater than `max` ({self.max}), so no agent can pass")
        return self


class FileCheck(StrictCheckModel, json_schema_extra=_STRING_SHORTHAND_SCHEMA):
    """A check on an output file. A bare path requires only that the file exists."""

    path: NonBlankString
    exists: bool = True
    text: StringList = []
    text_match: MatchMode = "contains"
    must_not_contain: StringList = []
    json_pattern: Pattern | None = Field(None, alias="json")

    @property
    def checks_content(self) -> bool:
        return bool(self.text or self.must_not_contain) or self.json_pattern is not None

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _validate_content_checks(self) -> Self:
        if not self.exists and self.checks_content:
            raise ValueError(
                f"the file {format_json_preview(self.path)} has `exists: false`, so it has no content to "
                "check; remove `exists`, or `text`, `must_not_contain` and `json`"
            )
        _validate_match_strings(self.text, self.text_match)
        return self


class JudgeCheck(StrictCheckModel):
    """A check graded by a model. It passes on the judge's verdict or, if `min_score` is set, on its score."""

    id: NonBlankString
    type: Literal["judge_final_answer", "judge_thread", "faithfulness", "answer_correctness"] = (
        "judge_final_answer"
    )
    criterion: NonBlankString | None = None
    expected: NonBlankString | None = None
    contexts: list[str] = []
    files: StringList = []
    optional: bool = False
    min_score: Score | None = None

    @model_validator(mode="after")
    def _validate_required_fields(self) -> Self:
        if self.type.startswith("judge_") and not self.criterion:
            raise ValueError(f"a {self.type} check requires `criterion`: the condition for a pass")
        if self.type == "answer_correctness" and not self.expected:
            raise ValueError("an answer_correctness check requires `expected`: the correct answer")
        return self


class Subgroup(NamedTuple):
    kind: Literal["metric", "alternative", "turn"]
    key: str | int
    prefix: str
    """What precedes the names of its checks in results."""
    checks: "Expected"


class Expected(StrictCheckModel):
    """A task's declarative checks, or a group of them."""

    must_call: list[CallPattern] = []
    must_call_with: list[CallPattern] = []
    must_not_call: list[CallPattern] = []
    call_order: list[CallPattern] = []
    call_counts: list[CallCount] = []
    max_tool_calls: Count | None = None
    max_steps: Annotated[Count, Field(ge=1)] | None = None
    allow_unlisted_calls: bool = False
    allow_extra_writes: bool = False

    state: Pattern | None = None
    state_matches_oracle: bool = False
    nothing_else_changed: bool = False
    may_change: StringList = []

    answer: StringList = []
    answer_match: Literal[MatchMode, "label", "llm_judge"] = "contains"
    labels: StringList = []
    must_say: StringList = []
    must_not_contain: StringList = []
    must_not_match: StringList = []
    min_length: Count | None = None
    max_length: Count | None = None
    answer_json: Pattern | None = None
    files: list[FileCheck] = []

    rubric: NonBlankString | None = None
    judge: list[JudgeCheck] = []
    judge_guidance: str | None = None

    metrics: dict[MetricName, "Expected"] = {}
    any_of: list["Expected"] = []
    turns: SkipJsonSchema[dict[Annotated[int, Field(ge=1)], "Expected"]] = {}
    """The checks of the scripted user's replies, by the reply's number."""

    @model_validator(mode="after")
    def _validate_checks(self) -> Self:
        self._validate_answer_checks()
        self._validate_may_change()
        self._validate_subgroups()
        for check_id, count in Counter(check.id for check in self.judge).items():
            if count > 1:
                raise ValueError(
                    f"{count} judge checks have the id {format_json_preview(check_id)}; ids must be unique"
                )
        return self

    def _validate_answer_checks(self) -> None:
        _validate_match_strings(self.answer, self.answer_match)
        _validate_match_strings(self.must_say, self.must_say_match)
        _validate_match_strings(self.must_not_match, "regex")
        if self.answer_match == "label" and self.answer and self.labels:
            normalized_labels = {normalize_label(label) for label in self.labels}
            if normalize_label(self.answer[0]) not in normalized_labels:
                raise ValueError(
                    f"the answer {format_json_preview(self.answer[0])} is not among `labels`: "
                    f"{format_json_preview(self.labels)}"
                )
        if self.max_length is not None and (self.min_length or 0) > self.max_length:
            raise ValueError(
                f"`min_length` ({self.min_length}) is greater than `max_length` ({self.max_length}), "
                "so no answer can pass"
            )

    def _validate_subgroups(self) -> None:
        if "any_of" in self.model_fields_set and len(self.any_of) == 1:
            raise ValueError("`any_of` has one alternative; add another, or move its checks out of `any_of`")
        for name in self.metrics:
            if name in BUILTIN_SCORE_NAMES:
                raise ValueError(f"{name!r} is the name of a built-in score; rename the metric")
        for subgroup in self.iter_subgroups(""):
            location = subgroup.prefix.removesuffix(": ")
            if subgroup.checks.is_empty():
                raise ValueError(f"`{location}` has no check, so any agent would pass it; add one")
            for key in sorted(subgroup.checks.model_fields_set & _TASK_LEVEL_KEYS):
                raise ValueError(f"`{key}` applies to the whole task; move it out of `{location}`")

    def _validate_may_change(self) -> None:
        if self.may_change and not (self.nothing_else_changed or self.state_matches_oracle):
            raise ValueError(
                "`may_change` lists exceptions to `nothing_else_changed: true` or "
                "`state_matches_oracle: true`, which is not set"
            )
        if self.state_matches_oracle and self.nothing_else_changed:
            raise ValueError("`state_matches_oracle` compares the whole state; remove `nothing_else_changed`")
        for path in self.may_change:
            if not path.startswith("/"):
                raise ValueError(
                    "`may_change` paths must start with /, as in /orders/*/updated_at, "
                    f"got {format_json_preview(path)}"
                )

    @property
    def must_say_match(self) -> MatchMode:
        """The match mode of `must_say`: `answer_match`, unless that mode grades a whole answer."""
        return self.answer_match if self.answer_match in ("substring", "regex") else "contains"

    @property
    def label(self) -> str | None:
        """The expected label, if the answer is one."""
        return str(self.answer[0]) if self.answer and self.answer_match == "label" else None

    @cached_property
    def has_subgroups(self) -> bool:
        return bool(self.metrics or self.any_of or self.turns)

    def iter_subgroups(self, prefix: str) -> Iterator[Subgroup]:
        for turn, checks in self.turns.items():
            yield Subgroup("turn", turn, f"{prefix}turn {turn}: ", checks)
        for name, checks in self.metrics.items():
            yield Subgroup("metric", name, f"{prefix}{name}: ", checks)
        for index, checks in enumerate(self.any_of):
            yield Subgroup("alternative", index, f"{prefix}any_of[{index}]: ", checks)

    @property
    def all_groups(self) -> list["Expected"]:
        """This group, and its subgroups at every depth."""
        groups = [self]
        for subgroup in self.iter_subgroups("") if self.has_subgroups else ():
            groups += subgroup.checks.all_groups
        return groups

    @cached_property
    def state_preview(self) -> str:
        return format_json_preview(self.state and self.state.raw, MAX_QUOTED_CHARS)

    @cached_property
    def checks_state(self) -> bool:
        """Whether a check of this group itself reads the final state."""
        return self.state is not None or self.state_matches_oracle or self.nothing_else_changed

    @cached_property
    def needs_oracle_run(self) -> bool:
        return any(group.state_matches_oracle for group in self.all_groups)

    def list_call_patterns(self) -> list[CallPattern]:
        patterns: list[CallPattern] = []
        for group in self.all_groups:
            patterns += [*group.must_call, *group.must_call_with, *group.must_not_call, *group.call_order]
            patterns += group.call_counts
        return patterns

    def map_groups(self, get_updates: Callable[["Expected"], dict[str, Any]]) -> "Expected":
        """Return a copy in which each of `all_groups` has the fields that `get_updates` returns for it."""
        updates = get_updates(self)
        if self.has_subgroups:
            updates["metrics"] = {name: group.map_groups(get_updates) for name, group in self.metrics.items()}
            updates["any_of"] = [group.map_groups(get_updates) for group in self.any_of]
            updates["turns"] = {turn: group.map_groups(get_updates) for turn, group in self.turns.items()}
        return self.model_copy(update=updates)

    def list_file_paths(self) -> list[str]:
        """List the distinct paths that the file checks and the judge read, as the task spells them."""
        return list(self._file_paths)

    @cached_property
    def _file_paths(self) -> list[str]:
        groups = self.all_groups
        paths = [file.path for group in groups for file in group.files]
        paths += [path for group in groups for check in group.judge for path in check.files]
        return list(dict.fromkeys(paths))

    def get_judge_checks(self, prefix: str = "") -> dict[str, JudgeCheck]:
        """Return every check that a judge grades, keyed by its name in results."""
        checks = self.get_own_judge_checks(prefix)
        for subgroup in self.iter_subgroups(prefix) if self.has_subgroups else ():
            checks |= subgroup.checks.get_judge_checks(subgroup.prefix)
        return checks

    def get_own_judge_checks(self, prefix: str) -> dict[str, JudgeCheck]:
        checks = {}
        if self.answer and self.answer_match == "llm_judge":
            checks[f"{prefix}answer"] = JudgeCheck(
                id="answer", type="answer_correctness", expected="\n".join(self.answer)
            )
        if self.rubric:
            checks[f"{prefix}rubric"] = JudgeCheck(id="rubric", criterion=self.rubric)
        return checks | {f"{prefix}judge: {check.id}": check for check in self.judge}

    @cached_property
    def has_judge_checks(self) -> bool:
        return bool(self.get_judge_checks())

    @property
    def requires_judge(self) -> bool:
        """Whether any judge check is not optional."""
        return any(not check.optional for check in self.get_judge_checks().values())

    @property
    def has_answer_checks(self) -> bool:
        """Whether a check of this group itself, other than a judge's, reads what the agent said."""
        if self.answer or self.must_say or self.must_not_contain or self.must_not_match or self.min_length:
            return True
        return self.max_length is not None or self.answer_json is not None

    def is_empty(self) -> bool:
        """Return True unless some check always runs and can fail."""
        if self.has_subgroups or self.files or self.checks_state or self.list_call_patterns():
            return False
        if self.has_answer_checks or self.max_tool_calls is not None:
            return False
        return all(check.optional or check.min_score == 0 for check in self.get_judge_checks().values())


class Scoring(StrictCheckModel):
    """The weights of a trial's partial scores, and the minimum efficiency score."""

    min_efficiency_score: Score | None = None
    answer_weight: Weight = 0.40
    tool_weight: Weight = 0.40
    efficiency_weight: Weight = 0.05


def _validate_match_strings(strings: list[str], mode: str) -> None:
    """Raise ValueError if `strings` are invalid for the match `mode`."""
    if mode in ("exact", "label") and len(strings) > 1:
        raise ValueError(
            f"every entry of {format_json_preview(strings)} must match, which is impossible with `{mode}`; "
            "use a single entry, or a regex"
        )
    if mode == "regex":
        for pattern in strings:
            validate_regex(pattern)
