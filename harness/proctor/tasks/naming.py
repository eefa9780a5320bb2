"""Task ids and suite names, which must be valid directory names on every operating system."""

import os
import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from proctor.utils.digest import hash_value

_UNSAFE_NAME_PATTERN = re.compile(
    r'[/\\:*?"<>|\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]|^\s|[\s.]$'
    r"|^(con|prn|aux|nul|com\d|lpt\d)(?=\.|$)",
    re.IGNORECASE,
)
_MAX_NAME_BYTES = 200


def sanitize_name(name: str) -> str:
    """Return `name` if it is a portable directory name, and otherwise a safe prefix followed by its hash."""
    if name and not _UNSAFE_NAME_PATTERN.search(name) and len(name.encode()) <= _MAX_NAME_BYTES:
        return name
    return f"{_UNSAFE_NAME_PATTERN.sub('_', name[:40]).strip('.')}-{hash_value(name)[:8]}"


def derive_suite_name(path: Path, generic_stem: str) -> str:
    """Return the stem of the suite file `path`, or its directory's name if the stem is `generic_stem`."""
    name = path.stem
    if name == generic_stem:
        name = Path(os.path.abspath(path)).parent.name or name
    return sanitize_name(name)


def _validate_identifier(identifier: str) -> str:
    if sanitize_name(identifier) != identifier:
        remedy = f"use up to {_MAX_NAME_BYTES} letters, digits, '-' and '_'"
        raise ValueError(f"{identifier!r:.60} is not a portable directory name; {remedy}")
    return identifier


Identifier = Annotated[str, AfterValidator(_validate_identifier)]
