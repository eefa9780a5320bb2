"""Duplicate ids, and the files that a task may reference."""

import pytest

from proctor.tasks.loader import load
from tests.support.task_files import MINIMAL_CASE


def test_duplicate_ids_across_files_are_rejected(write_file, get_load_error, tmp_path):
    first_path = write_file("one.json", {"id": "s", "cases": [MINIMAL_CASE | {"id": "é"}]})
    assert len(load([first_path, tmp_path, first_path])) == 1
    write_file("two.json", {"id": "s", "cases": [MINIMAL_CASE | {"id": "e\u0301"}]})
    assert "at one.json:1" in get_load_error(tmp_path)
    write_file("two.json", {"id": "S", "cases": [MINIMAL_CASE]})
    assert "give each suite an id" in get_load_error(tmp_path)


@pytest.mark.parametrize("name", ["../secret.json", "link.json", ".hidden/secret.json", "{root}/secret.json"])
@pytest.mark.parametrize("key", ["state", "tools"])
def test_reference_to_hidden_or_external_file_is_rejected(write_file, get_load_error, tmp_path, name, key):
    write_file("suite/.hidden/secret.json", {})
    (tmp_path / "suite/link.json").symlink_to(write_file("secret.json", {}))
    suite = write_file("suite/s.json", {key: name.format(root=tmp_path), "cases": [MINIMAL_CASE]})
    assert "hidden or outside" in get_load_error(suite)


def test_suite_can_reference_files_under_search_root(write_file, tmp_path):
    write_file("shared/state.yaml", "n: 1")
    write_file("suites/s.json", {"state": "../shared/state.yaml", "cases": [MINIMAL_CASE]})
    assert load([tmp_path])[0].state == {"n": 1}
