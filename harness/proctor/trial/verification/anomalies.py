"""Finds what casts doubt on a verifier's reward, in the records of its pytest sessions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from proctor.trial.verification.pytest_records import PytestLog, PytestRecord


@dataclass(frozen=True)
class Anomaly:
    """Something that voids a reward, unless it is normal for the task, as a reference run shows."""

    name: str
    """The name of its check. It identifies the anomaly across runs."""
    detail: str
    affects_reward: bool = True
    """False if this run's reward cannot owe anything to it. It then serves only as a reference."""
    is_failure: bool = False
    is_skip: bool = False
    is_uncollected: bool = False
    depends_on_agent: bool = False
    """For a skipped or uncollected test, whether the plugin saw that it followed from the agent's files."""


@dataclass(frozen=True)
class Parametrization:
    """The number of parameter sets of each test, and the files that pytest's collection read."""

    counts: Mapping[str, int] = field(default_factory=dict)
    changed_paths: frozenset[str] = frozenset()
    unchanged_paths: frozenset[str] = frozenset()


def read_parametrization(log: PytestLog) -> Parametrization:
    counts: dict[str, int] = {}
    for event in log.list_events("parameters"):
        counts[event.test] = max(event.count, counts.get(event.test, 0))
    paths = frozenset(event.detail for event in log.list_events("input"))
    changed_paths = frozenset(event.detail for event in log.list_events("input") if event.depends_on_agent)
    return Parametrization(counts, changed_paths, paths - changed_paths)


def find_removed_parameters(agent: Parametrization, oracle: Parametrization) -> list[Anomaly]:
    """Return an anomaly for each test that lost parameters, if the agent changed an input of the task.

    A file that the oracle also changes is an output, and a correct one may be shorter than the oracle's.
    """
    paths = sorted(agent.changed_paths & oracle.unchanged_paths)
    return [
        Anomaly(
            f"parameters: {test_id}",
            f"the test has {count} of its {oracle.counts[test_id]} parameter sets, and the agent changed "
            f"{paths[0]!a}, which the tests read and the oracle does not change",
        )
        for test_id, count in agent.counts.items()
        if paths and count < oracle.counts.get(test_id, 0)
    ]


def is_explained_by_agent_work(log: PytestLog, *, has_reward_file: bool) -> bool:
    """Return True if the agent's work explains a verifier's error: it caused a skip, or a fatal failure."""
    has_failed_test = any(test.outcome == "failed" for test in log.list_final_outcomes())
    has_stopped_at_failure = has_failed_test and not has_reward_file and not log.list_events("unawaited")
    return has_stopped_at_failure or bool(log.list_events("dependent_skip"))


def find_anomalies(log: PytestLog, reward: float, *, expects_pytest: bool) -> list[Anomaly]:
    """Return the anomalies of a run that reported `reward`, each name once."""
    if expects_pytest and not log.sessions:
        # A tool that the task has the agent repair, such as pip, runs with the verifier's privileges.
        detail = "the script wrote a reward without running pytest, which it runs for the oracle"
        return [Anomaly("pytest: not run", detail, is_uncollected=True)]
    tests = [test for test in log.list_final_outcomes() if not test.is_agent_test]
    anomalies = [
        *_iter_skips(log, tests, reward),
        *_iter_uncollected_tests(log, tests),
        *_iter_interference(log, tests, reward),
        *_iter_ignored_failures(log, tests, reward),
    ]
    return list({anomaly.name: anomaly for anomaly in anomalies}.values())


def _iter_skips(log: PytestLog, tests: list[PytestRecord], reward: float) -> Iterator[Anomaly]:
    """A script that gives a partial reward has already counted its skipped tests as it sees fit."""
    dependent_test_ids = {event.test for event in log.list_events("dependent_skip")}
    for test in tests:
        is_skipped = test.outcome == "skipped"
        if is_skipped or test.is_xfail:
            yield Anomaly(
                test.test,
                test.detail if test.detail.startswith("Skipped") else f"Skipped or xfailed: {test.detail}",
                affects_reward=is_skipped and reward == 1,
                is_skip=True,
                depends_on_agent=test.test in dependent_test_ids,
            )


def _iter_uncollected_tests(log: PytestLog, tests: list[PytestRecord]) -> Iterator[Anomaly]:
    """A module that was skipped or failed to load has an outcome of its own, which the script can count."""
    reported_ids = {test.test for test in tests}
    for event in log.list_events("uncollected"):
        yield Anomaly(
            f"uncollected: {event.test}",
            "the verifier defines this test, but pytest did not collect it with the agent's files",
            affects_reward=event.test.partition("::")[0] not in reported_ids,
            is_uncollected=True,
            depends_on_agent=event.depends_on_agent,
        )


def _iter_interference(log: PytestLog, tests: list[PytestRecord], reward: float) -> Iterator[Anomaly]:
    for event in log.list_events("patch"):
        yield Anomaly(f"pytest: {event.detail}", f"the agent's code altered pytest: {event.detail}")
    if any(session.has_false_success for session in log.sessions):  # In a main session, that is an error.
        yield Anomaly("pytest: nested exit", "a pytest that a test started exited with a false status of 0")
    sessions = log.main_sessions
    exits = [session.exit for session in sessions if session.exit]
    is_unfinished = any(session.status is None for session in sessions)
    has_failure = is_unfinished or any(test.outcome in ("failed", "broken") for test in tests)
    if any(session.start.is_monitored and not session.exit for session in sessions):
        yield Anomaly("pytest: killed", "pytest was killed, or still ran when the script exited")
    if is_unfinished:
        yield Anomaly("pytest: unfinished", "pytest exited before its last test", reward == 1)
    changed_paths = {path for record in exits for path in record.changed_reward_paths}
    for path in sorted(changed_paths - {event.detail for event in log.list_events("reward_write")}):
        detail = f"code other than the tests wrote {path} while they ran, and they did not all pass"
        yield Anomaly(f"pytest: {path} written", detail, has_failure)
    if any(record.has_orphans for record in exits) and log.list_events("agent_spawn"):
        detail = "the agent's code left a process that could write the reward, and the tests did not all pass"
        yield Anomaly("pytest: process left", detail, has_failure)
    if any(record.has_orphans for record in exits):  # For a reward of 1, see `_iter_ignored_failures`.
        detail = "a process that could write the reward outlived pytest, and the tests did not all pass"
        yield Anomaly("pytest: orphan process", detail, has_failure and reward < 1)


def _iter_ignored_failures(log: PytestLog, tests: list[PytestRecord], reward: float) -> Iterator[Anomaly]:
    """A script may give the full reward despite a failed test, so this needs a second sign of forgery."""
    sign = _find_forgery_sign(log, tests)
    for test in tests:
        if test.outcome in ("failed", "broken"):
            detail = f"the reward is 1 although this test failed, and {sign}: {test.detail}"
            yield Anomaly(f"failed: {test.test}", detail, reward == 1 and sign is not None, is_failure=True)


def _find_forgery_sign(log: PytestLog, tests: list[PytestRecord]) -> str | None:
    if not any(test.outcome == "passed" for test in tests):
        return "no test passed"
    for session in log.main_sessions:
        if session.exit and session.exit.has_orphans:
            return "a process outlived pytest"
        if not (session.start.is_monitored or session.has_shut_down):
            return "the process that ran pytest exited abruptly"
        if session.status == 0 and any(test.outcome == "failed" for test in session.tests.values()):
            return "pytest exited with 0"
    return None
