import pytest


@pytest.mark.parametrize(
    ("artifacts", "expected_findings"), [("[]", []), ("[log.txt]", ["output-not-kept advice"])]
)
def test_output_is_reported_only_if_other_artifacts_are_declared(
    write_files, run_lint, artifacts, expected_findings
):
    files = {
        "t/task.md": f"---\nartifacts: {artifacts}\n---\nWrite /app/out.csv.",
        "t/verifier/test_output.py": "def test_output():\n    assert open('/app/out.csv').read(), 'empty'\n",
    }
    assert run_lint(write_files(files) / "t") == expected_findings
