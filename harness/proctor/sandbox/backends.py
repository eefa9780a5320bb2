"""Selects the sandbox backend for a run."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from proctor.errors import UsageError
from proctor.options import Options
from proctor.sandbox.base import Backend


def select_backend(
    options: Options, hidden_directories: Iterable[Path], log: Callable[[str], None]
) -> Backend | None:
    """Return the backend that `options.sandbox` names or, for `auto`, the first that is available.

    None means no sandbox. Sandboxes must not expose `hidden_directories`.
    """
    install_env = {name: os.environ[name] for name in options.allow_env if name in os.environ}
    if options.image and options.sandbox not in ("auto", "docker"):
        raise UsageError(f"--image needs --sandbox docker, but --sandbox is {options.sandbox}")
    if options.sandbox in ("auto", "docker"):
        from proctor.sandbox.docker.backend import DockerBackend

        try:
            return DockerBackend(options.image, install_env, log, options.allow_host)
        except UsageError as error:
            if options.sandbox == "docker" or options.image:
                raise
            log(f"Not using Docker: {error}.")
    if options.sandbox in ("auto", "bubblewrap"):
        from proctor.sandbox.bubblewrap import BubblewrapBackend

        try:
            return BubblewrapBackend(hidden_directories, install_env, log)
        except UsageError as error:
            if options.sandbox == "bubblewrap":
                raise
            log(f"Not using bubblewrap: {error}.")
    return None
