"""Accumulates a trial's evidence, spans and measurements. It uses no sandbox and opens no file."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import TracebackType
from typing import Self

from opentelemetry.trace import Span

from proctor.errors import AgentViolationError
from proctor.gateway.session import GatewaySession
from proctor.models.client import ModelClient
from proctor.results.store import GraderOutputs
from proctor.tasks.model import Task
from proctor.tracing import TrialTrace
from proctor.trial.checked_files import CheckedFiles
from proctor_mocks.engine import MockEngine
from proctor_mocks.values import Change
from proctor_verifier.evidence import Evidence


class TrialRecorder:
    """The record of one trial so far. It is valid at any point, also after a phase has raised.

    Use it as a context manager around the trial's phases: exiting ends the `verify` span.
    """

    def __init__(
        self, task: Task, trace: TrialTrace, model_client: ModelClient, mock_engine: MockEngine
    ) -> None:
        self.trace = trace
        self.model_client = model_client
        self.gateway_session = GatewaySession(task, mock_engine, trace, trace.root_span, model_client)
        """Answers and records the agent's tool calls, in all steps."""
        self.image_id: str | None = None
        self.agent_duration_sec: float | None = None
        """The total over all steps. None if the agent never ran."""
        self.grader_outputs: GraderOutputs | None = None
        """What regrading needs and cannot recompute. None if grading produced nothing of that kind."""
        self._task = task
        self._answers: list[str] = []
        self.failure: str | None = None
        """How the agent first failed, or its violation."""
        self._state_changes: list[Change] = []
        self._files = CheckedFiles()
        self._verify_span: Span | None = None
        self._open_spans = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._open_spans.__exit__(error_type, error, traceback)

    def record_agent_duration(self, duration_sec: float) -> None:
        self.agent_duration_sec = (self.agent_duration_sec or 0) + duration_sec

    def record_answer(self, answer: str) -> None:
        """Record the agent's answer to the current step. The last one is the trial's answer."""
        self._answers.append(answer)

    def record_failure(self, failure: str) -> None:
        """Record how the agent failed, unless an earlier failure is already recorded."""
        self.failure = self.failure or failure

    def record_violation(self, violation: AgentViolationError) -> None:
        """Record `violation` as the agent's failure, replacing any earlier one."""
        self.failure = str(violation)

    def record_state_changes(self) -> None:
        """Record how the mock state now differs from the task's initial state."""
        self._state_changes = self.gateway_session.mock_engine.list_state_changes()

    def record_files(self, files: CheckedFiles) -> None:
        """Record the files that the declarative checks read. See `Evidence.files`."""
        self._files = files

    def build_evidence(self) -> Evidence:
        return Evidence(
            calls=self.gateway_session.calls,
            answer=self._answers[-1] if self._answers else "",
            earlier_answers=self._answers[:-1],
            opening=user.opening if (user := self.gateway_session.simulated_user) else None,
            failure=self.failure,
            state_changes=self._state_changes,
            files=self._files.texts,
            file_errors=self._files.errors,
            notebook_texts=self._files.notebook_texts,
        )

    @contextmanager
    def open_agent_span(self, agent_name: str, step_prompt: str | None = None) -> Iterator[Span]:
        """Open an `invoke_agent` span, and make it the parent of the agent's tool and model calls."""
        attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": agent_name}
        if step_prompt is not None:
            attributes["proctor.step.prompt"] = step_prompt
        with self.trace.open_span(f"invoke_agent {agent_name}", attributes) as span:
            self.gateway_session.span = span
            self.model_client.span = span
            yield span

    @contextmanager
    def open_verifier_span(self, step_name: str | None) -> Iterator[Span]:
        """Open the span for a verifier script: one per named step, or else the trial's `verify` span."""
        if step_name is None:
            yield self.start_verify_span()
            return
        with self.trace.open_span(f"verify {step_name}", {"gen_ai.evaluation.name": step_name}) as span:
            yield span

    def start_verify_span(self) -> Span:
        """Return the trial's `verify` span, starting it on the first call. It ends with the recorder."""
        if self._verify_span is None:
            span_context = self.trace.open_span("verify", {"gen_ai.evaluation.name": "reward"})
            self._verify_span = self._open_spans.enter_context(span_context)
        return self._verify_span
