"""Renders a run's summary as JSON."""

from dataclasses import asdict

from pydantic_core import to_json

from proctor.report.reviews import serialize_reviews
from proctor.results.agreement import compute_agreements
from proctor.results.comparison import Comparison
from proctor.results.flips import Flip
from proctor.results.store import Run
from proctor.results.summary import AgentSummary
from proctor.utils.escaping import escape_json_for_terminal
from proctor.utils.stored_models import SCHEMA_VERSION


def render_summary_json(run: Run) -> str:
    """Return the content of `summary.json`."""
    record = run.record
    summary = {
        "schema_version": SCHEMA_VERSION,
        **record.model_dump(mode="json", include={"id", "started_at", "finished_at", "stopped", "seed"}),
        "versions": record.versions,
        "baseline": record.baseline.run if record.baseline else None,
        "exit_code": run.exit_code,
        "agents": [_serialize_agent(agent) for agent in run.summary.agents],
        "reviews": [serialize_reviews(trial) for trial in run.reviewed_trials],
        "agreement": compute_agreements(run.reviewed_trials),
    }
    return escape_json_for_terminal(to_json(summary, indent=1).decode()) + "\n"


def _serialize_agent(agent: AgentSummary) -> dict[str, object]:
    return {
        "name": agent.name,
        "rates": agent.rates,
        "by_suite": agent.by_suite,
        "by_tag": agent.by_tag,
        "by_difficulty": agent.by_difficulty,
        "confusion_matrices": agent.confusion_matrices,
        "breaches": [asdict(violation) for violation in agent.breaches],
        "flips": [_serialize_flip(flip) for flip in agent.flips],
        "tolerated_failures": sorted(agent.tolerated_failures),
        "comparison": _serialize_comparison(agent.comparison) if agent.comparison else None,
        "tasks": [
            {
                "suite": outcome.task.suite,
                "task": outcome.task.id,
                "status": outcome.status,
                "passes": outcome.passes,
                "graded": outcome.graded,
                "digest": outcome.task.digest,
                "mark": agent.get_mark(outcome),
            }
            for outcome in agent.outcomes
        ],
    }


def _serialize_comparison(comparison: Comparison) -> dict[str, object]:
    return {
        "against": comparison.against,
        "marks": comparison.marks,
        "pairs": comparison.pairs,
        "difference": comparison.difference,
        "interval": comparison.interval,
        "p": comparison.p,
        "significant": comparison.significant,
        "reward_difference": comparison.reward_difference,
        "drop": comparison.drop,
        "verdict": comparison.verdict,
    }


def _serialize_flip(flip: Flip) -> dict[str, object]:
    return {
        "task": flip.outcome.task.key,
        "kind": flip.kind,
        "cleared": flip.is_cleared,
        "confirmations": [trial.status for trial in flip.outcome.confirmations],
    }
