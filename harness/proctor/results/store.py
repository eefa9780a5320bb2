"""Reads and writes a run directory.

A trial is finished once its `result.json` exists. That file is written last, and atomically.
"""

import glob
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache, cached_property
from pathlib import Path
from unicodedata import normalize

from pydantic import Field, TypeAdapter, ValidationError

from proctor.errors import UsageError
from proctor.results.reviews import ReviewLog, TrialReviews, load_review_log
from proctor.results.run_lock import acquire_write_lock, try_read_lock
from proctor.results.schema import CONFIRMATIONS_DIRECTORY, RunRecord, TrialResult
from proctor.results.summary import Summary, summarize_run
from proctor.utils.atomic_write import write_atomically
from proctor.utils.digest import hash_value
from proctor.utils.stored_models import (
    SCHEMA_VERSION,
    StoredModel,
    build_corrupt_file_error,
    load_stored_model,
    parse_stored_model,
)
from proctor_verifier.evidence import Evidence, ScriptResult
from proctor_verifier.judge import Judgement, JudgeRequest

MAX_SEARCH_DEPTH = 3
REPORT_FILE_PATTERNS = (
    "report.html",
    "report/part-*.js",
    "summary.json",
    "summary.md",
    "junit.xml",
    "results.csv",
)
"""The files that publishing a run replaces."""
_RECORD_HEAD_BYTES = 1000
_RUN_ID_PATTERN = r"\d{8}-\d{6}-\w+"
_CORRUPT_RESULT_REMEDY = (
    "to rerun that trial, repeat the run's command with --resume and the run directory as --out"
)


class RunStore:
    """The directory of one run: its lock, its `run.json` and its trial results."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock_descriptor: int | None = None

    def acquire_directory(self, *, resume: bool | None) -> RunRecord | None:
        """Create the directory and lock it until `close`. Return the record of the run in it, if any.

        An existing run raises UsageError unless `resume` is True. `resume` is None for a command that
        has no --resume option.
        """
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock_descriptor = os.open(self.path, os.O_RDONLY)
            acquire_write_lock(self._lock_descriptor)
        except BlockingIOError:
            raise UsageError(f"another run is writing to {self.path}; choose another --out") from None
        except OSError as error:
            raise UsageError(
                f"cannot write to {self.path} ({error.strerror}); choose another --out"
            ) from None
        if not any((self.path / name).exists() for name in ("run.json", "trials")):
            if existing_path := next(
                (path for pattern in REPORT_FILE_PATTERNS for path in self.path.glob(pattern)), None
            ):
                raise UsageError(f"the run would overwrite {existing_path}; move it, or choose another --out")
            return None
        if resume:
            return self.load_record()
        message = f"{self.path} already contains a run; choose another --out"
        if resume is False:
            message += ", or finish that run with --resume"
        raise UsageError(message)

    def close(self) -> None:
        """Release the directory lock, if it is held."""
        if self._lock_descriptor is not None:
            os.close(self._lock_descriptor)
            self._lock_descriptor = None

    def save_record(self, record: RunRecord) -> None:
        write_atomically(self.path / "run.json", record.model_dump_json(indent=1))

    def load_record(self) -> RunRecord:
        """Load `run.json`. Raise UsageError if it is missing, corrupt or incomplete."""
        record_path = self.path / "run.json"
        if not record_path.is_file():
            raise UsageError(f"{self.path} is not a run directory: it has no run.json")
        record = load_stored_model(RunRecord, record_path)
        missing_keys = [f"`{key}`" for key in ("agents", "tasks") if not getattr(record, key)]
        if missing_suites := {task.suite for task in record.tasks} - record.thresholds.keys():
            missing_keys.append(f"`thresholds` of the suite {min(missing_suites)!r:.60}")
        if missing_keys:
            raise UsageError(f"{record_path} is missing {', '.join(missing_keys)}; restore it from a backup")
        return record

    def load_current_record(self) -> RunRecord:
        """Like `load_record`, but an unfinished run whose process has exited is `interrupted`."""
        record = self.load_record()
        if record.is_in_progress:
            with try_read_lock(self.path) as has_exited:
                if has_exited:
                    record = self.load_record()  # It may have finished since the first read.
                    if record.is_in_progress:
                        record.stopped = "interrupted"
        return record

    def load_results(self, on_corrupt: Callable[[Path], None] | None = None) -> list[TrialResult]:
        """Load every `result.json`, sorted by trial key.

        A corrupt file is passed to `on_corrupt` and skipped. Without `on_corrupt`, it raises UsageError.
        """
        results = []
        relative_paths = glob.iglob("trials/*/*/*/*/result.json", root_dir=self.path, include_hidden=True)
        for relative_path in relative_paths:
            path = self.path / relative_path
            try:
                result = parse_stored_model(TrialResult, path)
            except ValidationError as error:
                if not on_corrupt:
                    raise build_corrupt_file_error(path, error, _CORRUPT_RESULT_REMEDY) from None
                on_corrupt(path)
                continue
            result.source_path = str(path)
            deduplicate_checks(result)
            # A copied trial directory would be counted twice, and regrading writes to `result.folder`.
            expected_path = "trials/{}/{}/{}/{}/result.json".format(*result.key)
            if normalize("NFC", relative_path) != normalize("NFC", expected_path):
                raise UsageError(f"{path} belongs in {result.folder}; move it there, or remove it")
            results.append(result)
        return sorted(results, key=lambda result: result.key)

    def load_confirmations(self, on_corrupt: Callable[[Path], None] | None = None) -> list[TrialResult]:
        """Like `load_results`, for the extra attempts."""
        results = RunStore(self.path / CONFIRMATIONS_DIRECTORY).load_results(on_corrupt)
        for result in results:
            result.is_confirmation = True
        return results


@dataclass(frozen=True)
class Run:
    """A run's directory, record and trial results."""

    folder: Path
    # Excluded from the repr, which asyncio.run computes twice for its return value.
    record: RunRecord = field(repr=False)
    results: list[TrialResult] = field(repr=False)
    confirmations: list[TrialResult] = field(default_factory=list, repr=False)
    """The extra attempts that tested whether a flip was noise. They are not part of `results`."""

    @cached_property
    def summary(self) -> Summary:
        return summarize_run(self.record, [*self.results, *self.confirmations])

    @cached_property
    def review_log(self) -> ReviewLog:
        return load_review_log(self.folder)

    @cached_property
    def reviewed_trials(self) -> list[TrialReviews]:
        """The trials that have a review, with the disputed ones first."""
        return self.review_log.list_reviewed_trials([*self.results, *self.confirmations])

    @property
    def exit_code(self) -> int:
        return self.summary.exit_code

    @classmethod
    def from_results(cls, directory: Path, record: RunRecord, results: list[TrialResult]) -> "Run":
        """Sort `results`, and separate the extra attempts from the other trials."""
        results = sorted(results, key=lambda result: result.key)
        confirmations = [result for result in results if result.is_confirmation]
        return cls(
            directory, record, [result for result in results if not result.is_confirmation], confirmations
        )

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> "Run":
        """Load the run that is stored in the directory `folder`."""
        run_store = RunStore(Path(folder))
        record = run_store.load_current_record()
        return cls(run_store.path, record, run_store.load_results(), run_store.load_confirmations())


def find_run_directories(directory: Path, max_depth: int = MAX_SEARCH_DEPTH) -> list[Path]:
    """Return the run directories at most `max_depth` levels below `directory`, which may itself be one."""
    if os.path.isfile(directory / "run.json"):
        return [directory]
    run_directories = []
    if max_depth > 0:
        for subdirectory in sorted(directory.glob("[!.]*/")):
            run_directories += find_run_directories(subdirectory, max_depth - 1)
    return run_directories


def read_start_time(run_directory: Path) -> datetime:
    """Return `started_at` from the head of `run.json`, which may be large, or `datetime.min` on failure."""
    with suppress(OSError, ValueError):
        if match := re.search(rb'"started_at": ?"([^"]+)"', _read_record_head(run_directory)):
            return datetime.fromisoformat(match[1].decode()).astimezone(UTC)
    return datetime.min.replace(tzinfo=UTC)


def is_unfinished(run_directory: Path) -> bool:
    """Return True if the run is in progress or was killed. Any exports are then from before --resume."""
    return bool(re.search(rb'"finished_at": ?null', _read_record_head(run_directory)))


def _read_record_head(run_directory: Path) -> bytes:
    with (run_directory / "run.json").open("rb") as file:
        return file.read(_RECORD_HEAD_BYTES)


def resolve_run_directory(reference: str | Path, runs_directory: Path = Path("runs")) -> Path:
    """Return the run directory for `reference`: a path, a name or run id in `runs_directory`, or `latest`."""
    path = Path(reference)
    named_directory = path.parent if path.name in ("run.json", "summary.json") else path
    for directory in named_directory, runs_directory / path:
        if os.path.isfile(directory / "run.json"):
            return directory
    if str(reference) == "latest" and (run_directories := find_run_directories(runs_directory)):
        return max(run_directories, key=read_start_time)
    if re.fullmatch(_RUN_ID_PATTERN, str(reference)):
        for directory in find_run_directories(runs_directory):
            with suppress(UsageError):
                if RunStore(directory).load_record().id == str(reference):
                    return directory
    raise UsageError(
        f"there is no run {reference}; pass a run directory. "
        f"`proctor results` lists the runs in {runs_directory}"
    )


def deduplicate_checks(result: TrialResult) -> None:
    """Make the checks in `result.earlier` share objects with the equal checks in `result.checks`.

    Regrading leaves most checks unchanged, so this keeps memory from growing with each regrade.
    """
    if not result.earlier:
        return
    checks_by_name = {check.name: check for check in result.checks}
    for verdict in result.earlier:
        for index, check in enumerate(verdict.checks):
            if checks_by_name.get(check.name) == check:
                verdict.checks[index] = checks_by_name[check.name]


def load_result(trial_directory: Path) -> TrialResult | None:
    """Load the trial's `result.json`, or return None if it does not exist."""
    path = trial_directory / "result.json"
    return load_result_file(path) if path.exists() else None


def load_result_file(path: Path) -> TrialResult:
    """Load the `result.json` at `path`. Raise UsageError if it is corrupt."""
    try:
        result = parse_stored_model(TrialResult, path)
    except ValidationError as error:
        raise build_corrupt_file_error(path, error, _CORRUPT_RESULT_REMEDY) from None
    result.source_path = str(path)
    return result


def create_trial_directory(trial_directory: Path) -> None:
    """Create `trial_directory` and its empty subdirectories, deleting any previous contents."""
    shutil.rmtree(trial_directory, ignore_errors=True)
    trial_directory.mkdir(parents=True)
    for name in "agent", "verifier", "artifacts":
        (trial_directory / name).mkdir()


def save_result(trial_directory: Path, result: TrialResult) -> None:
    """Write `verifier/reward.txt` if `result` has a reward, and then `result.json`."""
    reward_path = trial_directory / "verifier/reward.txt"
    reward_path.unlink(missing_ok=True)  # Renaming over an existing file blocks on a disk flush.
    if result.reward is not None:
        reward_path.parent.mkdir(exist_ok=True)  # CI artifacts omit empty directories.
        write_atomically(reward_path, f"{result.reward!r}".removesuffix(".0") + "\n")
    if not result.source_path and result.rollout:  # A loaded result already has its file.
        write_atomically(trial_directory / "rollout.json", result.rollout.model_dump_json())
    write_atomically(trial_directory / "result.json", result.model_dump_json(indent=1))


@cache
def _get_evidence_adapter() -> TypeAdapter[Evidence]:
    return TypeAdapter(Evidence)


def save_evidence(trial_directory: Path, evidence: Evidence) -> None:
    write_atomically(trial_directory / "evidence.json", _get_evidence_adapter().dump_json(evidence))


def load_evidence(trial_directory: Path) -> Evidence:
    path = trial_directory / "evidence.json"
    try:
        return _get_evidence_adapter().validate_json(path.read_bytes())
    except ValidationError as error:
        raise build_corrupt_file_error(path, error) from None


class GraderOutputs(StoredModel):
    """`rulings.json`: the outputs of the verifier script and the judge, which regrading cannot recompute."""

    schema_version: int = SCHEMA_VERSION
    script: ScriptResult | None = None
    judgements: dict[str, Judgement] = Field(default_factory=dict)
    """Keyed by `compute_judge_request_key`."""
    outage: str | None = None
    """The provider outage that affected the agent, if any. The evidence may then be incomplete."""
    depends_on_redacted_text: bool = False
    """Whether the stored evidence, which is redacted, would be graded differently from the original."""


def compute_judge_request_key(judge_request: JudgeRequest) -> str:
    return hash_value(judge_request.prompt)


def save_grader_outputs(trial_directory: Path, grader_outputs: GraderOutputs) -> None:
    write_atomically(trial_directory / "rulings.json", grader_outputs.model_dump_json())


def load_grader_outputs(trial_directory: Path) -> GraderOutputs | None:
    """Load the trial's `rulings.json`, or return None if it does not exist."""
    path = trial_directory / "rulings.json"
    return load_stored_model(GraderOutputs, path) if path.exists() else None
