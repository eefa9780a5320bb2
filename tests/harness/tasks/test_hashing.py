"""The inputs that do and do not affect a task's digest."""

import shutil

from proctor.tasks.loader import load
from proctor.tasks.parsing import document
from tests.support.task_files import MINIMAL_CASE, SUITE_WITH_DEFAULTS


def test_digest_ignores_path_line_endings_file_format_and_other_cases(write_file, tmp_path):
    path = write_file("s.yaml", SUITE_WITH_DEFAULTS.replace("prompt: Which", "prompt: |\n          Which"))
    digest = load([path])[0].digest
    moved_path = shutil.copy(path, write_file("a b/é.yaml", ""))
    crlf_path = write_file("w.yaml", b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    value = document.read_document(path).value
    value["cases"] = [
        MINIMAL_CASE,
        value["cases"][0] | {"tags": ["x"], "id": "b", "expected": {"answer": 1.10}},
    ]
    assert load([moved_path])[0].digest == load([crlf_path])[0].digest == digest
    assert load([write_file("j.json", value | {"thresholds": {"pass_rate": 1}})])[1].digest == digest


def test_digest_changes_with_every_setting_that_affects_result(write_file):
    overrides = [
        {},
        {"system": "x"},
        {"now": "x"},
        {"agent": {"timeout_sec": 1}},
        {"environment": {"env": {"A": "1"}}},
        {"reward": "partial"},
        {"user": {"replies": ["x"]}},
        {"allow_extra_writes": True},
        {"thresholds": {"min_efficiency_score": 1}},
        *({"state": state} for state in ({}, {"a": 1, "b": 1}, {"b": 1, "a": 1}, {"a": True, "b": 1})),
        *({"tools": {"t": tool}} for tool in ({}, {"response": None}, {"response": 1}, {"response": True})),
        *({"tools": {"t": {"rules": [{"when": {"n": number}, "error": "E"}]}}} for number in (1, 2)),
        *({"cases": [MINIMAL_CASE | {"expected": {"state": {"n": number}}}]} for number in (1, True)),
        {"cases": [MINIMAL_CASE | {"prompt": "Ho"}]},
        {"cases": [MINIMAL_CASE | {"oracle": {"answer": "x"}}]},
    ]
    digests = {
        load([write_file("s.json", {"cases": [MINIMAL_CASE]} | override)])[0].digest for override in overrides
    }
    assert len(digests) == len(overrides)
