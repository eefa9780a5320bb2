"""Paths inside a sandbox, and references to them in a prompt or a script."""

import posixpath
import re


def is_filename_in_text(path: str, text: str) -> bool:
    """Return True if `text` contains the basename of `path` as a whole filename."""
    return bool(re.search(rf"(?<![\w.-]){re.escape(posixpath.basename(path))}(?![\w-]|\.\w)", text))


def is_path_in_prompt(path: str, prompt: str, workdir: str) -> bool:
    """Return True if `prompt` contains the basename of `path` and its directory relative to `workdir`."""
    if posixpath.basename(path) not in prompt or not is_filename_in_text(path, prompt):
        return False
    return posixpath.dirname(strip_workdir(path, workdir)) in prompt


def is_verifier_path(path: str) -> bool:
    """Return True if the absolute `path` is in a directory that exists only for the verifier."""
    return f"{path}/".startswith(("/tests/", "/verifier/", "/logs/verifier/"))


def strip_workdir(path: str, workdir: str) -> str:
    """Return `path` relative to `workdir`, or unchanged if it is outside."""
    return path.removeprefix(workdir.rstrip("/") + "/")


def resolve_path(path: str, workdir: str) -> str:
    return posixpath.normpath(posixpath.join(workdir, path))
