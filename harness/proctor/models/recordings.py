"""One trial's recorded model calls: a JSON file for each, named by a hash of the request."""

import json
import re
from collections import defaultdict
from hashlib import sha256
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from proctor.errors import TrialError
from proctor.models.json_values import as_dict
from proctor.models.recorded_content import RequestHistory, redact_reply, restore_reply
from proctor.models.requests import ModelRequest
from proctor.utils.atomic_write import write_atomically
from proctor.utils.redaction import Redactor, find_redacted_names
from proctor.utils.stored_models import StoredModel, check_schema_version
from proctor_mocks.values import compute_diff, format_json_preview

RECORDING_VERSION = 1
MAX_COMPARED_RECORDINGS = 50

_VOLATILE_FIELDS = {"metadata", "client_metadata", "user", "safety_identifier", "prompt_cache_key"}
# Claude Code and Codex add values that differ between runs: date, kernel, command duration and ID.
_PREAMBLE_PREFIXES = ("# Environment\n", "<system-reminder>\n", "<environment_context>\n")
_DATE_OR_TIMEZONE = re.compile(
    r"(?<=Today's date is )[\d-]{10}|(?<=<current_date>)[\d-]{10}|(?<=<timezone>)[^<]*"
)
_VOLATILE_SUBSTRING = re.compile(
    r"\n - OS Version: Linux .*"
    r"|\A(?:Chunk ID: \w+\n)?Wall time: [\d.]+ seconds"
    r"|(?<=\AScript completed\n)Wall time [\d.]+|(?<=\AScript failed\n)Wall time [\d.]+"
    r'|"chunk_id": ?"\w+",\s*"wall_time_seconds": ?[\d.e-]+'
)


class RecordedExchange(StoredModel):
    """The content of a recording file."""

    version: int = RECORDING_VERSION
    request: dict[str, Any]
    """For review and for error messages. A request is matched by the file's name."""
    omits_repeated_parts: bool = False
    """Whether `request` has only the parts that the trial's earlier requests lack."""
    status: int
    content_type: str
    reply: str


class RecordingStore:
    """Writes recordings under `record_root` and reads them under `replay_root`, in `trial_path` of each."""

    def __init__(
        self, record_root: Path | None, replay_root: Path | None, trial_path: str, redactor: Redactor
    ) -> None:
        self._record_directory = record_root / trial_path if record_root else None
        self._replay_directory = replay_root / trial_path if replay_root else None
        self._redactor = redactor
        self._history = RequestHistory()
        self._request_counts: dict[str, int] = defaultdict(int)
        self._replayed_file_names: set[str] = set()

    def find_recording(self, request: ModelRequest) -> RecordedExchange | None:
        """Return the next recording of `request`, or None if the provider should be called.

        Raises TrialError if the run replays without recording, and the recording is missing.
        """
        if not self._replay_directory:
            return None
        original_body = _normalize_request(request)
        body = self._redactor.redact_value(original_body)
        # Before version 0.3.0, requests were not redacted.
        for keyed_body in body, original_body:
            key = _compute_request_key(request.protocol, keyed_body)
            path = self._replay_directory / f"{key}-{self._request_counts[key] + 1}.json"
            if path.is_file():
                self._request_counts[key] += 1
                self._replayed_file_names.add(path.name)
                self._history.add_request(body)
                recording = _load_recording(path)
                recording.reply = restore_reply(recording.reply, self._select_sent_secrets(original_body))
                return recording
        if self._record_directory:
            return None
        hint = self._describe_closest_recording(body, self._replay_directory)
        raise TrialError(
            f"this request to {request.model} was not recorded in {self._replay_directory}{hint}; "
            "run again with --record"
        )

    def has_recording(self, request: ModelRequest) -> bool:
        """Return whether the run replays, and `request` was recorded."""
        directory = self._replay_directory
        if not directory:
            return False
        body = _normalize_request(request)
        keys = (
            _compute_request_key(request.protocol, keyed_body)
            for keyed_body in (self._redactor.redact_value(body), body)
        )
        return any((directory / f"{key}-1.json").is_file() for key in keys)

    def has_protocol(self, protocol: str) -> bool:
        """Return whether the run replays, and any request in `protocol` was recorded."""
        return bool(self._replay_directory and any(self._replay_directory.glob(f"{protocol}-*.json")))

    @property
    def is_replaying(self) -> bool:
        return self._replay_directory is not None

    @property
    def is_recording(self) -> bool:
        return self._record_directory is not None

    def save_recording(self, request: ModelRequest, status: int, content_type: str, body: bytearray) -> None:
        """Store the response to `request`, if the run is recording."""
        directory = self._record_directory
        if not directory:
            return
        request_body = self._redactor.redact_value(_normalize_request(request))
        key = _compute_request_key(request.protocol, request_body)
        self._request_counts[key] += 1
        recording = RecordedExchange(
            request=self._history.add_request(request_body),
            omits_repeated_parts=True,
            status=status,
            content_type=content_type,
            reply=redact_reply(body.decode(errors="replace"), self._redactor),
        )
        path = directory / f"{key}-{self._request_counts[key]}.json"
        try:
            directory.mkdir(parents=True, exist_ok=True)
            write_atomically(path, recording.model_dump_json(indent=1))
        except OSError as error:
            raise TrialError(
                f"cannot write to {directory} ({error.strerror}); set --record to a writable directory"
            ) from None

    def _select_sent_secrets(self, body: dict[str, Any]) -> dict[str, str]:
        """Return the secrets that `body` contains. A replayed reply must not reveal any other."""
        secrets = self._redactor.secrets
        if not secrets:
            return {}
        body_without_placeholders = json.dumps(body).replace("[redacted:", "")
        names = find_redacted_names(self._redactor.redact_value(body_without_placeholders))
        return {name: secrets[name] for name in names}

    def _describe_closest_recording(self, body: dict[str, Any], directory: Path) -> str:
        """Return a hint at where `body` first differs from the most similar unused recording, or ""."""
        paths = [
            path for path in sorted(directory.glob("*.json")) if path.name not in self._replayed_file_names
        ]
        new_parts = self._history.add_request(body)
        diffs = (
            compute_diff(recording.request, new_parts if recording.omits_repeated_parts else body)
            for recording in map(_load_recording, paths[:MAX_COMPARED_RECORDINGS])
        )
        smallest_diff = min(filter(None, diffs), key=len, default=None)
        if not smallest_diff:
            return ""
        return f" (the closest recording differs at {format_json_preview(smallest_diff[0].path)})"


def _normalize_request(request: ModelRequest) -> dict[str, Any]:
    """Return the body of `request` without the values that do not affect the reply."""
    body = {name: value for name, value in request.body.items() if name not in _VOLATILE_FIELDS}
    if request.protocol == "responses" and isinstance(body.get("input"), list):
        # A client may generate IDs for its own items. An ID without content refers to an earlier item.
        body["input"] = [
            item | {"id": None} if as_dict(item).keys() & {"role", "output"} else item
            for item in body["input"]
        ]
    return body if request.protocol == "chat" else _mask_volatile_substrings(body)


def _mask_volatile_substrings(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _mask_volatile_substrings(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_mask_volatile_substrings(item) for item in value]
    if not isinstance(value, str):
        return value
    if value.startswith(_PREAMBLE_PREFIXES):
        value = _DATE_OR_TIMEZONE.sub("*", value)
    return _VOLATILE_SUBSTRING.sub("*", value)


def _compute_request_key(protocol: str, normalized_body: dict[str, Any]) -> str:
    digest = sha256(json.dumps(normalized_body, sort_keys=True).encode()).hexdigest()
    return f"{protocol}-{digest[:20]}"


def _load_recording(path: Path) -> RecordedExchange:
    try:
        recording = RecordedExchange.model_validate_json(path.read_text("utf-8-sig"))
    except (ValidationError, UnicodeError, OSError):
        raise TrialError(
            f"{path} is corrupt or from a newer version of Proctor; run again with --record"
        ) from None
    check_schema_version(path, recording.version, RECORDING_VERSION, TrialError)
    return recording
