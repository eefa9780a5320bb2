import json
import re

import jsonschema
import pytest

from proctor import UsageError, load
from proctor.authoring.init import create_scaffold
from proctor.tasks.parsing import document

TASK_TYPES = ["task", "qa", "classification", "instruction", "rag", "agent"]


def test_every_template_is_sound_and_matches_its_schema(tmp_path, run_cli, any_sandbox):
    files = [
        file
        for task_type in TASK_TYPES
        for file in create_scaffold(tmp_path / "tasks" / task_type, task_type, None)[1]
    ]
    assert run_cli("init", "tasks/labelled.yaml", "--labels", "no, 1.10,not spam,a: b").returncode == 0
    assert load([tmp_path / "tasks/labelled.yaml"])[0].expected.labels == ["no", "1.10", "not spam", "a: b"]
    process = run_cli("check", "tasks", "--sandbox", any_sandbox, "--attempts", 1)
    assert process.returncode == 0, process.stdout + process.stderr
    assert not re.search(r"(?i)advice|warning", process.stdout), process.stdout

    for file in (file for file in files if file.suffix == ".yaml"):
        schema_path = re.match(r"# yaml-language-server: \$schema=(.+)", file.read_text())[1]
        schema = json.loads((file.parent / schema_path).read_text())
        jsonschema.validate(value := document.read_document(file).value, schema)
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(value | {"misspelt": 1}, schema)


@pytest.mark.parametrize(
    ("name", "task_type", "labels", "expected_message"),
    [
        ("mine", None, None, "never overwritten"),
        ("mine/a.yaml", "qa", None, "never overwritten"),
        ("mine/a.yaml/b", None, None, "cannot create"),
        ("new.json", None, None, "end its name with .yaml"),
        ("new.yaml", "task", None, "a task is a directory"),
        ("new", "qa", "a,b", "requires --type classification"),
        ("new", None, "a,A", "two or more"),
    ],
)
def test_invalid_arguments_create_no_files(write_files, name, task_type, labels, expected_message):
    directory = write_files({"mine/a.yaml": "mine"})
    with pytest.raises(UsageError, match=expected_message):
        create_scaffold(directory / name, task_type, labels)
    assert [path.read_text() for path in directory.rglob("*") if path.is_file()] == ["mine"]
