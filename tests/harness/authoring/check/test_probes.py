"""File mutants, mutant trials and the leak search, in real sandboxes."""

import subprocess

import pytest

from proctor.authoring.check.report import compute_exit_code
from tests.support.check_fixtures import summarize_findings

SUM_TASK = {
    "t/task.md": "Write the sum and the count of `numbers.txt` to `out.json`.",
    "t/environment/numbers.txt": "1000\n2000\n3000\n4711\n",
    "t/oracle/solve.sh": """echo '{"sum": 10711, "count": 4}' > out.json; echo scratch > notes.tmp""",
}
EXACT_JSON_CHECK = "files: [{path: out.json, json: {sum: 10711, count: 4}}]"
HAS_BOTH_VALUES = "grep -qw 10711 out.json && grep -qw 4 out.json"


def build_test_script(condition):
    return f"if {condition}; then echo 1; else echo 0; fi > /logs/verifier/reward.txt"


@pytest.mark.parametrize(
    ("verifier_files", "expected_findings", "expected_problem"),
    [
        ({"expected.yaml": EXACT_JSON_CHECK}, [], ""),
        ({"expected.yaml": "files: [out.json]"}, ["file-changed error"], "out.json emptied"),
        (
            {"expected.yaml": "files: [{path: out.json, json: {count: 4}}]"},
            ["file-changed advice"],
            "another sum",
        ),
        (
            {"expected.yaml": "files: [numbers.txt]"},
            ["idle-passes error", "file-changed error"],
            "does nothing",
        ),
        ({"test.sh": build_test_script(HAS_BOTH_VALUES)}, [], ""),
        (
            {"test.sh": build_test_script("test -s out.json")},
            ["file-changed error"],
            "containing other values",
        ),
    ],
)
def test_file_mutants_detect_weak_verifier(
    write_files, run_check, any_sandbox, verifier_files, expected_findings, expected_problem
):
    directory = write_files(
        SUM_TASK | {f"t/verifier/{name}": content for name, content in verifier_files.items()}
    )
    [report] = run_check(directory / "t", sandbox=any_sandbox)
    assert (summarize_findings(report), report.unchecked_reason) == (expected_findings, None)
    assert not expected_findings or expected_problem in report.findings[0].problem
    assert (
        not expected_findings
        or "{path: out.json, json: {$eq: {sum: 10711, count: 4}}}" in report.findings[-1].paste
    )


def test_verifier_that_writes_no_reward_on_failure_is_unsound(write_files, run_check, any_sandbox):
    test_script = f"{HAS_BOTH_VALUES} && echo 1 > /logs/verifier/reward.txt"
    [report] = run_check(
        write_files(SUM_TASK | {"t/verifier/test.sh": test_script}) / "t", sandbox=any_sandbox
    )
    assert (summarize_findings(report), report.status) == (["no-reward error", "no-zero error"], "unsound")


def test_call_mutant_trials_include_oracle_output_files(write_files, run_check, any_sandbox):
    files = {
        "t/task.md": "Close ticket 7, and write `done.txt`.",
        "t/mocks.yaml": "tools: {close: {writes: true, response: ok}}",
        "t/oracle/solve.sh": """tool close '{"id": 7}' >&2; echo finished > done.txt""",
        "t/verifier/test.sh": build_test_script(
            "grep -q finished done.txt && grep -q close /logs/calls.json"
        ),
    }
    [report] = run_check(write_files(files) / "t", sandbox=any_sandbox)
    assert summarize_findings(report) == ["argument-changed error", "extra-write error"]


def test_leak_search_reports_answer_files_but_not_inputs(write_files, run_check, any_sandbox):
    files = SUM_TASK | {
        "t/oracle/solve.sh": SUM_TASK["t/oracle/solve.sh"] + "; echo 10711",
        "t/verifier/expected.yaml": "answer: 10711\nmax_length: 200\n" + EXACT_JSON_CHECK,
        "t/verifier/numbers.txt": SUM_TASK["t/environment/numbers.txt"],
        "t/verifier/right.json": '{"sum": 10711, "count": 4}\n',
        "t/environment/.old/r.json": '{"sum": 10711, "count": 4}\n',
        "t/environment/serials.txt": "9107119\n",
    }
    [report] = run_check(write_files(files) / "t", sandbox=any_sandbox)
    assert [finding.problem for finding in report.findings] == [
        "the agent can read a copy of verifier/right.json at /app/.old/r.json",
        'the agent can read the expected answer, "10711", in /app/.old/r.json',
    ]
    assert report.status == "unsound"


def test_copy_of_oracle_output_is_reported_as_leak(write_files, run_check, any_sandbox):
    files = {
        "t/verifier/expected.yaml": EXACT_JSON_CHECK,
        "t/environment/old/r.json": '{"sum": 10711, "count": 4}\n',
    }
    [finding] = run_check(write_files(SUM_TASK | files) / "t", sandbox=any_sandbox)[0].findings
    assert (
        finding.problem == "the agent can read a copy of the expected output /app/out.json at /app/old/r.json"
    )


SUMMARY_TASK = {"t/environment/r.txt": "Ana has a budget of 4200 euros.\n"}
SUMMARY_TASK["t/verifier/expected.yaml"] = "files: [{path: out.md, text: [Ana, 4200]}]"


@pytest.mark.parametrize(
    ("prompt", "solution", "extra_files", "expected_findings"),
    [
        ("Sum the report up in out.md.", "printf 'Ana has 4200.\\nThe end.\\n' > out.md", {}, []),
        ("Copy the report to out.md.", "cp r.txt out.md", {}, []),
        ("Fill in out.md.", "echo Ana 4200 > out.md", {"answers": "Ana: 4200"}, ["leaked-answer error"]),
    ],
)
def test_output_content_in_input_is_a_leak_only_with_answer_filename(
    write_files, run_check, any_sandbox, prompt, solution, extra_files, expected_findings
):
    files = SUMMARY_TASK | {"t/task.md": prompt, "t/oracle/solve.sh": solution}
    files |= {f"t/environment/{name}": content for name, content in extra_files.items()}
    assert (
        summarize_findings(run_check(write_files(files) / "t", sandbox=any_sandbox)[0]) == expected_findings
    )


def test_shared_leak_search_reports_only_affected_case(write_json_suite, run_check, any_sandbox):
    cases = [
        {"expected": {"answer": answer}, "oracle": {"answer": answer}} for answer in ("heron", "swordfish")
    ]
    reports = run_check(
        write_json_suite(*cases, environment={"env": {"HINT": "swordfish"}}), sandbox=any_sandbox
    )
    assert [summarize_findings(report) for report in reports] == [[], ["leaked-answer error"]]


@pytest.fixture
def base_image(write_json_suite, run_evaluation, docker):
    """The default image, which is the only one that is certain to be available."""
    [result] = run_evaluation(
        write_json_suite({"expected": {"answer": "x"}}), agent_cmd="true", sandbox=docker
    ).results
    return result.image


def test_custom_image_is_searched_outside_workdir(write_files, run_check, docker, base_image):
    files = {"t/verifier/expected.yaml": EXACT_JSON_CHECK, "t/environment/key": EXACT_JSON_CHECK}
    files["t/environment/Dockerfile"] = f"FROM {base_image}\nCOPY key /usr/share/misc/key\n"
    [finding] = run_check(write_files(SUM_TASK | files) / "t", sandbox=docker)[0].findings
    assert finding.problem == "the agent can read a copy of verifier/expected.yaml at /usr/share/misc/key"


def test_task_that_cannot_run_is_unchecked(write_files, run_check):
    reports = run_check(write_files(SUM_TASK | {"t/verifier/expected.yaml": "files: [out.json]"}) / "t")
    assert (reports[0].status, compute_exit_code(reports, strict=False)) == ("unchecked", 3)


def test_harbor_output_outside_workdir_is_mutated(write_files, run_check, docker, base_image):
    files = {
        "t/task.toml": 'version = "1.0"\n[environment]\nallow_internet = false',
        "t/instruction.md": "Write the total to /srv/out/total.txt.",
        "t/environment/Dockerfile": f"FROM {base_image}\nWORKDIR /root",
        "t/solution/solve.sh": "mkdir -p /srv/out; echo 10711 > /srv/out/total.txt",
        "t/tests/test.sh": build_test_script("grep -q '[0-9]' /srv/out/total.txt"),
    }
    [report] = run_check(write_files(files) / "t", sandbox=docker)
    assert [finding.problem for finding in report.findings] == [
        "the oracle's output with /srv/out/total.txt containing other numbers earns 1"
    ]
    assert report.metadata == {
        "task": report.task.key,
        "format": "harbor",
        "user": "the image's",
        "network": "none",
    }


@pytest.mark.parametrize("is_packed", [False, True])
def test_answer_in_git_history_is_a_leak(write_files, run_check, any_sandbox, is_packed):
    files = {
        "t/task.md": "Name the bird.",
        "t/oracle/solve.sh": "echo heron",
        "t/verifier/expected.yaml": "answer: heron",
        "t/environment/notes": "".join(f"Line {index}\n" for index in range(20)),
    }
    task = write_files(files) / "t"
    script = """
        git init -q; git config user.name a; git config user.email a@a.test
        cp notes original; echo heron >> notes; git add notes; git commit -qm one
        cat original original > notes; git commit -qam two
    """
    subprocess.run(
        ["sh", "-ec", script + ("git gc -q" if is_packed else "")], cwd=task / "environment", check=True
    )
    [finding] = run_check(task, sandbox=any_sandbox)[0].findings
    assert (finding.rule, finding.level) == ("leaked-answer", "error")
    assert finding.problem.endswith("in the git history in /app/.git")
