"""Scaffolds a commented task directory or suite file that passes `proctor check` without changes."""

import os
from collections.abc import Sequence
from pathlib import Path

from proctor.authoring.schemas import SCHEMA_DIRECTORY, write_schemas
from proctor.authoring.yaml_writer import (
    YAML_SUFFIXES,
    create_file,
    make_slug,
    render_list_item,
    require_new_yaml_path,
    to_yaml,
)
from proctor.errors import UsageError
from proctor.tasks.naming import sanitize_name
from proctor_verifier.text import normalize_label

TEMPLATE_DIRECTORY = Path(__file__).with_name("starters")
"""The template filenames end in .in, so that no tool discovers them as tasks or tests."""

_SCHEMA_BY_TASK_FILE = {"mocks.yaml": "mocks", "verifier/expected.yaml": "expected"}
_EXAMPLE_PROMPT_BY_LABEL = {
    "billing": "My card was charged twice this month.",
    "shipping": "The parcel has not moved since Monday.",
    "technical": "The app closes whenever I open the basket.",
}


def parse_labels(raw_labels: str | None, task_type: str) -> list[str]:
    """Split and validate `raw_labels`, the comma-separated value of --labels."""
    if raw_labels is None:
        return []
    if task_type != "classification":
        raise UsageError(f"--labels requires --type classification, but the type is {task_type!r}")
    labels = [" ".join(label.split()) for label in raw_labels.split(",") if label.strip()]
    distinct_labels = {normalize_label(label) for label in labels} - {""}
    if len(labels) < 2 or len(distinct_labels) < len(labels):
        raise UsageError(
            f"--labels {raw_labels!r}: expected two or more labels that differ by more than case,"
            " such as billing,shipping"
        )
    return labels


def build_classifier_prompt(labels: Sequence[str]) -> str:
    return f"Label the text. Answer with one of these, and no more: {', '.join(labels)}."


def create_scaffold(path: Path, task_type: str | None, raw_labels: str | None) -> tuple[Path, list[Path]]:
    """Create a task directory or suite file at `path`. Return the path to run, and the files created."""
    task_type = task_type or _infer_task_type(path, raw_labels)
    labels = parse_labels(raw_labels, task_type)
    if task_type == "task":
        _require_new_task_directory(path)
        content_by_path = _read_task_templates(path)
        schema_by_path = {path / name: schema for name, schema in _SCHEMA_BY_TASK_FILE.items()}
    else:
        path = resolve_suite_path(path)
        require_new_yaml_path(path)
        content_by_path = {path: _render_suite_template(task_type, labels)}
        schema_by_path = {path: "suite"}
    schema_directory = path.parent / SCHEMA_DIRECTORY
    for file, content in content_by_path.items():
        if file in schema_by_path:
            schema_path = os.path.relpath(schema_directory / f"{schema_by_path[file]}.json", file.parent)
            content = f"# yaml-language-server: $schema={schema_path}\n{content}"
        create_file(file, content)
        if file.suffix == ".sh":
            file.chmod(file.stat().st_mode | 0o111)
    write_schemas(schema_directory, schema_by_path.values())
    return path, list(content_by_path)


def _has_suite_suffix(path: Path) -> bool:
    return path.suffix.lower() in (*YAML_SUFFIXES, ".json")


def _infer_task_type(path: Path, raw_labels: str | None) -> str:
    if raw_labels:
        return "classification"
    return "agent" if _has_suite_suffix(path) else "task"


def resolve_suite_path(path: Path) -> Path:
    if _has_suite_suffix(path):
        return path
    return path / "suite.yaml" if path.is_dir() else Path(f"{path}.yaml")


def _require_new_task_directory(path: Path) -> None:
    """Raise UsageError unless `path` is named by a valid id, and is absent or has only hidden entries."""
    name = Path(os.path.abspath(path)).name
    if _has_suite_suffix(path) or sanitize_name(name) != name:
        raise UsageError(f"{path}: a task is a directory named by its id; use letters, digits, '-' and '_'")
    if path.exists() and not (path.is_dir() and all(entry.startswith(".") for entry in os.listdir(path))):
        raise UsageError(f"{path} already exists, and is never overwritten; choose another name")


def _read_task_templates(task_directory: Path) -> dict[Path, str]:
    """Return the content of each task template, by its destination in `task_directory`."""
    root = TEMPLATE_DIRECTORY / "task"
    return {
        task_directory / template.relative_to(root).with_suffix(""): template.read_text(encoding="utf-8")
        for template in sorted(root.rglob("*.in"))
    }


def _render_suite_template(task_type: str, labels: list[str]) -> str:
    if task_type == "classification":
        return _render_classification_suite(labels)
    return (TEMPLATE_DIRECTORY / f"{task_type}.yaml.in").read_text(encoding="utf-8")


def _render_classification_suite(labels: list[str]) -> str:
    """Return a suite with one placeholder case per label, or with example cases if `labels` is empty."""
    placeholders = {
        label: f"Replace this with real text number {number}." for number, label in enumerate(labels, 1)
    }
    prompt_by_label = placeholders or _EXAMPLE_PROMPT_BY_LABEL
    labels = list(prompt_by_label)
    cases = [
        {
            "id": f"{make_slug(label)}-{number}",
            "prompt": prompt,
            "expected": {"answer": label, "answer_match": "label"},
            "oracle": {"answer": label},
        }
        for number, (label, prompt) in enumerate(prompt_by_label.items(), 1)
    ]
    return (
        "# Each case expects one label. Case and punctuation are ignored, and naming two labels fails.\n"
        + to_yaml({"labels": labels, "system": build_classifier_prompt(labels)})
        + "\n# Cover the labels evenly. Add prompts that are ambiguous, very short, or in another language.\n"
        + "# The oracle is a correct answer. `proctor check` tests that it passes and an idle agent fails.\n"
        + "cases:\n"
        + "\n".join(render_list_item(case, 2) for case in cases)
    )
