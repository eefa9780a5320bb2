"""The inputs and outputs of grading, and the formatting of values that checks quote."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from proctor_mocks.arguments import UntypedString, cast_string_arguments, list_untyped_keys
from proctor_mocks.engine import CallOutcome
from proctor_mocks.tools import ToolErrorResponse
from proctor_mocks.values import Change, format_json_preview

MAX_REFERENCED_CALLS = 20
"""The maximum length of `Check.calls`."""
MAX_QUOTED_CHARS = 300
"""The maximum length of one value quoted in a check."""
MAX_COMMENTARY_CHARS = 10_000
"""The length to which `Call.commentary` is truncated."""
MAX_SUMMARY_ITEMS = 3
"""The number of items that `summarize_items` shows."""


@dataclass(slots=True)
class Call:
    """One attempted tool call. The gateway creates it on arrival, and sets the outcome on completion."""

    tool: str
    args: Any
    start: float
    end: float | None = None
    """None if the call was still in progress when the agent exited."""
    result: Any = None
    error: ToolErrorResponse | None = None
    refusal: Literal["unlisted", "invalid", "limit"] | None = None
    writes: bool = False
    changes: list[Change] = field(default_factory=list)
    kind: Literal["tool", "builtin", "user", "user_tool"] = "tool"
    """`builtin` is an agent's own tool, observed in a model response. `user` is a simulated user's turn, and
    `user_tool` is a call that the simulated user made."""
    via: str = "http"
    span_id: str = ""
    untyped: list[str] = field(default_factory=list)
    """The keys of `args` that hold an `UntypedString`, a type that JSON serialization does not preserve."""
    headers: dict[str, str] = field(default_factory=dict)
    """The headers of a REST request, by lower-case name, with credentials redacted."""
    commentary: str = ""
    """The text of the model's reply, if this is the first call that followed it."""

    def __post_init__(self) -> None:
        self.untyped = list_untyped_keys(self.args) or self.untyped
        self.args = cast_string_arguments(self.args, self.untyped, UntypedString)

    def set_outcome(self, outcome: CallOutcome) -> None:
        self.result = outcome.result
        self.error = outcome.error
        self.refusal = outcome.refusal
        self.writes = outcome.writes
        self.changes = outcome.changes

    @property
    def failed(self) -> bool:
        return self.error is not None or self.refusal is not None

    @property
    def succeeded(self) -> bool:
        """Whether the call took effect. A call with no recorded outcome neither succeeded nor failed."""
        return not self.failed and (self.end is not None or self.result is not None or bool(self.changes))


@dataclass
class OracleRun:
    """The oracle's calls, replayed on the task's mocks without random faults."""

    calls: list[Call]
    state_changes: list[Change]
    stateful_tools: list[str]
    """The tools that declare a change to the state."""


@dataclass(slots=True)
class Evidence:
    """Everything that a trial's declarative checks read. It is stored so that the trial can be regraded."""

    calls: list[Call]
    answer: str
    failure: str | None = None
    """A description of the agent's crash, timeout or limit violation, if any."""
    state_changes: list[Change] = field(default_factory=list)
    files: dict[str, str | None] = field(default_factory=dict)
    """The text of each regular file in `Expected.list_file_paths()`, or None if it cannot be read.

    The text of a binary document is extracted, and any other file is decoded as UTF-8.
    """
    earlier_answers: list[str] = field(default_factory=list)
    """The answers to the steps before the last one."""
    opening: str | None = None
    """The first message, if the user's persona wrote it."""
    oracle_run: Annotated[OracleRun | None, Field(exclude=True)] = None
    """Set for grading if a check reads it. It is not stored, because the oracle may be edited."""
    file_errors: dict[str, str] = field(default_factory=dict)
    """Why a file could not be downloaded or extracted, as a clause such as "it is too large"."""
    notebook_texts: dict[str, str] = field(default_factory=dict)
    """The cells and outputs of each notebook, for the judge. File checks read its JSON, in `files`."""

    def describe_unreadable_file(self, path: str) -> str:
        return f"exists, but cannot be read: {self.file_errors.get(path, 'it is not valid UTF-8')}"


@dataclass(frozen=True, slots=True)
class Difference:
    """One way in which a trial departs from a check, without its values. Reports group failures by it."""

    kind: Literal["missing", "wrong", "unexpected", "not_called", "call_failed", "too_early", "test_failed"]
    subject: str = ""
    """The JSON pointer of a value, or the name of a tool, an error type or a test."""


@dataclass(slots=True)
class Check:
    """The result of one check."""

    name: str
    passed: bool
    detail: str
    calls: list[int] = field(default_factory=list)
    """The indexes in `Evidence.calls` of the calls that the check refers to."""
    expected: str | None = None
    actual: str | None = None
    score: float | None = None
    """A judge's score, from 0 to 1."""
    reasoning: str | None = None
    differences: list[Difference] = field(default_factory=list, compare=False)
    """Empty before version 0.3.0. It is not compared, so that regrading such a check is not a change."""


@dataclass
class ScriptResult:
    """The reward and checks that a verifier script reported."""

    reward: float
    checks: list[Check] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict, kw_only=True)
    """The named numbers in its reward.json."""


@dataclass(slots=True)
class Verdict:
    """The result of grading one trial."""

    reward: float
    checks: list[Check]
    scores: dict[str, float] = field(default_factory=dict)
    not_run: list[str] = field(default_factory=list)
    """The names of the optional checks that were skipped because no judge was configured."""
    has_irreversible_failure: bool = False
    """Whether a failed check forces a reward of 0 that no further action of the agent could have changed."""


def truncate_middle(string: str, limit: int = MAX_QUOTED_CHARS) -> str:
    """Keep the first and last `limit // 2` characters of a longer `string`, because answers conclude last.

    The omission marker appears in model prompts, so rewording it invalidates recordings.
    """
    if len(string) > limit:
        half = limit // 2
        omitted_count = len(string) - 2 * half
        string = f"{string[:half]} [... {omitted_count:,} characters left out ...] {string[-half:]}"
    # JSON can encode a lone surrogate, which cannot be written to a UTF-8 file or request.
    return string.encode(errors="replace").decode()


def quote_string(string: str) -> str:
    """Strip and truncate `string`, and format it as a JSON string literal."""
    return format_json_preview(truncate_middle(string.strip()), 2 * MAX_QUOTED_CHARS)


def summarize_items(items: list[str], total_count: int | None = None) -> str:
    """Join the first few `items` and count the rest. Pass `total_count` if `items` is already truncated."""
    shown_items = items[:MAX_SUMMARY_ITEMS]
    omitted_count = (total_count or len(items)) - len(shown_items)
    summary = "; ".join(shown_items)
    return f"{summary}; and {omitted_count:,} more" if omitted_count else summary
