"""Reformatted output files and the mutants of a multi-step task, in real sandboxes."""

from proctor.authoring.check import validator
from tests.support.harbor_tasks import build_reward_script

SOLUTION = """echo '{"sum": 10711, "count": 4}' > out.json"""


def test_only_formats_that_the_verifier_rejects_are_reported(write_files, run_check, any_sandbox):
    tasks = {
        "script": (SOLUTION, "test.sh", build_reward_script("""grep -q '"count": 4' out.json""")),
        "declared": (SOLUTION, "expected.yaml", r"""files: [{path: out.json, text: '"count": 4}'}]"""),
        # No other trial's output passes, in any format.
        "random": (
            "echo $RANDOM$RANDOM$$ | tee copy > out.txt",
            "test.sh",
            build_reward_script("[ -s copy ] && cmp copy out.txt"),
        ),
    }
    for name, (solution, filename, verifier) in tasks.items():
        files = {
            "task.md": "Write the result to out.json or out.txt.",
            "oracle/solve.sh": solution,
            f"verifier/{filename}": verifier,
        }
        directory = write_files({f"s/{name}/{path}": content for path, content in files.items()})
    declared, random, script = (
        [finding for finding in report.findings if finding.rule == "equivalent-fails"]
        for report in run_check(directory / "s", sandbox=any_sandbox)
    )
    assert random == []
    assert [(finding.level, finding.problem.splitlines()[:-1]) for finding in script] == [
        ("error", ["the oracle's output fails if out.json has other whitespace, which the prompt allows"])
    ]
    assert [finding.paste for finding in declared] == [
        "files:\n  - {path: out.json, json: {count: {$eq: 4}}}"
    ]


def test_each_step_is_mutated_while_the_oracle_runs_the_others(
    write_files, run_check, base_image, monkeypatch
):
    # The first three mutants skip each step, and remove the first step's output.
    monkeypatch.setattr(validator, "MAX_MUTANT_TRIALS", 3)
    monkeypatch.setattr(validator, "generate_trivial_mutants", lambda *_: ())
    monkeypatch.setattr(validator, "_needs_leak_search", lambda _: False)
    files = {"task.toml": "", "environment/Dockerfile": f"FROM {base_image}"}
    # The first step's test ignores its output, and the second's ignores the step's work.
    for step in ("one", "two"):
        files["task.toml"] += f'[[steps]]\nname = "{step}"\n'
        files[f"steps/{step}/instruction.md"] = f"Write {step}.dat."
        files[f"steps/{step}/solution/solve.sh"] = f"echo 711 > {step}.dat; touch {step}.lock"
        files[f"steps/{step}/tests/test.sh"] = build_reward_script("[ -e one.lock ]")
    directory = write_files({f"t/{name}": content for name, content in files.items()})
    [report] = run_check(directory / "t", sandbox="docker")
    assert [
        (finding.rule, finding.problem.splitlines()[0])
        for finding in report.findings
        if finding.level == "error"
    ] == [
        ("step-skipped", "in step two, doing nothing earns 1"),
        ("file-changed", "in step one, the oracle's output with one.dat removed earns 1"),
    ]
