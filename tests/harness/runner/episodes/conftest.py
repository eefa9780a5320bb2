import pytest

from proctor.runner.episodes.resources import registry


@pytest.fixture(autouse=True)
def close_episode_resources():
    """Give each test its own providers and budget."""
    yield
    registry.close_resources()
