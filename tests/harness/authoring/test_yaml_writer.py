import json
from pathlib import Path

from hypothesis import example, given, settings
from hypothesis import strategies as st

from proctor.authoring.yaml_writer import render_suite, to_yaml
from proctor.tasks.parsing.document import parse_yaml
from proctor_mocks.arguments import UntypedString

STRINGS = st.text("01.e+-ox_:#'\"{}[]$&*!|>~<=,?%@` \t\n\r\x85\xa0\u2028\u202e\ufeff\x1bn😀", max_size=6)
SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | STRINGS
)
JSON_VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(STRINGS, inner), max_leaves=8
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(JSON_VALUES)
@example(["1e3", "0o7", "007", "no", "null", "", "1.", ".5", "+.inf", "2026-01-01", {"<<": {"a": 1}}, 1e22])
@example(
    ["a\n", "a\n\n", "\n", " a\nb", "a\n \n", "a\n ", "\n\na", "a\n...\n", "x" * 200, {"k" * 2000: "\nb"}]
)
def test_values_round_trip_through_yaml(value):
    cases = [{"id": "a", "metadata": value}] * 2
    loaded = parse_yaml(render_suite(["a\nnote\x85: b"], cases), Path("x")).value
    assert json.dumps(loaded) == json.dumps({"cases": cases})


def test_untyped_url_value_is_written_as_string():
    assert to_yaml({"id": UntypedString("42")}) == "id: '42'\n"
