"""Fixtures and sample files for tests that write task files and load them."""

import json
from textwrap import dedent

import pytest

from proctor.errors import TaskFileError
from proctor.tasks.loader import load

HARBOR_FILES = {"environment/Dockerfile": "FROM base\n", "tests/test.sh": "true", "solution/solve.sh": "true"}
BENCHFLOW_FILES = {
    "environment/Dockerfile": "FROM base\n",
    "verifier/test.sh": "true",
    "oracle/solve.sh": "true",
}
MINIMAL_CASE = {"id": "a", "prompt": "Hi", "expected": {"answer": "x"}}
SUITE_WITH_DEFAULTS = """
    id: desk
    description: The suite's own.
    tags: [all]
    system: Be brief.
    now: 2026-10-12
    attempts: 3
    required_passes: 2
    labels: [yes, no]
    judge_guidance: Any language.
    allow_extra_writes: true
    agent: {timeout_sec: 30, env: {A: 1}}
    environment: {memory_mb: 512}
    thresholds: {pass_rate: 0.5}
    state: {orders: {1: open}}
    tools:
      search: {description: Finds., rules: [{when: {q: a}, response: suite}]}
    cases:
      - id: 1.10
        prompt: Which version?
        expected: {answer: 1.10}
      - id: 007
        tags: [own]
        attempts: 1
        allow_extra_writes: false
        judge_guidance: Be strict.
        agent: {env: {B: true}}
        tools: {search: {response: case}}
        messages: [{role: user, content: One}, {role: assistant, content: Two}, {role: user, content: Three}]
        expected: {answer: no, answer_match: label}
"""


@pytest.fixture
def write_file(tmp_path):
    """write_file(name, content) writes a file under tmp_path, and returns its path.

    A string is dedented, bytes are written unchanged, and any other value is written as JSON or JSON Lines.
    """

    def write_file(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if not isinstance(content, str | bytes):
            values = content if name.endswith(".jsonl") else [content]
            content = "".join(json.dumps(value) + "\n" for value in values)
        path.write_bytes(content if isinstance(content, bytes) else dedent(content).lstrip("\n").encode())
        return path

    return write_file


@pytest.fixture
def get_load_error(tmp_path):
    """get_load_error(*paths) returns the message of the TaskFileError from `load`, without tmp_path."""

    def get_load_error(*paths):
        with pytest.raises(TaskFileError) as error_info:
            load(paths)
        return str(error_info.value).replace(f"{tmp_path}/", "")

    return get_load_error


@pytest.fixture
def load_harbor_task(write_file, tmp_path):
    """load_harbor_task(toml, files, **options) writes a Harbor task to tmp_path/t, and loads it."""

    def load_harbor_task(toml="", files=(), **options):
        all_files = {"task.toml": toml, "instruction.md": "Do it."} | HARBOR_FILES | dict(files)
        for name, content in all_files.items():
            write_file(f"t/{name}", content)
        return load([tmp_path / "t"], **options)[0]

    return load_harbor_task


@pytest.fixture
def load_benchflow_task(write_file, tmp_path):
    """load_benchflow_task(front_matter, body, files, **options) writes a task to tmp_path/t, and loads it."""

    def load_benchflow_task(front_matter="", body="Do it.", files=(), **options):
        task_md = f"---\nversion: 1.3\n{front_matter}\n---\n{body}"
        for name, content in (BENCHFLOW_FILES | {"task.md": task_md} | dict(files)).items():
            write_file(f"t/{name}", content)
        return load([tmp_path / "t"], **options)[0]

    return load_benchflow_task
