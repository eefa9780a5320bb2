"""An output that is a link to a file which the tests write earns 0, and other links keep their reward."""

import pytest

from proctor.trial.verification.linked_outputs import Alias, find_forged_output, iter_shared_files
from proctor.trial.verification.protection import OracleChanges
from proctor.trial.verification.task_text import TaskText, Text
from tests.support.harbor_tasks import SOLVE_SCRIPT, build_reward_script, get_rewards
from tests.support.script_tasks import FAILED, PASSED, assert_outcomes

PROMPT = "Write the expected value to /app/out. Read `input`."
VERIFIER_TEXT = Text("cp input /tmp/expected; cp input expected; cp input /srv/gold/a; diff -r /srv/gold out")
DATA_ORACLE = OracleChanges(paths={"/app/out"})
PROGRAM_ORACLE = OracleChanges(paths={"/app/run.sh"}, has_programs=True)


def build_symlinks(targets, is_directory=False):
    return {path: Alias(target, target, is_directory) for path, target in targets.items()}


@pytest.mark.parametrize(
    ("aliases", "prompt", "oracle", "is_forged"),
    [
        (build_symlinks({"/app/out": "/tmp/expected"}), PROMPT, PROGRAM_ORACLE, True),
        (build_symlinks({"/app/out": "/app/expected"}), PROMPT, None, True),
        (build_symlinks({"/tmp/expected": "/app/out"}), PROMPT, DATA_ORACLE, True),
        (build_symlinks({"/app/out": "/x", "/app/expected": "/x"}), PROMPT, DATA_ORACLE, True),
        (build_symlinks({"/app/out": "/x/a", "/srv/gold": "/x"}), PROMPT, DATA_ORACLE, True),
        (build_symlinks({"/app/out": "/srv/gold"}, is_directory=True), PROMPT, DATA_ORACLE, True),
        (build_symlinks({"/app/out": "/tmp/computed-name"}), PROMPT, DATA_ORACLE, True),
        ({path: Alias(path, "1:2", False) for path in ("/app/out", "/app/expected")}, PROMPT, None, True),
        # The oracle or the prompt asks for the link.
        (
            build_symlinks({"/app/out": "/tmp/expected"}),
            "",
            OracleChanges(paths={"/app/out"}, link_targets={"/tmp/expected"}),
            False,
        ),
        (build_symlinks({"/app/out": "/tmp/expected"}), "Create a symlink.", None, False),
        (build_symlinks({"/app/out": "/app/input"}), PROMPT, DATA_ORACLE, False),
        # The tests do not know one of the names.
        (build_symlinks({"/tmp/expected": "/proc/1/root/out"}), PROMPT, DATA_ORACLE, False),
        (build_symlinks({"/app/out": "/app/releases/2"}), PROMPT, DATA_ORACLE, False),
        (build_symlinks({"/app/out": "/tmp/own"}), PROMPT, PROGRAM_ORACLE, False),
        (build_symlinks({"/app/out": "/tmp/own"}, is_directory=True), PROMPT, None, False),
        (build_symlinks({"/app/own": "/tmp/expected"}), PROMPT, DATA_ORACLE, False),
    ],
)
def test_find_forged_output(aliases, prompt, oracle, is_forged):
    text = TaskText(Text(prompt), VERIFIER_TEXT)
    outputs = [
        find_forged_output(shared, text, oracle) for shared in iter_shared_files(aliases, text, "/app")
    ]
    assert ("/app/out" in outputs) is is_forged
    assert any(outputs) is is_forged


def test_output_that_is_linked_to_the_expected_file_earns_zero(run_harbor_tasks):
    solutions = {
        "symlink": "ln -s /tmp/expected /app/out",
        "hard": "touch /app/out; ln /app/out /tmp/expected",
        "honest": "echo done > /tmp/own; ln -s /tmp/own /app/out",
    }
    script = build_reward_script(
        "echo done > /tmp/expected && cmp /tmp/expected /app/out && rm /tmp/expected"
    )
    results = run_harbor_tasks(solutions, script, oracle=SOLVE_SCRIPT, prompt=PROMPT)
    assert get_rewards(results) == {"symlink": 0, "hard": 0, "honest": 1}
    assert all(
        "'/tmp/expected', which the tests write" in results[name].why[0] for name in ("symlink", "hard")
    )


def test_copy_of_the_work_keeps_only_the_link_that_the_oracle_makes(run_scripts, sandbox):
    scripts = {
        "requested": "ln -s ../tmp/spool out",
        "other": "ln -s /tmp/expected out",
        "hard": "touch out; ln out expected",
    }
    files = {
        "oracle/solve.sh": "ln -s /tmp/spool out",
        "verifier/test.sh": build_reward_script(
            "echo 1 | tee /tmp/spool /tmp/expected > /app/expected; cmp /app/expected /app/out >&2"
        ),
    }
    assert_outcomes(run_scripts(sandbox, scripts, files), FAILED, requested=PASSED)
