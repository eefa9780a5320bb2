"""Runs the pytest files of a verifier that has no test.sh, with the image's pytest or else the runtime's."""

import os
import sys
from importlib.util import find_spec

if __name__ == "__main__":
    if find_spec("pytest") is None:
        if sys.version_info < (3, 11):  # noqa: UP036  # Too old for the pytest in the runtime.
            os.execv("/.proctor/bin/python3", ["python3", *sys.argv])
        sys.path.append("/.proctor/pytest")

    import pytest

    sys.exit(pytest.main(sys.argv[1:]))
