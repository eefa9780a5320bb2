import pytest

from proctor_oracle.lint_tests import VerifierSource, lint_verifier
from tests.support.check_fixtures import GRADE_BY_STATUS, WRITE_REWARD_0, WRITE_REWARD_1


def lint_files(files, **settings):
    return [(finding.rule, finding.line) for finding in lint_verifier(VerifierSource(files, **settings))]


@pytest.mark.parametrize(
    ("source", "expected_findings"),
    [
        (f"pytest\n{GRADE_BY_STATUS}", []),
        (f"pytest 2>&1 | tee log\n# Grade it.\n{GRADE_BY_STATUS}", [("lost-status", 3)]),
        (f"pytest | tail -5 > log; RC=$?\n{WRITE_REWARD_0}", [("lost-status", 1)]),
        (f"if pytest | tee log; then {WRITE_REWARD_1}; else {WRITE_REWARD_0}; fi", [("lost-status", 1)]),
        (f"pytest | tee log && {WRITE_REWARD_1} || {WRITE_REWARD_0}", [("lost-status", 1)]),
        (f"pytest > log\ncat log\n{GRADE_BY_STATUS}", [("lost-status", 3)]),
        (f"pytest || true\n{GRADE_BY_STATUS}", [("lost-status", 2)]),
        (f"set -o pipefail\npytest | tee log\n{GRADE_BY_STATUS}", []),
        (f"pytest | tee log\nRC=${{PIPESTATUS[0]}}\n{WRITE_REWARD_0}", []),
        (f"pytest | grep -v Warning\n{GRADE_BY_STATUS}", [("lost-status", 2)]),
        (f"cat out | python3 grade.py | tee log\n{GRADE_BY_STATUS}", [("lost-status", 2)]),
        (f'out="$(pytest | tee log)"\n{GRADE_BY_STATUS}', [("lost-status", 2)]),
        (f"out=$(pytest)\n{GRADE_BY_STATUS}", []),
        (f"cat out | awk '{{exit $1 != 7}}'\n{GRADE_BY_STATUS}", []),
        (f'set -e\nRC=0; pytest || RC=$?\necho "pytest said $RC"\n{WRITE_REWARD_1}', []),
        (f"diff /app/out /app/expected.json\n{GRADE_BY_STATUS}", [("agent-fixture", 1)]),
        (f"diff /app/out /verifier/expected.json\n{GRADE_BY_STATUS}", []),
        (f"pytest | grep -q passed\n{GRADE_BY_STATUS}", []),
        (f"cat a | diff - b\n{GRADE_BY_STATUS}", []),
        (f"pytest\nif [ $? -eq 0 ]; then {WRITE_REWARD_1}; fi", [("no-reward", 2)]),
        (f"pytest && {WRITE_REWARD_1}", [("no-reward", 1)]),
        (f"pytest && {WRITE_REWARD_1} || {WRITE_REWARD_0}", []),
        (f"set -euo pipefail\npytest\n{GRADE_BY_STATUS}", [("no-reward", 2)]),
        (f"#!/bin/bash -e\ncp /app/out /logs/verifier/\n{WRITE_REWARD_1}", [("no-reward", 2)]),
        (
            f"set -e\nif pytest; then {WRITE_REWARD_1}; elif test -f x; then {WRITE_REWARD_0}; else {WRITE_REWARD_0}; fi",
            [],
        ),
        (f"set -e\nset +e\npytest\n{GRADE_BY_STATUS}", []),
        (f"set -e\nRC=0; pytest || RC=$?\n{WRITE_REWARD_1}", []),
        (f"set -e\n{WRITE_REWARD_0}\npytest\n{WRITE_REWARD_1}", []),
        *(
            (f"{guard}\npytest\n{GRADE_BY_STATUS}", [])
            for guard in (
                'if [ "$PWD" = "/" ]; then echo "no workdir"; exit 1; fi',
                "if ! command -v python3 > /dev/null; then exit 1; fi",
                'die() { echo "$1"; exit 1; }; [ -n "$HOME" ] || die "no home"',
                "cd /srv || exit 1",
                "[ -f /tests/data.csv ] || { echo missing; exit 2; }",
                "set -e; date > /tmp/log; cat /tmp/log; set +e",
                "curl http://api:8080/ http://shop.local/",
            )
        ),
        *(
            (f"{guard}\npytest\n{GRADE_BY_STATUS}", [("no-reward", 1)])
            for guard in (
                'sum=$(md5sum out); if [ "$sum" != 1 ]; then exit 1; fi',
                'if [ "$(cat out)" != 1 ]; then exit 1; fi',
                'if [ "$PWD" != / ]; then grep -q 1 out || exit 1; fi',
                'if [ "$PWD" = / ]; then echo root; fi; exit 1',
                "cd /app/build || exit 1",
                "source /app/venv/bin/activate || exit 1",
            )
        ),
        (f"[ -f out ] || exit 1\npytest\n{GRADE_BY_STATUS}", [("no-reward", 1)]),
        (f"[ -f out ] || {{ {WRITE_REWARD_0}; exit 0; }}\npytest\n{GRADE_BY_STATUS}", []),
        (f"fail() {{ {WRITE_REWARD_0}; exit; }}\n[ -f out ] || fail\n{WRITE_REWARD_1}", []),
        (f"trap '{WRITE_REWARD_0}' EXIT\nset -e\npytest", []),
        (f"pytest\ncase $? in 0) {WRITE_REWARD_1};; *) {WRITE_REWARD_0};; esac", []),
        ('R=/logs/verifier/reward.txt\npytest\necho $((!$?)) > "$R"', []),
        ("R=/logs/verifier/reward.txt\ncat $R", [("no-reward", 2)]),
        ("python3 - <<PY\nopen('/logs/verifier/reward.txt', 'w').write('1')\nPY", []),
        (f"again() {{ again; }}\nagain\n{WRITE_REWARD_1}", []),
        (f"# pip install x\necho 'pip install x'\ncurl http://localhost:80/\n{WRITE_REWARD_1}", []),
        (f"{WRITE_REWARD_0}\nX=1 pip3 install \\\n pytest\napt-get -y install x", [("verify-download", 2)]),
        (f"pytest --ctrf out.json\n{GRADE_BY_STATUS}", [("undeclared-plugin", 1)]),
        (f"pytest -p ctrf --ctrf out.json\n{GRADE_BY_STATUS}", []),
        (
            "".join(f"f{index}() {{ f{index + 1}; f{index + 1}; }}\n" for index in range(40))
            + f"f0\n{WRITE_REWARD_1}",
            [],
        ),
        ("if then fi ((", []),
        ("{ " * 3000 + "true" + "; }" * 3000, []),
    ],
)
def test_shell_script_findings_have_expected_rule_and_line(source, expected_findings):
    assert lint_files({"test.sh": source}) == expected_findings


def test_declared_or_autoloaded_plugin_is_not_reported():
    files = {"test.sh": f"pytest --ctrf out.json\n{GRADE_BY_STATUS}"}
    assert lint_files(files, plugins=["ctrf"]) == lint_files(files, plugins=None) == []


def test_reward_written_by_another_verifier_file_is_accepted():
    files = {"test.sh": "python3 /verifier/g.py", "g.py": "open('/logs/verifier/reward.txt')"}
    assert lint_files(files) == []
