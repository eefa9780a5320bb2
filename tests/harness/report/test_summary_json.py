"""The JSON export."""

import json

from proctor.report.summary_json import render_summary_json
from tests.support.run_builders import CONTROL_CHARACTER_PATTERN, UNTRUSTED_STRINGS


def test_json_preserves_untrusted_strings_exactly(run_with_untrusted_strings):
    content = render_summary_json(run_with_untrusted_strings)
    assert set(json.loads(content)["agents"][0]["by_tag"]) == set(UNTRUSTED_STRINGS)
    assert not CONTROL_CHARACTER_PATTERN.search(content)
