"""The collector's threshold is restored, and finished episodes do not depend on the collector."""

import gc

import pytest

import proctor
from proctor.utils.garbage_collection import (
    ALLOCATION_THRESHOLD,
    freeze_allocations,
    raised_collection_threshold,
)
from tests.support.episode_tasks import REFUND_SUITE


@pytest.fixture(autouse=True)
def restore_thresholds():
    thresholds = gc.get_threshold()
    yield
    gc.set_threshold(*thresholds)


@pytest.mark.parametrize(("original", "expected"), [(700, ALLOCATION_THRESHOLD), (0, 0), (10**6, 10**6)])
def test_threshold_is_restored_when_the_last_block_exits(original, expected):
    gc.set_threshold(original)
    with raised_collection_threshold:
        with raised_collection_threshold:
            pass
        assert gc.get_threshold()[0] == expected
    assert gc.get_threshold()[0] == original


def test_collection_resumes_after_a_failed_block_whose_objects_are_frozen():
    try:
        with pytest.raises(ImportError), freeze_allocations():
            value = [gc.isenabled()]
            raise ImportError
        assert (value, gc.isenabled()) == ([False], True)
        assert not any(tracked is value for tracked in gc.get_objects())
    finally:
        gc.unfreeze()


def test_graded_episode_leaves_no_reference_cycle():
    expected = {"must_call_with": [{"tool": "refund", "args": {"id": "a"}}], "nothing_else_changed": True}
    [task] = proctor.load(REFUND_SUITE | {"cases": [{"id": "a", "prompt": "Refund.", "expected": expected}]})

    def run_episode():
        with proctor.Episode(task) as episode:
            assert not episode.call_tool("refund", {"id": "a"}).is_error
            episode.grade("Refunded.")

    run_episode()  # Compiling the templates leaves cycles.
    gc.set_threshold(0)
    gc.collect()
    episode_count = 100
    for _ in range(episode_count):
        run_episode()
    assert gc.collect() < episode_count  # Other threads may leave a few objects.
