"""An opt-in pytest plugin that runs a test once for each task, and fails it unless its episode passes."""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

import proctor
from proctor.errors import ProctorError
from proctor.options import Options
from proctor.utils.escaping import escape_for_terminal

if TYPE_CHECKING:
    from proctor.results.schema import TrialResult

_EPISODE_KEY = pytest.StashKey["proctor.Episode"]()
_DEFAULT_SEED = 0


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "proctor(*paths, **options): run the test with an `episode` of each task in `paths`"
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Parametrize `episode` with the tasks that the test's `proctor` marker selects."""
    marker = metafunc.definition.get_closest_marker("proctor")
    if marker is None:
        return
    from proctor.runner.selection import select_tasks  # Only a session with a marked test pays for it.

    test_id = metafunc.definition.nodeid
    if "episode" not in metafunc.fixturenames or not marker.args:
        pytest.fail(
            f"{test_id}: the `proctor` marker needs task paths, and the `episode` fixture", pytrace=False
        )
    options = Options(**{"seed": _DEFAULT_SEED, **marker.kwargs})
    paths = [metafunc.config.rootpath / path for path in marker.args]
    try:
        loaded_tasks = proctor.load(
            paths, allow_env=options.allow_env, allow_mount=options.allow_mount, skills=options.skills
        )
        tasks = select_tasks(loaded_tasks, options)
    except ProctorError as error:
        raise pytest.fail.Exception(f"{test_id}: {error}", pytrace=False) from None
    metafunc.parametrize(
        "episode", [pytest.param((task, options), id=task.key) for task in tasks], indirect=True
    )


@pytest.fixture
def episode(request: pytest.FixtureRequest) -> Iterator["proctor.Episode"]:
    """An episode of one task. The test passes the agent's answer to its `grade` method."""
    if not hasattr(request, "param"):
        pytest.fail('`episode` needs a marker, such as @pytest.mark.proctor("tasks")', pytrace=False)
    with proctor.Episode(*request.param) as task_episode:
        request.node.stash[_EPISODE_KEY] = task_episode
        yield task_episode


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    """After a test's body has succeeded, fail the test unless its episode passed."""
    outcome = yield
    if task_episode := item.stash.get(_EPISODE_KEY, None):
        del item.stash[_EPISODE_KEY]
        result = task_episode.grade()  # An episode that the test graded returns the same result again.
        if result.status != "passed":
            pytest.fail(escape_for_terminal(_describe_result(result)), pytrace=False)
    return outcome


def _describe_result(result: "TrialResult") -> str:
    task_key = f"{result.suite}/{result.task}"
    if result.reward is None:
        return f"{task_key} could not be graded: {result.reason}"
    failed_checks = [f"  {check.name}: {check.detail}" for check in result.checks if not check.passed]
    return "\n".join([f"{task_key} earned {result.reward:g}", *failed_checks])
