"""Removes a task's environment/skills from its Docker build context."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_COPY_SKILLS_PATTERN = re.compile(
    rb"""^[ \t]* (COPY|ADD) ([ \t]+ --(?!from)\S+)* [ \t]+ (\[[ \t]*)?
    "? (\./)? skills (/[^\s"]*)? "? [ \t,]+                # A single source.
    ("[^"\n]*" [ \t]* \]? | \S+) [ \t\r]* $                # The destination.
    """,
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)


@contextmanager
def copy_context_without_skills(context: Path) -> Iterator[Path]:
    """Yield a temporary copy of `context` without skills/, or the Dockerfile lines that copy only from it."""

    def list_ignored_names(directory: str, _: list[str]) -> list[str]:
        return ["skills"] if directory == str(context) else []

    with tempfile.TemporaryDirectory(prefix="proctor-") as temp_directory:
        context_copy = Path(temp_directory, context.name)
        shutil.copytree(context, context_copy, symlinks=True, ignore=list_ignored_names)
        dockerfile_content = (context / "Dockerfile").read_bytes()
        (context_copy / "Dockerfile").write_bytes(_COPY_SKILLS_PATTERN.sub(b"", dockerfile_content))
        yield context_copy
