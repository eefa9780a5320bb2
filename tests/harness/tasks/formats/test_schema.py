"""The JSON Schemas of the native file formats."""

import jsonschema

from proctor.tasks.formats.schema import FrontMatter, MocksFile, SuiteFile
from proctor.tasks.parsing import document
from tests.support.task_files import MINIMAL_CASE


def test_json_schema_describes_every_field_and_accepts_examples(request):
    for model in (SuiteFile, FrontMatter, MocksFile):
        assert all("description" in field for field in model.model_json_schema()["properties"].values())
    validator = jsonschema.Draft202012Validator(SuiteFile.model_json_schema())
    assert not validator.is_valid({"cases": [MINIMAL_CASE | {"expected": {"must_cal": []}}]})
    for name in ("support.yaml", "shop/suite.yaml", "chatbot.yaml"):
        validator.validate(document.read_document(request.config.rootpath / "tasks" / name).value)
