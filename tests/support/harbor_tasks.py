"""Scripts for Harbor tasks, whose agent is root and whose verifier sees the whole file system."""

PYTEST_SCRIPT = """
    #!/bin/bash
    python3 -m pytest /tests/test_it.py -q
    [ $? -eq 0 ] && echo 1 > /logs/verifier/reward.txt || echo 0 > /logs/verifier/reward.txt
"""
OUTPUT_TEST_CODE = "def test_done():\n    assert open('/app/out').read() == 'done\\n'\n"
SOLVE_SCRIPT = "echo done > /app/out"

# Shell expressions that expand to directories of the sandbox's Python.
SITE_PACKAGES = "$(python3 -c 'import site; print(site.getsitepackages()[0])')"
STDLIB = "$(python3 -c 'import os; print(os.path.dirname(os.__file__))')"


def build_reward_script(condition):
    """Return a test.sh that writes a reward of 1 if the shell command `condition` succeeds, else 0."""
    return f"if {condition}; then echo 1; else echo 0; fi > /logs/verifier/reward.txt\n"


def get_rewards(results):
    """Return the reward of each of `results` by task name, after asserting that each has one."""
    assert {name: result.why for name, result in results.items() if result.reward is None} == {}
    return {name: result.reward for name, result in results.items()}
