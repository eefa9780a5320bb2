"""Finds the features of a Dockerfile that an older builder would reject or silently ignore."""

import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

CLASSIC_FLAGS = {"run": set(), "copy": {"--from", "--chown"}, "add": {"--chown"}}
"""The flags that the classic builder supports, for each instruction to which BuildKit adds others."""
_DIRECTIVE_PATTERN = re.compile(r"#\s*(syntax|escape|check)\s*=\s*(\S+)\s*", re.IGNORECASE)
_STANDARD_FRONTEND_PATTERN = re.compile(r"(.*/)?docker/dockerfile(-upstream)?([:@].*)?")
_HEREDOC_PATTERN = re.compile(r"""(?<!\S)\d*<<-?\s*["'\\]?([^\s"'<]+)""")
_GIT_URL_PATTERN = re.compile(r"(git@|git://|ssh://).+|https?://.+\.git(#.*)?")
_PLATFORM_ARGUMENT_PATTERN = re.compile(r"\b(TARGET|BUILD)(PLATFORM|OS|ARCH|VARIANT)\b(?!=)")


class BuildKitFeature(NamedTuple):
    location: str
    """`path:line`, or only a path."""
    description: str
    needs_newer_frontend: bool = False
    """Whether the frontend that is built into Docker 20.10's BuildKit would misread the feature too."""


def find_buildkit_features(dockerfile: Path) -> Iterator[BuildKitFeature]:
    """Yield each feature of `dockerfile` that the classic builder does not implement."""
    lines = dockerfile.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    directive_matches = takewhile(bool, map(_DIRECTIVE_PATTERN.fullmatch, lines))
    directives = {match[1].lower(): match[2] for match in directive_matches if match}
    frontend = directives.get("syntax")
    if frontend and not _STANDARD_FRONTEND_PATTERN.fullmatch(frontend):
        yield BuildKitFeature(f"{dockerfile}:1", f"the frontend `{frontend}`")
    ignore_file = dockerfile.with_name(f"{dockerfile.name}.dockerignore")
    if ignore_file.exists():
        yield BuildKitFeature(str(ignore_file), "an ignore file for one Dockerfile")

    last_line_numbers = {line.strip(): number for number, line in enumerate(lines, start=1)}
    for line_number, instruction in _iter_instructions(lines, directives.get("escape", "\\")):
        location = f"{dockerfile}:{line_number}"
        keyword, *words = re.sub(r"(?i)^\s*onbuild\s+(?=\S)", "", instruction).split()
        keyword = keyword.lower()
        if keyword in ("arg", "from") and (match := _PLATFORM_ARGUMENT_PATTERN.search(instruction)):
            yield BuildKitFeature(location, f"the automatic argument {match[0]}")
        if keyword not in CLASSIC_FLAGS:
            continue
        for word in takewhile(lambda word: word.startswith("--"), words):
            if (flag := word.partition("=")[0]) not in CLASSIC_FLAGS[keyword]:
                yield BuildKitFeature(location, f"`{keyword.upper()} {flag}`")
        # An older builder downloads the repository's web page instead of cloning it.
        if keyword == "add" and any(_GIT_URL_PATTERN.fullmatch(word.strip('[]",')) for word in words):
            yield BuildKitFeature(location, "`ADD` of a Git repository", needs_newer_frontend=not frontend)
        # Without a terminator on a line of its own, `<<` is a shift or belongs to a quoted script.
        terminators = _HEREDOC_PATTERN.findall(instruction)
        if any(last_line_numbers.get(terminator, 0) > line_number for terminator in terminators):
            yield BuildKitFeature(location, "a heredoc", needs_newer_frontend=not frontend)


def _iter_instructions(lines: list[str], escape_character: str) -> Iterator[tuple[int, str]]:
    """Yield each instruction, with its continuation lines joined, and the number of its last line."""
    parts: list[str] = []
    for line_number, line in enumerate(map(str.rstrip, lines), start=1):
        if not line or line.lstrip().startswith("#"):
            continue
        parts.append(line.removesuffix(escape_character))
        if not line.endswith(escape_character):
            yield line_number, "".join(parts)
            parts = []
