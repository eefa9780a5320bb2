"""The schemas of Proctor's native files. Editors display the descriptions through JSON Schema."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field, SkipValidation, WrapValidator

from proctor.tasks.model import (
    Count,
    FrozenModel,
    Message,
    OracleCall,
    PhaseSettings,
    Resources,
    Thresholds,
    share_default,
)
from proctor.tasks.naming import Identifier
from proctor_mocks.tools import Tool
from proctor_verifier.expected import Expected

Tools = dict[str, Tool]


class EnvironmentSettings(Resources):
    """The sandbox's image, resource limits and environment variables."""

    image: str | None = Field(None, description="The image to use instead of the default image.")
    workdir: str | None = Field(None, pattern="^/", description="The working directory; /app by default.")
    env: dict[str, str] = Field(
        default_factory=dict, description="Environment variables. Host variables are not substituted."
    )


class VerifierSettings(PhaseSettings):
    """The timeout, user, network and environment variables of a verifier script."""

    user: str | None = "root"
    pytest_plugins: list[str] = Field(
        default_factory=list, description="The pytest plugins to load; none by default."
    )
    sees: Literal["work", "artifacts", "filesystem", "container"] = Field(
        "work",
        description="The agent output that it receives: the working directory and artifacts (work), "
        "only the artifacts, every file with the services still running (filesystem), "
        "or the same with directories shared with those services (container).",
    )
    may_change: list[str] = Field(
        default_factory=list,
        description="Glob patterns of the programs that grading runs and the agent may modify.",
    )


class ArtifactEntry(FrozenModel):
    source: str = Field(min_length=1, description="A file or directory in the sandbox.")
    expected: str | None = Field(None, description="A task file that the report compares with `source`.")


class OracleFile(FrozenModel):
    """The reference solution: a case's `oracle`, or oracle/calls.yaml."""

    calls: list[OracleCall] = Field(default_factory=list, description="The tool calls to make, in order.")
    answer: str = Field("", description="The final answer.")


class OpenApiSource(FrozenModel):
    """A `tools` entry that takes tools from an OpenAPI specification."""

    openapi: str = Field(description="The path of an OpenAPI 3.0 or 3.1 file.")
    operations: list[str] = Field(
        default_factory=list, description="The operations to mock, by id or tool name."
    )
    tags: list[str] = Field(default_factory=list, description="Also mock the operations with these tags.")
    exclude: list[str] = Field(default_factory=list, description="The operations to leave out.")
    host: str | None = Field(
        None, description="The hostname, or null for none; by default, the first server's."
    )


def is_openapi_mapping(value: Any) -> bool:
    """Return whether `value` is an `OpenApiSource` or a specification, and not tools by name."""
    return isinstance(value, dict) and isinstance(value.get("openapi"), str | float)


def _validate_tools_entry(value: Any, validate_tools: Callable[[Any], Tools]) -> Any:
    return value if is_openapi_mapping(value) else validate_tools(value)  # The loader validates the former.


ToolsEntry = Annotated[
    Tools, WrapValidator(_validate_tools_entry, json_schema_input_type=Tools | OpenApiSource)
]


class MocksFile(FrozenModel):
    """A task directory's mocks.yaml, and the same keys in a suite or a case."""

    tools: ToolsEntry | str | list[str | ToolsEntry] = Field(
        default_factory=dict,
        description="Mock tools by name, a tools file, or a list of either. Later entries take precedence.",
    )
    state: Any = Field(None, description="The JSON document that tools read and modify, or its path.")
    state_overlay: dict[str, Any] | str | None = Field(
        None, description="A mapping, or its path, that is merged into the inherited state by key."
    )


class ScriptedTurn(FrozenModel):
    say: str = Field(description="The user's reply.")
    calls: list[OracleCall] = Field(default_factory=list, description="The user's calls before it replies.")
    expected: SkipValidation[Expected | None] = Field(
        None, description="Checks on the agent's turn that this reply answers."
    )


class UserEntry(FrozenModel):
    """The simulated user. If the task has no prompt, the user opens the conversation."""

    replies: list[str | ScriptedTurn] = Field(default_factory=list, description="Scripted replies, in order.")
    persona: str | None = Field(None, description="The part that a model plays after the scripted replies.")
    tools: Tools | str | list[str | Tools] = Field(
        default_factory=dict, description="Tools that only the user calls, on the same state."
    )


class Settings(FrozenModel):
    """The settings that a suite, a case and a task directory have in common."""

    description: str = Field("", description="A human-readable description.")
    tags: list[str] = Field(
        default_factory=list, description="Tags for selection and grouping. A case also inherits its suite's."
    )
    difficulty: str | None = Field(None, description="A difficulty level, such as easy, medium or hard.")
    metadata: dict[str, Any] = Field(
        default_factory=dict, description="Arbitrary metadata. The agent does not receive it."
    )
    attempts: Count = Field(1, description="The number of trials to run.")
    required_passes: Count | None = Field(
        None, description="The number of trials that must pass; all by default."
    )
    system: str | None = Field(None, description="The policy or system prompt.")
    messages: list[Message] = Field(default_factory=list, description="The conversation history.")
    now: str | None = Field(None, description="The simulated current date.")
    context: dict[str, Any] = Field(
        default_factory=dict, description="Additional input for the agent, in /task.json."
    )
    user: UserEntry | None = Field(None, description="The simulated user that answers the agent's questions.")
    agent: PhaseSettings = share_default(
        PhaseSettings, "The agent's timeout, user, network and environment variables."
    )
    environment: EnvironmentSettings = share_default(EnvironmentSettings, "The agent's sandbox.")
    artifacts: list[str | ArtifactEntry] | None = Field(
        None, description="The paths to collect; by default, the working directory's new and changed files."
    )
    reward: Literal["binary", "partial"] = Field(
        "binary", description="With `partial`, the reward is the composite score."
    )
    labels: list[str] = Field(
        default_factory=list, description="The possible answers, for `answer_match: label`."
    )
    judge_guidance: str | None = Field(
        None, description="Instructions for the judge. A case's are appended to its suite's."
    )
    allow_unlisted_calls: bool = Field(
        False, description="A call to an unlisted tool does not fail the trial."
    )
    allow_extra_writes: bool = Field(
        False, description="A write that no check expects does not fail the trial."
    )


class SuiteCase(Settings, MocksFile):
    """One task of a suite."""

    id: Identifier = Field(description="Unique within the suite. Results are matched across runs by this id.")
    matrix: dict[str, list[Any]] | None = Field(
        None, description="Lists of values. Each combination is a task, with ${{ NAME }} replaced."
    )
    prompt: str | None = Field(None, description="The agent's prompt; by default, the last of `messages`.")
    expected: SkipValidation[Expected | None] = Field(None, description="The checks.")
    oracle: OracleFile | None = Field(None, description="The reference solution.")


class SuiteFile(Settings, MocksFile):
    """A suite file. Its settings are the defaults of its cases."""

    schema_url: str | None = Field(None, alias="$schema", description="The JSON Schema URL, for editors.")
    id: Identifier | None = Field(
        None, description="The suite's name in results; the file's name by default."
    )
    name: str | None = Field(None, description="A human-readable title.")
    thresholds: Thresholds = share_default(Thresholds, "The thresholds that the suite must meet.")
    expected: SkipValidation[Expected | None] = Field(
        None, description="Default checks for every case. A key in a case overrides the suite's."
    )
    definitions: Any = Field(None, description="YAML anchor definitions. The value is otherwise ignored.")
    # Each case is validated separately, after it inherits its suite's defaults.
    cases: SkipValidation[list[SuiteCase]] = Field(description="The tasks.")


class FrontMatter(Settings):
    """The YAML between the `---` lines at the top of task.md."""

    verifier: VerifierSettings = share_default(VerifierSettings, "The verifier script's settings.")
    thresholds: Thresholds = share_default(Thresholds, "The thresholds that the task's suite must meet.")
