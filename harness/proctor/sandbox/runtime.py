"""The sources of the runtime that every sandbox mounts at /.proctor: the guest package and pytest."""

import shutil
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from proctor import guest
from proctor.sandbox.cache import compute_cache_key
from proctor.utils.digest import hash_tree

GUEST_DIRECTORY = Path(guest.__file__).parent
PYTEST_MODULES = ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments", "py")


def _find_module_path(module: str) -> Path:
    """Return the directory of a package, or the file of a single module."""
    spec = find_spec(module)
    assert spec and spec.origin, f"module {module} is missing, though it is installed with pytest"
    path = Path(spec.origin)
    return path.parent if spec.submodule_search_locations else path


@cache
def compute_sources_key() -> str:
    """Return a cache key that changes with the guest package and with the version of pytest."""
    pytest_version = (_find_module_path("_pytest") / "_version.py").read_bytes()
    return compute_cache_key(hash_tree(GUEST_DIRECTORY), PYTEST_MODULES, pytest_version)


def copy_sources(target: Path) -> None:
    """Fill `target` with the SOURCES directory that `guest/assemble.py` expects."""
    ignore_bytecode = shutil.ignore_patterns("__pycache__")
    shutil.copytree(GUEST_DIRECTORY, target / "guest", ignore=ignore_bytecode)
    (target / "pytest").mkdir()
    for module_path in map(_find_module_path, PYTEST_MODULES):
        for path in module_path, *module_path.parent.glob(f"{module_path.name}-*.dist-info"):
            if path.is_dir():
                shutil.copytree(path, target / "pytest" / path.name, ignore=ignore_bytecode)
            else:
                shutil.copy(path, target / "pytest")
