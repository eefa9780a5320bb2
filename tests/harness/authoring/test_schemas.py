import json
from pathlib import Path

import jsonschema
import pytest

from proctor.authoring.schemas import SCHEMA_MODELS, render_schema
from proctor.tasks.parsing import document


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[3].glob("tasks/*.yaml")), ids=lambda path: path.name
)
def test_suite_schema_accepts_example_suites(path):
    jsonschema.Draft202012Validator(json.loads(render_schema("suite"))).validate(
        document.read_document(path).value
    )


def test_schema_command_prints_and_writes_schemas(run_cli, tmp_path):
    assert run_cli("schema", "--out", "s").returncode == 0
    assert {path.stem for path in (tmp_path / "s").iterdir()} == set(SCHEMA_MODELS)
    assert run_cli("schema", "expected").stdout == (tmp_path / "s/expected.json").read_text()
