from tests.harness.runner.episodes.conftest import close_episode_resources  # noqa: F401 - an autouse fixture
