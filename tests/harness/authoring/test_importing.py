import difflib
import re

import pytest

from proctor import UsageError, load
from proctor.authoring.importing import import_cases

STAGED_SUITE = """
cases:
  - id: new
    prompt: "Which\\nversion, {{ é }}?"
    expected: {answer: 1.10}
  - {id: 2, prompt: Two?, expected: {answer: two}}
"""
FLOW_CASE = "{id: old, prompt: P😀, expected: {answer: a}}"
BLOCK_CASE = "- id: old  # why\n  prompt: P😀\n  expected: {answer: a}\n"
LAYOUTS = {
    "unindented": f"# top\ncases:\n{BLOCK_CASE}# last\n",
    "more keys": f"cases:  # all\n    - {FLOW_CASE}  # one\n      # of the case\n\n# of the tags\ntags: [x]\n",
    "BOM and CRLF": f"\ufeff# top\ncases:\n{BLOCK_CASE}".replace("\n", "\r\n"),
    "CR line endings": f"# top\ncases:\n{BLOCK_CASE}# last\n".replace("\n", "\r"),
    "no final newline": f"cases:\n  - {FLOW_CASE}",
    "ends in a list": f"cases:\n{BLOCK_CASE}  tags: [a]\n",
    "ends in a block": f"cases:\n{BLOCK_CASE}  description: |\n    text\n    # text too\n\nid: s\n",
    "keeps empty lines": f"cases:\n\n{BLOCK_CASE}  description: |+\n    text\n\nid: s\n",
    "ends in null": f"cases:\n{BLOCK_CASE}  system:\nid: s\n",
    "anchors": f"---\ndefinitions: {{cases: &c {FLOW_CASE}}}\n'cases': &all\n  - *c\n...\n",
    "flow": f"cases: [\n  {FLOW_CASE},  # one\n]\nid: cases\n",
    "empty": "cases: []  # none yet\nid: s\n",
    "null": "cases:  # none yet\nid: s\n",
    "json": '{\n\t"name": "cases",\n\t"cases": [\n'
    '{"id": "old", "prompt": "\\ud83d\\ude00", "expected": {"answer": "a"}}\n]}',
    "empty json": '{"cases": []}',
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_import_only_inserts_and_is_idempotent(write_files, layout):
    name = "suite.json" if "json" in layout else "suite.yaml"
    original_source = LAYOUTS[layout]
    directory = write_files({"staged.yaml": STAGED_SUITE, name: original_source.encode()})
    assert import_cases(directory / "staged.yaml", directory / name, ()) == (["new", "2"], [])
    new_source = (directory / name).read_bytes().decode()
    remaining_characters = iter(new_source)
    assert all(character in remaining_characters for character in original_source.replace(" []", ""))
    assert len(set(re.findall(r"\r\n?|\n", new_source))) == 1
    staged_digests = [task.digest for task in load([directory / "staged.yaml"])]
    assert [task.digest for task in load([directory / name])][-2:] == staged_digests

    assert import_cases(directory / "staged.yaml", directory / name, ()) == ([], ["new", "2"])
    assert (directory / name).read_bytes().decode() == new_source
    assert sorted(path.name for path in directory.iterdir()) == ["staged.yaml", name]


def test_import_preserves_comments_symlink_and_file_mode(write_files, run_cli):
    directory = write_files({"staged.yaml": STAGED_SUITE, "real.yaml": LAYOUTS["more keys"]})
    (directory / "real.yaml").chmod(0o640)
    (directory / "suite.yaml").symlink_to("real.yaml")
    assert (
        run_cli("import", "staged.yaml", "suite.yaml", "--only", "2").stdout == "Added 1 case to suite.yaml\n"
    )
    lines = LAYOUTS["more keys"].splitlines(), (directory / "real.yaml").read_text().splitlines()
    changes = [
        change for change in difflib.SequenceMatcher(None, *lines).get_opcodes() if change[0] != "equal"
    ]
    assert changes == [("insert", 3, 3, 3, 6)]
    assert (directory / "real.yaml").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("staged", "suite", "expected_message"),
    [
        (STAGED_SUITE.replace("id: new", "id: old"), None, "staged.yaml:2: .*suite.yaml:3 has another case"),
        (STAGED_SUITE.replace("id: new", "id: OLD"), None, "staged.yaml:2: duplicate id"),
        (STAGED_SUITE.replace("answer: two", "anwser: two"), None, "staged.yaml:5: unknown key 'anwser'"),
        (STAGED_SUITE.replace("Two?", "'TODO: what was the agent asked?'"), None, "still a placeholder"),
        ("system: Be brief." + STAGED_SUITE, None, "`system` would not be imported"),
        ("cases: [a]", None, "has no id"),
        (STAGED_SUITE, f"definitions: &all\n  - {FLOW_CASE}\ncases: *all\n", "cannot append to this list"),
        (STAGED_SUITE, f"cases: &all\n  - {FLOW_CASE}\ndefinitions: *all\n", "cannot append to this list"),
        (STAGED_SUITE, f"<<:\n  cases:\n    - {FLOW_CASE}\n", "cannot append to this list"),
        (STAGED_SUITE, f"cases:\n{BLOCK_CASE}  system: |\n    No line end", "cannot append to this list"),
        (STAGED_SUITE, f"- {FLOW_CASE}", "is not a suite"),
    ],
)
def test_rejected_import_leaves_suite_unchanged(write_files, staged, suite, expected_message):
    suite = suite or LAYOUTS["unindented"]
    directory = write_files({"staged.yaml": staged, "suite.yaml": suite})
    with pytest.raises(UsageError, match=expected_message):
        import_cases(directory / "staged.yaml", directory / "suite.yaml", ())
    assert (directory / "suite.yaml").read_text() == suite
    assert len(list(directory.iterdir())) == 2
