import pytest

import proctor

SUITE = """
state: {orders: {"1": {status: open, total: 5}}}
cases:
  - id: pay
    matrix:
      amount: [1.10, 30]
      who: [{id: ana, order: "1"}]
    prompt: Pay ${{ amount }} to ${{ who.id }}.
    state_overlay: {orders: {"${{ who.order }}": {total: "${{ amount }}"}}}
    expected: {answer: "${{ amount }}"}
"""


def load_suite(tmp_path, text):
    (tmp_path / "suite.yaml").write_text(text)
    return proctor.load(tmp_path / "suite.yaml")


def test_each_combination_is_a_task_with_typed_values(tmp_path):
    first, second = load_suite(tmp_path, SUITE)
    assert (first.id, first.prompt, first.expected.answer) == ("pay-1.10-ana", "Pay 1.10 to ana.", ["1.10"])
    assert second.state == {"orders": {"1": {"status": "open", "total": 30}}}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "Pay ${{ amount }}",
            "Pay ${{ amont }}",
            r":8: `matrix` has no variable 'amont'; did you mean amount",
        ),
        ("      who:", "      extra: [1]\n      who:", ":7: the case does not use 'extra'"),
        ("[1.10, 30]", "[]", ":6: `matrix.amount` must be a list"),
        ("who.id", "who.name", ":7: this value has no key 'name'"),
        ("{answer:", "{anser:", ":10: .*anser"),
    ],
)
def test_errors_have_their_line(tmp_path, old, new, message):
    with pytest.raises(proctor.TaskFileError, match=message):
        load_suite(tmp_path, SUITE.replace(old, new))
