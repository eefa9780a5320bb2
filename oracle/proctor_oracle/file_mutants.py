"""Mutations of the files that the oracle wrote."""

import json
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from proctor_oracle.case import Mutant, TaskSpec, Trajectory
from proctor_oracle.findings import Level
from proctor_oracle.fixes import make_fix_generator
from proctor_oracle.paths import is_path_in_prompt, resolve_path, strip_workdir
from proctor_oracle.values import iter_leaves, mutate_digits, mutate_leaves, replace_at_path
from proctor_verifier.evidence import Evidence
from proctor_verifier.text import parse_strict_json

MAX_MUTATED_FILES = 5
MAX_MUTATED_KEYS = 6
MAX_QUOTED_LINES = 5
MAX_QUOTED_LINE_CHARS = 200
MAX_QUOTED_JSON_BYTES = 1000

_TABLE_SUFFIXES = (".csv", ".tsv")
_TEXT_SUFFIXES = ("", ".txt", ".md", ".log", ".out", ".jsonl", ".yaml", ".yml", ".toml", ".ini", ".conf")


class _FileMutation(NamedTuple):
    level: Level
    description: str
    content: bytes | None
    """None deletes the file."""


def generate_file_mutants(
    spec: TaskSpec,
    oracle_trajectory: Trajectory,
    oracle_evidence: Evidence,
    outputs: Mapping[str, bytes | None],
    workdir: str,
    declared_paths: Collection[str],
) -> Iterator[Mutant]:
    """Yield mutants that each corrupt one of the oracle's `outputs`, in which None is a deleted file."""
    required_paths = select_required_outputs(spec, outputs, workdir, declared_paths)
    for path in (required_paths or list(outputs))[:MAX_MUTATED_FILES]:
        name = strip_workdir(path, workdir)
        content = outputs[path]
        file_check = {"path": name, **_build_content_check(name, content)}
        for mutation in _iter_file_mutations(name, content):
            yield Mutant(
                "file-changed",
                mutation.level if required_paths or mutation.level == "note" else "advice",
                f"the oracle's output with {name} {mutation.description}",
                replace(oracle_trajectory, files={path: mutation.content}),
                replace_evidence_file(spec, oracle_evidence, path, mutation.content, workdir),
                "check the file's contents" if content else "check the file",
                make_fix_generator("files", [file_check]),
                path,
            )


def replace_evidence_file(
    spec: TaskSpec, evidence: Evidence, path: str, content: bytes | None, workdir: str
) -> Evidence:
    """Return `evidence` with `content` at the absolute `path`, under each alias. None deletes it."""
    aliases = {
        strip_workdir(path, workdir),
        *(alias for alias in spec.expected.list_file_paths() if resolve_path(alias, workdir) == path),
    }
    files = {key: text for key, text in evidence.files.items() if key not in aliases}
    if content is not None:
        files |= dict.fromkeys(aliases, _decode_text(content))
    return replace(evidence, files=files)


def select_required_outputs(
    spec: TaskSpec, paths: Collection[str], workdir: str, declared_paths: Collection[str]
) -> list[str]:
    """Return those of `paths` that the task declares or the prompt names. The rest are by-products."""
    return [path for path in paths if path in declared_paths or is_path_in_prompt(path, spec.prompt, workdir)]


def to_evidence_files(outputs: Mapping[str, bytes | None], workdir: str) -> dict[str, str | None]:
    """Convert `outputs` to the form of `Evidence.files`, as if a check named each of them."""
    return {
        strip_workdir(path, workdir): _decode_text(content)
        for path, content in outputs.items()
        if content is not None
    }


def _build_content_check(name: str, content: bytes | None) -> dict[str, Any]:
    """Return the keys, besides `path`, of a `files` entry that requires `content`."""
    if content is None:
        return {"exists": False}
    text = _decode_text(content) or ""
    if len(content) < MAX_QUOTED_JSON_BYTES and (value := _parse_json_container(text)):
        return {"json": {"$eq": value}}
    last_lines = (line.strip() for line in text.strip().splitlines()[-MAX_QUOTED_LINES:])
    quoted_lines = [line for line in last_lines if 0 < len(line) < MAX_QUOTED_LINE_CHARS]
    # A correct agent would phrase sentences differently from the oracle.
    if quoted_lines and not _is_prose_file(name, text):
        return {"text": quoted_lines}
    return {}


def _iter_file_mutations(name: str, content: bytes | None) -> Iterator[_FileMutation]:
    """Yield the ways to corrupt a file, most severe first."""
    if content is None:
        yield _FileMutation("error", "not deleted", b"\n")
        return
    yield _FileMutation("error", "removed", None)
    if not content.strip():
        return
    yield _FileMutation("error", "emptied", b"")
    text = _decode_text(content)
    value = _parse_json_container(text or "")
    if _has_leaves(value):
        yield from _iter_json_mutations(value)
    elif text is None or _get_suffix(name) not in (*_TABLE_SUFFIXES, *_TEXT_SUFFIXES):
        yield _FileMutation("advice", "truncated to its first half", content[: len(content) // 2])
    else:
        yield from _iter_text_mutations(name, text)


def _iter_json_mutations(value: Any) -> Iterator[_FileMutation]:
    yield _FileMutation("error", "containing other values", json.dumps(mutate_leaves(value)).encode())
    if not isinstance(value, dict):
        return
    for key in list(value)[:MAX_MUTATED_KEYS]:
        if _has_leaves([value[key]]):
            mutated = replace_at_path(value, (key,), mutate_leaves(value[key]))
            yield _FileMutation("advice", f"containing another {key}", json.dumps(mutated).encode())


def _iter_text_mutations(name: str, text: str) -> Iterator[_FileMutation]:
    is_table = _get_suffix(name) in _TABLE_SUFFIXES
    header, newline, body = text.partition("\n") if is_table else ("", "", text)
    mutated_body = mutate_digits(body)
    if mutated_body != body:
        is_data_only = is_table or not re.search(r"[^\W\d]", text)
        level: Level = "error" if is_data_only else "advice"
        yield _FileMutation(level, "containing other numbers", (header + newline + mutated_body).encode())
    else:
        mutated_body = re.sub(r"[^\W\d]", "x", body)
        yield _FileMutation("advice", "containing other words", (header + newline + mutated_body).encode())
    lines = text.strip().splitlines()
    if len(lines) > 1:
        level = "note" if _is_prose_file(name, text) else "advice"
        yield _FileMutation(level, "missing its last line", "\n".join([*lines[:-1], ""]).encode())


def _is_prose_file(name: str, text: str) -> bool:
    suffix = _get_suffix(name)
    return suffix == ".md" or (suffix in _TEXT_SUFFIXES and bool(re.search(r" \w+ \w+\.\s", text[:10_000])))


def _get_suffix(name: str) -> str:
    return posixpath.splitext(name)[1].lower()


def _has_leaves(value: Any) -> bool:
    return next(iter_leaves(value), None) is not None


def _parse_json_container(text: str) -> Any:
    """Return the JSON object or array in `text`, or None if it is anything else."""
    try:
        value = parse_strict_json(text)
    except ValueError:
        return None
    return value if isinstance(value, dict | list) else None


def _decode_text(content: bytes) -> str | None:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return None
