"""The providers, prices and budget that all model calls of a run share."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from proctor.errors import TrialError, UsageError
from proctor.models.availability import get_unavailable_reason
from proctor.models.budget import Budget
from proctor.models.client import ModelClient
from proctor.models.prices import PriceTable
from proctor.models.providers import CallerRole, ProviderRegistry, split_model_name
from proctor.models.recordings import RecordingStore
from proctor.models.requests import select_protocol
from proctor.models.simulated_user import ASK_USER_TOOL_NAME
from proctor.options import Options
from proctor.tasks.model import Task
from proctor.tracing import TrialTrace
from proctor.utils.redaction import NULL_REDACTOR

_ROLE_BY_MODEL_FLAG: dict[str, CallerRole] = {
    "--model": "agent",
    "--judge-model": "judge",
    "--user-model": "user",
}


class ProviderPool:
    """Validates a run's model options and creates its model clients. Close it with `async with`."""

    def __init__(self, options: Options) -> None:
        _validate_cost_limits(options)
        _validate_recording_directories(options)
        self.options = options
        self.prices = PriceTable(options.prices)
        self.providers = ProviderRegistry(options)
        is_offline = self.providers.is_offline
        self.budget = Budget(None, None) if is_offline else Budget(options.max_cost, options.max_monthly_cost)

    def validate_task_models(self, tasks: Sequence[Task]) -> None:
        """Raise UsageError unless every model that the options name or `tasks` need is available."""
        for model_name in self.options.model:
            self.require_model(model_name, "--model")
            self._validate_model_seed(model_name)
        self._validate_judge_model(tasks)
        self._validate_user_model(tasks)
        for task in tasks:
            if task.user and ASK_USER_TOOL_NAME in task.tools:
                raise UsageError(
                    f"{task.source}: {task.id} has a user and a tool {ASK_USER_TOOL_NAME}; rename the tool"
                )

    def require_model(self, model_name: str, flag: str) -> None:
        """Raise UsageError if `model_name`, the value of the command-line option `flag`, is unavailable."""
        provider_name, model = split_model_name(model_name)
        role = _ROLE_BY_MODEL_FLAG[flag]
        if reason := get_unavailable_reason(
            provider_name, model, role, self.providers, self.prices, self.budget
        ):
            raise UsageError(f"{flag}: {reason}")

    def open_ledger(self, run_directory: Path, run_id: str, spent_usd: float = 0.0) -> None:
        """Charge calls to `run_id`, which has already spent `spent_usd`, in the parent of `run_directory`."""
        try:
            self.budget.open_ledger(run_directory.resolve().parent, run_id, spent_usd)
        except TrialError as error:
            raise UsageError(str(error)) from None

    def open_unstored_ledger(self, run_id: str) -> None:
        """Open the ledger for a run that writes no files, if --max-monthly-cost requires one."""
        if self.options.max_monthly_cost is None:
            return
        run_directory = self.options.out or Path("runs", run_id)
        with suppress(OSError):  # `open_ledger` reports it.
            run_directory.parent.mkdir(parents=True, exist_ok=True)
        self.open_ledger(run_directory, run_id)

    def create_client(self, trace: TrialTrace | None = None, name: str = "") -> ModelClient:
        """Return a client for one trial or standalone job. `name` is its subdirectory of the recordings."""
        redactor = trace.redactor if trace else NULL_REDACTOR
        return ModelClient(
            self.providers,
            self.prices,
            self.budget,
            RecordingStore(self.options.record, self.options.replay, name, redactor),
            trace,
            judge_model=self.options.judge_model,
            user_model=self.options.user_model,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.budget.close()
        await self.providers.close()

    def _validate_model_seed(self, model_name: str) -> None:
        if self.options.model_seed is None or self.providers.is_offline:
            return
        provider = self.providers.get_provider(split_model_name(model_name)[0])
        protocol = select_protocol(provider, self.options.protocol)
        if protocol != "chat":
            alternative = ", or add --protocol chat" if protocol == "responses" else ""
            raise UsageError(
                f"--model-seed: {model_name} uses the {protocol.title()} API, which has no seed; "
                f"remove the option{alternative}"
            )

    def _validate_judge_model(self, tasks: Sequence[Task]) -> None:
        judged_tasks = [task for task in tasks if task.expected and task.expected.has_judge_checks]
        if judged_tasks and self.options.judge_model:
            self.require_model(self.options.judge_model, "--judge-model")
            return
        task_keys = [task.key for task in judged_tasks if task.expected and task.expected.requires_judge]
        if task_keys:
            raise UsageError(
                f"{_format_requirement(task_keys, 'a judge')}; "
                "name one with --judge-model or `Options.judge_model`, or mark the checks `optional: true`"
            )

    def _validate_user_model(self, tasks: Sequence[Task]) -> None:
        task_keys = [task.key for task in tasks if task.user and task.user.persona]
        if not task_keys:
            return
        if not self.options.user_model:
            requirement = _format_requirement(task_keys, "a model to simulate the user's persona")
            raise UsageError(f"{requirement}; name one with --user-model or `Options.user_model`")
        self.require_model(self.options.user_model, "--user-model")


def _validate_cost_limits(options: Options) -> None:
    for flag, limit_usd in (
        ("--max-cost", options.max_cost),
        ("--max-monthly-cost", options.max_monthly_cost),
    ):
        if limit_usd is not None and not 0 <= limit_usd < math.inf:
            raise UsageError(f"{flag} must be 0 or more and finite, in US dollars; got {limit_usd:g}")


def _validate_recording_directories(options: Options) -> None:
    record, replay = options.record, options.replay
    if replay and not record and not replay.is_dir():
        raise UsageError(f"--replay {replay} is not a directory; create it with --record")
    if record and record.exists() and not record.is_dir():
        raise UsageError(f"--record {record} is a file; specify a directory")
    if record and replay and record.resolve() != replay.resolve():
        raise UsageError(
            f"--record {record} and --replay {replay} differ; "
            "specify the same directory for both, to record only the missing calls"
        )


def _format_requirement(task_keys: list[str], requirement: str) -> str:
    if len(task_keys) == 1:
        return f"{task_keys[0]} needs {requirement}"
    return f"{task_keys[0]} and {len(task_keys) - 1:,} more tasks need {requirement}"
