"""Fixtures that keep the images and layers of a test out of the shared caches."""

import os
import shutil
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import pytest
from docker import from_env
from docker.errors import APIError

from proctor.sandbox.cache import get_cache_directory


@pytest.fixture
def isolated_cache(monkeypatch):
    """An empty cache directory. It is outside tmp_path, which bubblewrap cannot enter when run by root."""
    with tempfile.TemporaryDirectory() as cache_directory:
        os.chmod(cache_directory, 0o755)
        monkeypatch.setenv("PROCTOR_CACHE", cache_directory)
        yield Path(cache_directory)


@pytest.fixture
def schedule_image_removal():
    """schedule_image_removal(trial, base_image_id) removes the trial's image after the test.

    With `base_image_id`, the image's ancestors are removed too, down to but excluding that image.
    """
    scheduled_images = {}

    def schedule_image_removal(trial, base_image_id=None):
        scheduled_images[trial.result.image] = (trial.result.sandbox, base_image_id)

    yield schedule_image_removal
    for image_id, (backend_name, base_image_id) in scheduled_images.items():
        if backend_name == "bubblewrap":
            shutil.rmtree(get_cache_directory() / image_id)
        else:
            _remove_docker_image(image_id, base_image_id)


def _remove_docker_image(image_id, base_image_id):
    with closing(from_env()) as client, suppress(APIError):
        while image_id and image_id != base_image_id:
            inspection = client.api.inspect_image(image_id)
            client.api.remove_image(image_id)
            image_id = inspection["Parent"] if base_image_id else None
