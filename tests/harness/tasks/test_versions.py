"""`proctor versions`."""

import json

import pytest

from proctor import Run

SUITE = """
    id: s
    tools: tools.yaml
    cases:
      - {id: a, prompt: Go., expected: {answer: "yes"}, oracle: {answer: "yes"}}
"""


@pytest.fixture
def suite_directory(write_files):
    return write_files({"s.yaml": SUITE, "tools.yaml": "tools: {t: {response: 1}}", "notes.txt": "mine"})


def snapshot_tree(directory):
    """Return the mode and content of each path below `directory`, except in `.proctor`."""
    paths = [path for path in directory.rglob("*") if ".proctor" not in path.parts]
    return {path: (path.lstat().st_mode, path.read_bytes() if path.is_file() else None) for path in paths}


def test_saved_versions_are_listed_shown_and_diffed(suite_directory, run_main):
    assert run_main("versions", "save", "s.yaml", "-m", "First") == (0, "Saved s.yaml as version 1\n")
    assert run_main("versions", "save", "s.yaml", "--tag", "v1") == (0, "Unchanged since version 1 (v1)\n")
    (suite_directory / "tools.yaml").write_text("tools: {t: {response: 2}}")
    diff = run_main("versions", "show", "s.yaml", "--diff")[1]
    assert "-tools: {t: {response: 1}}\n+tools: {t: {response: 2}}" in diff
    for tag in "v1", "7", "latest", "a/b":
        assert run_main("versions", "save", "s.yaml", "--tag", tag)[0] == 2
    assert "version 2" in run_main("versions", "save", "s.yaml", "-m", "Second")[1]
    rows = [row.split() for row in run_main("versions", "list", "s.yaml")[1].strip().split("\n")[1:]]
    assert [(row[0], row[-1]) for row in rows] == [("2", "Second"), ("1", "First")]
    output = run_main("versions", "show", "s.yaml", "v1")[1]
    assert "response: 1" in output and "prompt: Go." in output and "mine" not in output
    assert "it has 1 (v1), 2" in run_main("versions", "show", "s.yaml", "9")[1]


def test_restore_backs_up_unsaved_edits_even_if_invalid(suite_directory, run_main):
    run_main("versions", "save", "s.yaml")
    original_tree = snapshot_tree(suite_directory)
    (suite_directory / "s.yaml").write_bytes(b"cases: [\xff broken")
    (suite_directory / "tools.yaml").write_text("edited")
    edited_tree = snapshot_tree(suite_directory)
    assert "unsaved edits are now version 2" in run_main("versions", "restore", "s.yaml", "1")[1]
    assert snapshot_tree(suite_directory) == original_tree
    assert run_main("versions", "restore", "s.yaml", "2") == (0, "Restored s.yaml to version 2\n")
    assert snapshot_tree(suite_directory) == edited_tree
    (suite_directory / "s.yaml").unlink()
    assert (
        run_main("versions", "restore", "s.yaml", "1")[0] == 0
        and snapshot_tree(suite_directory) == original_tree
    )


def test_directory_is_restored_exactly_except_runs_and_baseline(write_files, run_main):
    suite_directory = (
        write_files({"t/task.md": "Go.", "t/verifier/test.sh": "true", "t/environment/data/x": b"\0\1"}) / "t"
    )
    (suite_directory / "verifier/test.sh").chmod(0o755)
    (suite_directory / "environment/link").symlink_to("data/x")
    run_main("versions", "save", "t")
    original_tree = snapshot_tree(suite_directory)
    (suite_directory / "environment/data").rename(suite_directory / "environment/moved")
    (suite_directory / "verifier/test.sh").chmod(0o644)
    write_files({"t/environment/data": "now a file", "t/baseline.json": "{}", "t/out/run.json": "{}"})
    edited_tree = snapshot_tree(suite_directory)
    run_main("versions", "restore", "t", "1")
    preserved_entries = {
        suite_directory / name: edited_tree[suite_directory / name]
        for name in ("baseline.json", "out", "out/run.json")
    }
    assert snapshot_tree(suite_directory) == original_tree | preserved_entries
    run_main("versions", "restore", "t", "2")
    assert snapshot_tree(suite_directory) == edited_tree


def test_restoring_corrupt_version_modifies_no_file(suite_directory, run_main):
    run_main("versions", "save", "s.yaml")
    (suite_directory / "s.yaml").write_text("edited")
    tree_before = snapshot_tree(suite_directory)
    version_path = suite_directory / ".proctor/versions/s.yaml/1.json"
    version = json.loads(version_path.read_text())
    version_path.write_text(json.dumps(version | {"files": {"../x": version["files"]["s.yaml"]}}))
    assert "must stay inside" in run_main("versions", "restore", "s.yaml", "1")[1]
    version_path.write_text(json.dumps(version))
    (suite_directory / ".proctor/objects" / version["files"]["tools.yaml"][1]).write_text("other")
    assert "missing or corrupt" in run_main("versions", "restore", "s.yaml", "1")[1]
    assert snapshot_tree(suite_directory) == tree_before


def test_run_records_matching_version_name(suite_directory, run_main, run_without_sandbox):
    run_main("versions", "save", "s.yaml", "--tag", "v1")
    run_without_sandbox(".", "--out", "saved")
    (suite_directory / "tools.yaml").write_text("tools: {t: {response: 2}}")
    run_without_sandbox(".", "--out", "edited")
    assert [Run.open(name).record.versions for name in ("saved", "edited")] == [{"s": "1 (v1)"}, {}]
