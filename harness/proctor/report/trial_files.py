"""The stored files of one trial, each parsed once for both its page data and the search index."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from proctor.results.schema import TrialResult
from proctor.results.store import load_evidence
from proctor_verifier.evidence import Evidence


class TrialFiles:
    """Reads on demand. A file that is missing or corrupt raises on every access."""

    def __init__(self, run_directory: Path, result: TrialResult) -> None:
        self.result = result
        self.relative_directory = result.folder
        self.directory = run_directory / self.relative_directory

    @cached_property
    def evidence(self) -> Evidence:
        return load_evidence(self.directory)

    @cached_property
    def manifest(self) -> Any:
        with open(f"{self.directory}/artifacts/manifest.json", "rb", buffering=0) as file:
            return json.load(file)
