"""The image layer that installs a requirements.txt."""

import re
from pathlib import Path

from proctor.sandbox.base import ImageLayer

_FILE_REFERENCE_PATTERN = re.compile(
    rb"(?m)^\s*(-[rcef]|--(requirement|constraint|editable|find-links)|\.|[^\s#:]*(/|\.(whl|zip|tar|tgz)\b))|file:"
)
"""Matches a reference to another local file in a requirements file."""
_ENCODING_BYTES = b"\0\xef\xbb\xbf\xfe\xff"
"""The bytes that byte-order marks and UTF-16 add to ASCII."""
_REMOVE_SOURCES_SCRIPT = """# keep only the packages
if grep -qs '"editable": true' .site/*.dist-info/direct_url.json; then
    echo "A project's directory is deleted after installation, so list it without -e."; exit 1
fi
for f in * .[!.]* ..?*; do [ "$f" = .site ] || rm -rf "./$f"; done
mkdir -p .site; mv .site site"""


def create_packages_layer(name: str, requirements: Path) -> ImageLayer:
    """Return a layer that installs the file `requirements` under /opt/proctor/<name>.

    If the file refers to other files, its whole directory is uploaded. Those files are kept off pip's
    sys.path, and deleted afterwards because the agent's code can read a verifier's layer.
    """
    path = f"/opt/proctor/{name}"
    if not _FILE_REFERENCE_PATTERN.search(requirements.read_bytes().translate(None, _ENCODING_BYTES)):
        return ImageLayer(path, requirements, (build_pip_install_command(requirements.name),))
    install_command = f"PYTHONSAFEPATH=1 {build_pip_install_command(requirements.name, '.site')}"
    return ImageLayer(path, requirements.parent, (install_command, _REMOVE_SOURCES_SCRIPT))


def build_pip_install_command(requirements_path: str, target_directory: str = "site") -> str:
    """Return the shell command that installs `requirements_path` into `target_directory`."""
    # Before version 25, pip also applies PIP_TARGET to a project's build dependencies, and fails.
    return f"PIP_TARGET= python3 -m pip install -r {requirements_path} --target {target_directory}"
