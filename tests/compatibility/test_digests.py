"""Task digests are stored in baselines and runs, so an unchanged task must keep its digests in every release.

An entry of `digests.json` changes only together with the files of its task.
"""

import json
from pathlib import Path

import pytest

import proctor

DIRECTORY = Path(__file__).parent
TASK_DIRECTORIES = {"examples": DIRECTORY.parents[1] / "tasks", "fixtures": DIRECTORY / "digest_fixtures"}


def compute_digests(directory):
    tasks = proctor.load(directory)
    return {task.key: {"digest": task.digest, "setup_digest": task.setup_digest} for task in tasks}


@pytest.mark.parametrize("group", TASK_DIRECTORIES)
def test_task_digests_match_golden_values(group):
    expected_digests = json.loads((DIRECTORY / "digests.json").read_text())[group]
    assert compute_digests(TASK_DIRECTORIES[group]) == expected_digests
