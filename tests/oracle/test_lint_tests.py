import pytest

from proctor_oracle.lint_tests import VerifierSource, lint_verifier
from tests.support.check_fixtures import GRADE_BY_STATUS


def lint_files(files, **settings):
    return [(finding.rule, finding.line) for finding in lint_verifier(VerifierSource(files, **settings))]


def render_tests(*bodies):
    return "".join(f"def test_{index}(x):\n    {body}\n" for index, body in enumerate(bodies))


@pytest.mark.parametrize(
    ("source", "expected_findings"),
    [
        (render_tests("assert x, 'why'"), []),
        (render_tests("pass", "assert x", "assert x.y"), [("bare-assert", 4)]),
        (
            render_tests(*(f"assert x[{index}] == {index}, 'why'" for index in range(3))),
            [("copied-tests", 1)],
        ),
        (render_tests(*(f"x.f{index}()" for index in range(10))), []),
        (render_tests(*(f"x.f{index}()" for index in range(11))), [("too-many-tests", 1)]),
        (
            f"@pytest.mark.parametrize('x', {list(range(26))})\n" + render_tests("pass"),
            [("too-many-tests", 2)],
        ),
        (
            "@pytest.mark.asyncio\nasync def test_a(mocker): pass",
            [("undeclared-plugin", line) for line in (1, 2)],
        ),
        ("RIGHT = Path('/app') / 'expected.json'", [("agent-fixture", 1)]),
        ("D = '/app'\nANSWER_FILE = f'{D}/data.csv'", [("agent-fixture", 2)]),
        ("RIGHT = '/verifier/expected.json'\nINPUT = '/app/data.csv'\nEXPECTED = '/app/out.csv'", []),
        ("OLD = '/app/baseline_solution.json'", []),
        ("sys.path.insert(0, '/app')\nfrom fixtures import rows\nimport solution", [("agent-fixture", 2)]),
        ("OUT = os.path.join('/srv', 'out.csv')", [("output-not-kept", 1)]),
        ("OUT = f'{anywhere()}/out.csv'", []),
        ("RIGHT = open('expected.json')", [("agent-fixture", 1)]),
        ("os.chdir('/verifier')\nRIGHT = open('expected.json')", []),
        ("subprocess.run([sys.executable, '-m', 'pip', 'install', 'x'])", [("verify-download", 1)]),
        ("requests.get('https://example.com/truth.json')", [("verify-download", 1)]),
        ("requests.get('http://localhost:80/')\nlinks.get('https://example.com')\nsubprocess.run(x)", []),
        ("def broken(:", [("broken-test", 1)]),
    ],
)
def test_python_file_findings_have_expected_rule_and_line(source, expected_findings):
    settings = {"prompt": "Write out.csv.", "input_listing": "data.csv baseline_solution.json"}
    assert lint_files({"test_a.py": source}, **settings) == expected_findings


def test_copied_output_and_unexecuted_test_file_are_not_reported():
    files = {
        "test_a.py": "OUT = '/srv/out.csv'",
        "test_unused.py": "assert 1",
        "test.sh": f"cp /srv/*.csv /logs/verifier/\npytest /verifier/test_a.py\n{GRADE_BY_STATUS}",
    }
    assert lint_files(files, prompt="Write out.csv.") == []


@pytest.mark.parametrize(
    ("source", "is_reported"),
    [
        ("from stats import mean", True),
        ("import os, lib.parser", True),
        ("importlib.import_module('stats')", True),
        ("spec = importlib.util.spec_from_file_location('m', '/app/stats.py')", True),
        ("import scipy.stats, json, helpers", False),
        ("runpy.run_path('/tests/helpers.py')", False),
        ("def test_mean(import_as_agent): import_as_agent('stats')", False),
    ],
)
def test_import_of_agent_code_is_reported(source, is_reported):
    prompt = "Fix stats.py, lib/parser.py, json.py and helpers.py."
    findings = lint_files({"test_a.py": source, "helpers.py": ""}, prompt=prompt)
    assert findings == ([("agent-import", 1)] if is_reported else [])


def test_verifier_file_is_not_agent_fixture_when_workdir_is_root():
    assert lint_files({"test_a.py": "GOLDEN = '/tests/golden.sql'"}, workdir="/") == []
