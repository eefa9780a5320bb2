"""Parses the records that the pytest plugin (`guest/grading/proctor_pytest`) sends from a verifier."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel, ValidationError

_CHANNEL_SCRIPT = 'export PROCTOR_REPORT_CHANNEL=/proc/$$/fd/2; (exec "$@" 2>&1); exit $?'
_OUTCOME_PRECEDENCE = ("skipped", "passed", "failed", "broken")


class PytestRecord(BaseModel):
    """One line from the plugin. Its `kind` decides which other fields are set."""

    session: str
    kind: str
    role: Literal["main", "nested", "worker"] = "main"
    is_monitored: bool = False
    """Whether a parent process sends an `exit` record when the session's process exits."""
    test: str = ""
    outcome: Literal["skipped", "passed", "failed", "broken"] = "failed"
    detail: str = ""
    is_xfail: bool = False
    is_agent_test: bool = False
    """Whether the agent wrote the test's file."""
    depends_on_agent: bool = False
    """For an `uncollected` test, whether the plugin saw that the agent's code hid it."""
    count: int = 0
    status: int = 0
    has_orphans: bool = False
    changed_reward_paths: Sequence[str] = ()


@dataclass
class PytestSession:
    """One invocation of pytest."""

    start: PytestRecord
    tests: dict[str, PytestRecord] = field(default_factory=dict)
    """The outcome of each test, by id. A failure in any phase of a test takes precedence."""
    collected_count: int = 0
    status: int | None = None
    """The exit status that pytest decided on, or None if it did not finish."""
    exit: PytestRecord | None = None
    has_shut_down: bool = False
    """For a session that is not monitored, whether its interpreter ran all its exit handlers."""

    @property
    def has_false_success(self) -> bool:
        """Whether the process exited with 0, although its session was incomplete or unsuccessful."""
        if self.start.is_monitored:
            has_succeeded = self.exit is not None and self.exit.status == 0
        else:  # The exit status is unknown, so an early exit may have looked like a success.
            has_succeeded = self.start.role == "main" and not self.status
        return has_succeeded and (self.status != 0 or len(self.tests) < self.collected_count)


@dataclass(frozen=True)
class PytestLog:
    """Everything that the plugin reported during one run of a verifier."""

    sessions: Sequence[PytestSession]
    events: Sequence[PytestRecord]
    """The records that are not part of a session's progress, such as `violation`."""

    @property
    def main_sessions(self) -> list[PytestSession]:
        """The sessions that the verifier started itself, and not from within a test."""
        return [session for session in self.sessions if session.start.role == "main"]

    def list_events(self, kind: str) -> list[PytestRecord]:
        return [event for event in self.events if event.kind == kind]

    def list_final_outcomes(self) -> list[PytestRecord]:
        """Return each test's outcome in the last main session that ran it, or else its skip."""
        outcomes: dict[str, PytestRecord] = {}
        for session in self.main_sessions:
            for test_id, record in session.tests.items():
                if record.outcome != "skipped" or test_id not in outcomes:
                    outcomes[test_id] = record
        return list(outcomes.values())


def wrap_argv_with_record_pipe(argv: Sequence[str]) -> list[str]:
    """Wrap `argv` in a shell whose standard error carries the records, and whose output has all of `argv`'s.

    `argv` does not inherit that pipe, so it cannot redirect it. The plugin opens it through /proc.
    """
    return ["/bin/sh", "-c", _CHANNEL_SCRIPT, "sh", *argv]


def parse_pytest_log(data: bytes | bytearray) -> PytestLog:
    """Parse the channel's `data`. A line that is not a record, such as the shell's `Killed`, is ignored."""
    sessions: dict[str, PytestSession] = {}
    events = []
    for record in _parse_records(data):
        session = sessions.get(record.session)
        if session is None and record.kind == "start":
            sessions[record.session] = PytestSession(record)
        elif session and record.kind == "test":
            earlier_record = session.tests.get(record.test, record)
            session.tests[record.test] = max(
                earlier_record, record, key=lambda test: _OUTCOME_PRECEDENCE.index(test.outcome)
            )
        elif session and record.kind == "collected":
            session.collected_count = max(session.collected_count, record.count)
        elif session and record.kind == "finish":
            session.status = record.status
        elif session and record.kind == "exit":
            session.exit = record
        elif session and record.kind == "shutdown":
            session.has_shut_down = True
        else:
            events.append(record)
    return PytestLog(list(sessions.values()), events)


def _parse_records(data: bytes | bytearray) -> list[PytestRecord]:
    records = []
    for line in data.splitlines():
        if line.startswith(b'{"session"'):
            with suppress(ValidationError):
                records.append(PytestRecord.model_validate_json(line))
    return records
