import re
from pathlib import Path

from proctor_oracle.findings import RULES

REPOSITORY_ROOT = Path(__file__).parents[2]


def test_every_reported_rule_is_registered_and_documented():
    source = "".join(path.read_text() for path in (REPOSITORY_ROOT / "oracle").rglob("*.py"))
    reported_rules = set(re.findall(r'(?:Finding|Mutant)\(\s*"([\w-]+)"', source))
    assert reported_rules and reported_rules <= RULES
    manual_page = (REPOSITORY_ROOT / "docs/task-soundness.md").read_text()
    assert set(re.findall(r"(?m)^\| `([a-z]+(?:-[a-z]+)+)` \|", manual_page)) == RULES
