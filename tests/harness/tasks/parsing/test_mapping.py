import datetime
import json

import pytest

import proctor
from tests.support.episode_tasks import REFUND_CASE, REFUND_SUITE
from tests.support.task_files import MINIMAL_CASE

CYCLIC_LIST = []
CYCLIC_LIST.append(CYCLIC_LIST)


def test_mapping_loads_as_the_same_suite_file(tmp_path):
    suite = REFUND_SUITE | {"cases": [REFUND_CASE, MINIMAL_CASE | {"id": 7, "expected": {"answer": 42}}]}
    (tmp_path / "shop.json").write_text(json.dumps(suite))
    file_tasks = proctor.load(tmp_path / "shop.json")
    assert [(task.key, task.digest) for task in proctor.load(suite)] == [
        (task.key, task.digest) for task in file_tasks
    ]


def test_mapping_is_copied_and_references_files_in_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tools.yaml").write_text("ping: {response: pong}")
    state = {"orders": {1: ("pen",)}}
    [task] = proctor.load({"tools": "tools.yaml", "state": state, "cases": [MINIMAL_CASE]})
    state["orders"].clear()
    assert (task.key, task.state, list(task.tools)) == ("inline/a", {"orders": {"1": ["pen"]}}, ["ping"])


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({}, "<mapping>: the key 'cases' is missing"),
        ({"cases": []}, "<mapping> at cases: `cases` must be a list"),
        ({"cases": [MINIMAL_CASE | {"promt": "x"}]}, "at cases[0].promt: unknown key 'promt'; did you mean"),
        ({"cases": [MINIMAL_CASE, MINIMAL_CASE]}, "at cases[1]: duplicate id"),
        ({"state": {"on": datetime.date.min}}, "at state.on: this date is not a JSON value"),
        ({"state": [float("nan")]}, "at state[0]: this float is not a JSON value"),
        ({"state": ["\ud800"]}, "at state[0]: this str is not a JSON value"),
        ({"state": {1: 0, "1": 0}}, "at state: two keys are equal as strings"),
        ({"state": CYCLIC_LIST}, "nested more than 100 levels"),
    ],
)
def test_invalid_mapping_error_names_key_path(mapping, message):
    with pytest.raises(proctor.TaskFileError) as error_info:
        proctor.load(mapping)
    assert message in str(error_info.value)
