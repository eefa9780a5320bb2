"""Detects which sandbox backends this machine has."""

import functools

import pytest

from proctor import UsageError
from proctor.sandbox.bubblewrap import BubblewrapBackend
from proctor.sandbox.docker.engine import DockerEngine


@functools.cache
def get_unavailable_reason(sandbox):
    """Return why the backend named `sandbox` cannot be used, or None if it can."""
    try:
        if sandbox == "docker":
            DockerEngine()
        else:
            BubblewrapBackend((), {})
    except UsageError as error:
        return str(error)
    return None


def require_sandbox(sandbox):
    """Return `sandbox`, or skip the test if that backend is unavailable."""
    if reason := get_unavailable_reason(sandbox):
        pytest.skip(reason)
    return sandbox
