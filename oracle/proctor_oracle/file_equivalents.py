"""Reformatted copies of the oracle's output files, which must still pass."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from proctor_oracle.case import TaskSpec
from proctor_oracle.file_formats import Reformatting, reformat_text, select_reformattings
from proctor_oracle.file_mutants import MAX_MUTATED_FILES, replace_evidence_file, select_required_outputs
from proctor_oracle.findings import LEVELS, Finding, Level
from proctor_oracle.fixes import format_yaml_entry
from proctor_oracle.paths import resolve_path, strip_workdir
from proctor_verifier.evidence import Evidence, truncate_middle
from proctor_verifier.expected import Expected
from proctor_verifier.text import parse_strict_json

MAX_REASON_CHARS = 300


@dataclass(frozen=True)
class ReformattedFile:
    """An output file of the oracle's, and the reformattings to apply to it."""

    path: str
    original_text: str
    level_by_reformatting: Mapping[Reformatting, Level]

    @property
    def content(self) -> bytes:
        return reformat_text(self.path, self.original_text, list(self.level_by_reformatting)).encode()

    @property
    def level(self) -> Level:
        return min(self.level_by_reformatting.values(), key=LEVELS.index)

    def split_reformattings(self) -> list["ReformattedFile"]:
        """Return a copy of the file for each reformatting."""
        return [
            replace(self, level_by_reformatting={reformatting: level})
            for reformatting, level in self.level_by_reformatting.items()
        ]


def generate_reformatted_files(
    spec: TaskSpec, outputs: Mapping[str, bytes | None], workdir: str, declared_paths: Collection[str]
) -> Iterator[ReformattedFile]:
    """Yield each required text file in `outputs`, with all reformattings that the prompt allows."""
    prompt = f"{spec.prompt}\n{spec.extra_input}"
    for path in select_required_outputs(spec, outputs, workdir, declared_paths)[:MAX_MUTATED_FILES]:
        with suppress(UnicodeDecodeError):
            text = (outputs[path] or b"").decode()
            if level_by_reformatting := dict(select_reformattings(path, text, prompt)):
                yield ReformattedFile(path, text, level_by_reformatting)


def passes_declared_checks(
    spec: TaskSpec, oracle_evidence: Evidence, file: ReformattedFile, workdir: str
) -> bool:
    evidence = replace_evidence_file(spec, oracle_evidence, file.path, file.content, workdir)
    return spec.compute_max_reward(evidence) == 1


def report_rejected_files(
    files: Sequence[ReformattedFile], workdir: str, reason: str = "", paste: str = ""
) -> Finding:
    """Return the finding for `files`, which are failing copies of one path, each with one reformatting."""
    path = files[0].path
    name = strip_workdir(path, workdir)
    lines = [
        f"the oracle's output fails if {name} has {reformatting.description}, which the prompt allows"
        for file in files
        for reformatting in file.level_by_reformatting
    ]
    if reason:
        lines.append(f"  {truncate_middle(reason.splitlines()[0], MAX_REASON_CHARS)}")
    if path.endswith((".json", ".jsonl")):
        comparison = "compare the parsed JSON"
    elif path.endswith((".csv", ".tsv")):
        comparison = "compare the rows that a CSV parser returns"
    else:
        comparison = "compare the text without its trailing whitespace"
    level = min((file.level for file in files), key=LEVELS.index)
    remedy = f"specify the format in the prompt, or {comparison}"
    return Finding("equivalent-fails", level, "\n".join(lines), remedy, paste, cause=name)


def suggest_json_check(spec: TaskSpec, oracle_evidence: Evidence, file: ReformattedFile, workdir: str) -> str:
    """Return `files` as YAML, with `json` instead of the `text` of `file`. Return "" if that fails."""
    try:
        value = parse_strict_json(file.original_text)
    except ValueError:
        return ""
    checks = json.loads(spec.deterministic_checks.model_dump_json(exclude_defaults=True, by_alias=True))
    for entry in checks.get("files", ()):
        if resolve_path(entry["path"], workdir) == file.path and "text" in entry and "json" not in entry:
            entry.pop("text_match", None)
            entry["json"] = _build_json_pattern(value, "\n".join(entry.pop("text")))
    with suppress(ValueError):
        fixed_spec = replace(spec, expected=Expected.model_validate(checks))
        if passes_declared_checks(fixed_spec, oracle_evidence, file, workdir):
            return format_yaml_entry("files", checks["files"])
    return ""


def _build_json_pattern(value: Any, checked_text: str) -> dict[str, Any]:
    """Return a pattern for the entries of `value` whose keys `checked_text` quotes, or else for all of it."""
    keys = [key for key in value if f'"{key}"' in checked_text] if isinstance(value, dict) else []
    return {key: {"$eq": value[key]} for key in keys} or {"$eq": value}
