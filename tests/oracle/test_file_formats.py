import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proctor_oracle.file_formats import reformat_text, select_reformattings

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4),
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(st.text(max_size=3), children, max_size=3)
    ),
    max_leaves=8,
)


def list_copies(path, text, prompt=""):
    """Return `text` with each allowed reformatting, and then with all of them."""
    reformattings = [reformatting for reformatting, _ in select_reformattings(path, text, prompt)]
    selections = [*([reformatting] for reformatting in reformattings), reformattings]
    return [reformat_text(path, text, selection) for selection in selections]


@pytest.mark.parametrize(
    ("path", "text", "expected_copies"),
    [
        (
            "a.json",
            '{\n "a": 1.50,\n "b": []\n}\n',
            ['{\n "b": [],\n "a": 1.50\n}\n', '{"a":1.50,"b":[]}\n', '{\n "a": 1.50,\n "b": []\n}'],
        ),
        ("a.jsonl", "[1,2]\n[3]\n", ["[1, 2]\n[3]\n", "[1,2]\n[3]"]),
        ("a.json", "{", ["{\n"]),
        ("a.csv", "a;b\n1,5;2\n", ['"a";"b"\n"1,5";"2"\n', "a;b\r\n1,5;2\r\n", "a;b\n1,5;2"]),
        ("a.txt", "7", ["7\n"]),
        ("a.txt", "\n", []),
        ("crontab", "7\n", []),
    ],
)
def test_each_reformatting_changes_one_aspect(path, text, expected_copies):
    assert list_copies(path, text)[:-1] == expected_copies


@pytest.mark.parametrize(
    ("prompt", "expected_levels"),
    [
        ("List each order.", {"keys": "error", "whitespace": "error", "final": "error"}),
        ("Sort the keys, and indent by 2.", {"final": "error"}),
        ("Use exactly this format, with a final newline.", {"keys": "advice", "whitespace": "advice"}),
        ("It must be byte-for-byte the same.", {}),
    ],
)
def test_prompt_that_specifies_the_format_excludes_reformattings(prompt, expected_levels):
    selected = select_reformattings("a.json", '{"a": 1, "b": 2}', prompt)
    assert {reformatting.description.split()[1]: level for reformatting, level in selected} == expected_levels


@settings(max_examples=50, derandomize=True, deadline=None)
@given(JSON_VALUES, st.sampled_from([None, 2]), st.booleans())
def test_reformatting_preserves_json_value(value, indent, ensure_ascii):
    for copy in list_copies("a.json", json.dumps(value, indent=indent, ensure_ascii=ensure_ascii)):
        assert json.loads(copy) == value


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.text('a ,;"\n', max_size=4), min_size=2, max_size=2), max_size=3))
def test_reformatting_preserves_csv_rows(rows):
    rows = [["id", "name"], *rows]
    output = io.StringIO()
    csv.writer(output).writerows(rows)
    for copy in list_copies("a.csv", output.getvalue()):
        assert list(csv.reader(io.StringIO(copy, newline=""))) == rows
