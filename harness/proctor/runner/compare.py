"""Compares a stored run with a baseline."""

from collections.abc import Mapping
from pathlib import Path

from proctor.errors import UsageError
from proctor.results.baseline import load_baseline
from proctor.results.removed_tasks import RunScope
from proctor.results.schema import GATE_VERSION
from proctor.results.store import Run
from proctor.runner.selection import override_thresholds
from proctor.tasks.model import Thresholds
from proctor_verifier.expected import Scoring


def compare(before: str | Path, after: Run, thresholds: Mapping[str, object] = {}) -> Run:
    """Return a copy of `after` whose baseline is `before`, a run directory or a baseline file.

    The thresholds on pass rate, cost and latency are disabled unless `thresholds` sets them.
    """
    scoring_keys = sorted(thresholds.keys() & Scoring.model_fields)
    if scoring_keys:
        raise UsageError(
            f"--threshold {scoring_keys[0]} changes how trials are scored; use `proctor regrade`"
        )
    record = after.record
    agent_names = [agent.name for agent in record.agents]
    updated_fields = {
        "baseline": load_baseline(before, agent_names, RunScope.from_record(record)),
        "gate_version": GATE_VERSION,
        "thresholds": {
            suite: override_thresholds(_disable_absolute_thresholds(suite_thresholds), thresholds)
            for suite, suite_thresholds in record.thresholds.items()
        },
    }
    return Run(after.folder, record.model_copy(update=updated_fields), after.results, after.confirmations)


def _disable_absolute_thresholds(thresholds: Thresholds) -> Thresholds:
    """A new task that fails is tolerated only in a suite whose `pass_rate` is below 1."""
    pass_rate = None if thresholds.pass_rate in (None, 1) else 0
    return thresholds.model_copy(
        update={"pass_rate": pass_rate, "max_cost_usd": None, "max_p95_latency_ms": None}
    )
