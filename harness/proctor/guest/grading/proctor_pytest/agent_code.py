"""Tells the agent's code and files from those of the tests and of pytest."""

from __future__ import annotations

import json
import os
import sys
from functools import lru_cache
from types import FrameType
from typing import Any

RUNNER_PACKAGES = ("pytest", "_pytest", "pluggy", "unittest", "proctor_pytest")


@lru_cache(maxsize=1)
def read_agent_config() -> dict[str, Any]:
    """Return `roots`, the agent's directories, and `hidden`, the verifier's. The first has the tests."""
    with open("/run/verifier/agent.json", "rb") as file:
        return dict(json.load(file))


@lru_cache(maxsize=4096)
def is_agent_file(path: str, *, includes_packages: bool = False) -> bool:
    """Return True if the agent wrote the file at `path`, or installed it and `includes_packages` is set."""
    is_excluded = "-packages/" in path and not includes_packages
    return not is_excluded and bool(sys.modules["sitecustomize"]._is_agent_file(path))


def is_changed_input(path: str) -> bool:
    """Return True if `path` differs from the image's. The agent's processes can change it at any time."""
    return "-packages/" not in path and bool(sys.modules["sitecustomize"]._is_agent_file(path, float("inf")))


def is_runner_namespace(namespace: dict[str, Any]) -> bool:
    """Return True if `namespace` has the globals of a test runner's module, or of the main script."""
    return str(namespace.get("__name__")).partition(".")[0] in (*RUNNER_PACKAGES, "__main__")


def is_agent_namespace(namespace: dict[str, Any], *, includes_packages: bool = False) -> bool:
    """Return True if `namespace` has the globals of a module that the agent wrote.

    A conftest.py does not count: one that the agent wrote is present only if the task needs it.
    """
    path = namespace.get("__file__")
    if not isinstance(path, str) or os.path.basename(path) == "conftest.py":
        return False
    return not is_runner_namespace(namespace) and is_agent_file(path, includes_packages=includes_packages)


def find_agent_caller(frame: FrameType | None) -> str | None:
    """Return the path of the agent's module that is on the stack between `frame` and pytest, if any."""
    while frame and not is_runner_namespace(frame.f_globals):
        if is_agent_namespace(frame.f_globals):
            return str(frame.f_globals["__file__"])
        frame = frame.f_back
    return None
