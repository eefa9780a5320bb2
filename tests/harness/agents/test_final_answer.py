"""Which replies of a user are closing remarks."""

import pytest

from proctor.agents.final_answer import is_closing_remark


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Thanks!", True),
        ("No, that's all. Have a nice day!", True),
        ("Perfect \u2014 thank you, that is exactly what I needed for my report.", True),
        ("Danke. [END]", True),
        ("No.", False),
        ("Great.", False),
        ("Yes, thanks.", False),
        ("Thanks. The blue one.", False),
        ("Thanks, I need help with order 5.", False),
        ("Thanks, but that is not good.", False),
        ("Thanks, that didn't help.", False),
        ("Thanks. Is that all?", False),
    ],
)
def test_closing_remark_has_only_thanks_or_a_goodbye(reply, expected):
    assert is_closing_remark(reply) == expected
