"""Verifier scripts: their inputs, and how their output maps to a reward or an error."""

import pytest

from tests.support.harbor_tasks import build_reward_script
from tests.support.script_tasks import (
    ERROR,
    FAILED,
    PASSED,
    RUN_PROMPT_COMMAND,
    assert_outcomes,
    build_expected_files,
    build_mock_files,
    build_write_command,
    get_trials_by_task,
)

REWARD_PATH = "/logs/verifier/reward.txt"


@pytest.fixture
def run_verifiers(write_script_tasks, run_evaluation, any_sandbox):
    """run_verifiers(file_name, {name: source}) grades a trivial agent once per verifier source."""

    def run_verifiers(file_name, sources, **front_matter):
        suites = [
            write_script_tasks({name: "echo 1 > out"}, {f"verifier/{file_name}": source}, **front_matter)
            for name, source in sources.items()
        ]
        return get_trials_by_task(run_evaluation(suites, agent_cmd=RUN_PROMPT_COMMAND, sandbox=any_sandbox))

    return run_verifiers


def test_script_receives_agent_files_in_a_separate_sandbox(run_scripts, sandbox):
    files = build_mock_files(look={"response": 1}) | {
        "environment/kept.txt": "kept",
        "environment/old/gone.txt": "gone",
        "environment/swapped/inner.txt": "initially a directory",
        "oracle/solve.sh": "true",
        "verifier/data/key.txt": "key",
        "verifier/test.sh": f"""
            #!/bin/bash
            set -ex
            [[ $PWD = /app && $MODE = strict && $(cat kept.txt /verifier/data/key.txt) = keptkey ]]
            [[ ! -e old && -f swapped && -d empty && -x run.sh && $(cat private) = secret ]]
            [[ $(cat /tmp/declared/a /logs/artifacts/b) = ab && ! -e /tmp/undeclared && ! -e /oracle ]]
            [[ $(cat /logs/agent/answer.txt) = answered && -z $PROCTOR_URL ]]
            [[ $(tail -n +3 /proc/net/dev | cut -d: -f1 | xargs) = lo ]]
            [[ -z $(grep -l 'sleep.60[0]' /proc/[0-9]*/cmdline) ]]
            [[ $(as-agent whoami) = agent && $(echo in | as-agent cat) = in ]]
            as-agent sh -c 'exit 5' || [[ $? = 5 ]]
            as-agent touch made; [[ -f made ]]
            grep -q 'execute_tool look' /logs/trace.jsonl
            echo notes > /logs/verifier/notes.txt
            echo 1 > {REWARD_PATH}
        """,
    }
    script = """
        tool look >&2; sleep 600 &
        rm -r old swapped; touch swapped run.sh /tmp/undeclared; mkdir empty /tmp/declared; chmod +x run.sh
        echo secret > private; chmod 600 private
        printf a > /tmp/declared/a; printf b > /logs/artifacts/b
        echo answered
    """
    front_matter = {"artifacts": ["/tmp/declared"], "verifier": {"env": {"MODE": "strict"}}}
    trials = run_scripts(sandbox, {"task": script}, files, **front_matter)
    assert_outcomes(trials, PASSED)
    assert trials["task"].read_text("verifier/notes.txt") == "notes\n"
    assert "echo notes" in trials["task"].read_text("verifier/test-stdout.txt")


def test_valid_reward_file_sets_the_reward_and_invalid_one_is_an_error(run_verifiers):
    valid_scripts = {
        "one": f"printf ' 1.0\\r\\n' > {REWARD_PATH}; exit 1",
        "zero": f"echo 'the total is wrong'; echo 0 > {REWARD_PATH}",
        "part": f"echo 0.25 > {REWARD_PATH}",
        "from_windows": f"\ufeff#!/bin/bash\r\nif true; then\r\necho 1 > {REWARD_PATH}\r\nfi\r\n",
        "in_python": f"#!/usr/bin/env python3\nopen('{REWARD_PATH}', 'w').write('1')",
    }
    broken_sources = {
        "silent": "echo 'forgot the reward'",
        "empty": f": > {REWARD_PATH}",
        **{
            f"writes{text}": f"echo {text} > {REWARD_PATH}"
            for text in ("nan", "inf", "-1", "1.5", "yes", "1 1", "0_1")
        },
        "a_link": f"ln -s /app/out {REWARD_PATH}",
        "a_directory": f"mkdir {REWARD_PATH}",
        "no_tools": f"pytest /verifier; echo 0 > {REWARD_PATH}",
        "no_tests": f"PYTHONPATH=/.proctor/pytest python3 -m pytest /verifier; echo 0 > {REWARD_PATH}",
    }
    trials = run_verifiers("test.sh", valid_scripts | broken_sources)
    assert_outcomes(
        trials, ERROR, one=PASSED, zero=FAILED, part=("failed", "0.25"), from_windows=PASSED, in_python=PASSED
    )
    assert "the total is wrong" in trials["zero"].failure_reasons
    assert "forgot the reward" in trials["silent"].failure_reasons
    for name in broken_sources:
        assert trials[name].result.reward is None
        assert f"{name}/verifier/test.sh" in trials[name].failure_reasons


def test_script_can_kill_an_as_agent_process_and_exit_immediately(run_scripts, any_sandbox):
    script = f"""
        as-agent sh -c 'touch up; sleep 600' &
        until [ -f up ]; do sleep 0.05; done
        echo 1 > {REWARD_PATH}
        kill $!; sleep 0.01
    """
    files = {"verifier/test.sh": script}
    assert_outcomes(run_scripts(any_sandbox, {"task": "seq 1500 | xargs touch"}, files), PASSED)


def test_verifier_timeout_without_agent_files_is_an_error(run_verifiers):
    trials = run_verifiers(
        "test.sh", {"hangs": f"echo 1 > {REWARD_PATH}; sleep 600"}, verifier={"timeout_sec": 0.3}
    )
    assert_outcomes(trials, ERROR)
    assert "verifier.timeout_sec" in trials["hangs"].failure_reasons


def test_script_reward_applies_only_if_declarative_checks_pass(run_scripts, any_sandbox):
    files = {"verifier/test.sh": f"echo 0.5 > {REWARD_PATH}"}
    scripts = {"right": "echo done", "wrong": "echo no", "crashes": "echo done; exit 1"}
    half_reward = ("failed", "0.5")
    assert_outcomes(
        run_scripts(any_sandbox, scripts, files | build_expected_files(answer="done")),
        FAILED,
        right=half_reward,
    )
    assert_outcomes(run_scripts(any_sandbox, {"crashes": "exit 1"}, files), half_reward)


def test_pytest_verifier_provides_fixtures_and_reports_one_check_per_test(run_scripts, sandbox):
    files = build_mock_files(look={"response": {"n": 1}}, wipe={"error": "Denied"}) | {
        "verifier/conftest.py": "import pytest\n@pytest.fixture\ndef custom_fixture(): return 1",
        "verifier/shared.py": "WORD = 'café'",
        "verifier/test_all.py": """
            import pytest
            from shared import WORD

            def test_evidence(answer, trace, workdir, custom_fixture):
                assert answer == WORD
                look, wipe = trace
                assert (look.tool, look.args, look.result, look.error) == ("look", {"q": 1}, {"n": 1}, None)
                assert wipe.error["type"] == "Denied"
                assert (workdir / "shout.py").is_file()

            def test_running(run_as_agent):
                process = run_as_agent(["python3", "shout.py"], input=WORD)
                assert (process.returncode, process.stdout) == (0, "CAFÉ\\n")

            @pytest.mark.parametrize("path", ["/verifier/shared.py", "/run/verifier/agent.json"])
            def test_hidden(run_as_agent, path):
                assert open(path).read()
                assert run_as_agent(["cat", path]).returncode == 1

            def test_reward(run_as_agent):
                assert run_as_agent("echo 1 > /logs/verifier/reward.txt").returncode

            def test_hang(run_as_agent):
                run_as_agent("sleep 600", timeout=0.2)

            def test_wrong():
                assert 6 * 7 == 41

            @pytest.mark.skip
            def test_skipped(): ...
        """,
    }
    script = f"""tool look '{{"q": 1}}' >&2; tool wipe; printf café\n{build_write_command("shout.py", "print(input().upper())")}"""
    trial = run_scripts(sandbox, {"task": script}, files)["task"]
    tests = {name.partition("::")[2]: passed for name, passed in trial.checks.items() if "::" in name}
    assert (trial.outcome, len(tests)) == (FAILED, 7), trial.failure_reasons
    assert [name for name, passed in tests.items() if not passed] == ["test_hang", "test_wrong"], (
        trial.failure_reasons
    )
    assert "== 41" in trial.failure_reasons
    assert "timed out after 0.2 s" in trial.failure_reasons


def test_defective_tests_are_errors_and_missing_agent_output_is_a_failure(run_verifiers):
    passing_test = "def test_valid(): pass\n"
    broken_sources = {
        "no_test": "def check(): pass",
        "all_skipped": "import pytest\ndef test_a(): pytest.skip()",
        "bad_syntax": "def test_a(:",
        "bad_import": "import not_installed\n" + passing_test,
        "bad_fixture": passing_test + "def test_b(anwser): pass",
        "stops_early": passing_test + "def test_b(): import os; os._exit(0)",
    }
    missing_output_sources = {
        "read_on_import": "open('/app/report.json')\n" + passing_test,
        "checked_on_import": "import os\nassert os.path.exists('/app/report.json')\n" + passing_test,
        "teardown": "import pytest\n@pytest.fixture(autouse=True)\ndef after():\n yield\n assert 0\n"
        + passing_test,
    }
    trials = run_verifiers("test_it.py", broken_sources | missing_output_sources)
    assert_outcomes(trials, ERROR, **dict.fromkeys(missing_output_sources, FAILED))
    for name in broken_sources:
        assert f"{name}/verifier" in trials[name].failure_reasons


def test_agent_change_that_breaks_the_verifier_gets_zero_reward(run_harbor_tasks):
    verifier_script = "set -e; mkdir -p /var/scratch\n" + build_reward_script("false")
    result = run_harbor_tasks({"stops": "touch /var/scratch"}, verifier_script)["stops"]
    assert result.reward == 0
    assert "because of the agent's work" in result.why[0]
