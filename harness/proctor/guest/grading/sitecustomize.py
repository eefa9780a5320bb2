"""Prevents the agent's files from shadowing the modules that a verifier's Python programs import.

`python -m pytest` puts the working directory first on sys.path, where a pytest.py or a json.py would
take precedence, and both Python and pytest try to import optional modules. With this finder, neither
imports the agent's files, and those shadow no module unless a test adds their directory to sys.path.
"""

import _imp
import os
import sys

# The agent's files may already be on sys.path, so this module imports from the standard library only.
STDLIB_DIRECTORY = os.path.dirname(os.__file__)
_ORIGINAL_SYS_PATH = sys.path[:]
sys.path[:] = [entry for entry in _ORIGINAL_SYS_PATH if entry.startswith(STDLIB_DIRECTORY)]
from importlib.machinery import ModuleSpec, PathFinder  # noqa: E402
from opcode import opmap  # noqa: E402

MAY_CHANGE_GLOBS = os.environ.get("PROCTOR_MAY_CHANGE", "").splitlines()
if MAY_CHANGE_GLOBS:
    from fnmatch import fnmatchcase
sys.path[:] = _ORIGINAL_SYS_PATH

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.metadata import PathDistribution
    from types import FrameType
    from typing import Any

# The ctime of each of the agent's files is between these times. The verifier's are under TRUSTED_PREFIXES.
UPLOAD_START, UPLOAD_END, *TRUSTED_PREFIXES = os.environ.get("PROCTOR_AGENT_FILES", "0:0").split(":")
RUNNER_MODULES = ("pytest", "_pytest", "pluggy", "iniconfig", "pip", "unittest", "usercustomize", "ctrf")
PROTECTED_MODULES = (*RUNNER_MODULES, "packaging", "pygments", "py", "attr", "exceptiongroup", "tomli")
IMPLICIT_PATH_ENTRIES = [entry for entry in sys.path if "-packages" not in entry]


def _is_agent_file(path: "str | None", end_time: float = float(UPLOAD_END)) -> bool:
    """Return True if `path` changed from the upload until `end_time`, and is neither verified nor exempt."""
    if not path or (not os.path.isabs(path) and not os.path.lexists(path)):
        return False
    path = os.path.abspath(path)
    while not os.path.lexists(path):  # The path is inside an archive.
        path = os.path.dirname(path)
    if path.startswith(STDLIB_DIRECTORY + "/") and "-packages" not in path:
        return False  # The host screens changes to the standard library before the upload.
    if path.startswith(tuple(TRUSTED_PREFIXES)) or any(fnmatchcase(path, glob) for glob in MAY_CHANGE_GLOBS):
        return False
    change_times = [os.lstat(path).st_ctime]
    if os.path.exists(path):
        change_times.append(os.stat(path).st_ctime)
    return any(float(UPLOAD_START) <= change_time <= end_time for change_time in change_times)


def _is_agent_module(spec: ModuleSpec) -> bool:
    """Return True if the agent added the module. An image's package that the agent edited does not count."""
    directories = [path for path in spec.submodule_search_locations or () if os.path.isdir(path)]
    if not spec.origin:
        return any(map(_is_agent_file, directories))
    if any(os.path.islink(directory) and _is_agent_file(directory) for directory in directories):
        return True
    return _is_agent_file(spec.origin) and all(
        _is_agent_file(os.path.join(directory, name))
        for directory in directories
        for name in os.listdir(directory)
        if name.endswith(".py")
    )


def _is_imported_by_runner() -> bool:
    """Return True if the importer is the interpreter, or an import statement in stdlib or a test runner."""
    frame: FrameType | None = sys._getframe(2)  # The caller of `find_spec`.
    while frame and frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    if frame is None:
        return True
    filename = frame.f_code.co_filename
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    is_stdlib = filename.startswith(("<frozen", STDLIB_DIRECTORY)) and "-packages" not in filename
    if not is_stdlib and package not in PROTECTED_MODULES:
        return False
    return frame.f_code.co_code[frame.f_lasti] == opmap["IMPORT_NAME"]


def _get_parent_directory(spec: ModuleSpec) -> str:
    """Return the directory that contains the module's file or package directory."""
    return os.path.dirname(next(iter(spec.submodule_search_locations or ()), spec.origin or ""))


def _is_explicitly_on_path(spec: ModuleSpec) -> bool:
    """Return True if an installation or a test added the module's directory to sys.path."""
    directory = _get_parent_directory(spec)
    implicit_entries = [os.path.abspath(entry) for entry in IMPLICIT_PATH_ENTRIES]
    if sys.argv[0] in ("-c", "-", "") or _is_run_as_module():
        implicit_entries.append(os.getcwd())
    current_entries = [os.path.abspath(entry) for entry in sys.path]
    return current_entries.count(directory) > implicit_entries.count(directory)


def _is_run_as_module() -> bool:
    return sys.argv[0] == "-m" or getattr(sys.modules["__main__"], "__spec__", None) is not None


def _has_agent_plugin(distribution: "PathDistribution") -> bool:
    """Return True if `distribution` has a pytest plugin that the agent declared or modified."""
    plugins = [point.value for point in distribution.entry_points if point.group == "pytest11"]
    if not plugins:
        return False
    paths = [f"{distribution._path}/entry_points.txt"]
    for plugin in plugins:
        top_level_name = plugin.partition(":")[0].partition(".")[0]
        top_level_path = str(distribution.locate_file(top_level_name))
        if os.path.lexists(top_level_path + ".py"):
            paths.append(top_level_path + ".py")
        paths += [f"{directory}/{name}" for directory, _, names in os.walk(top_level_path) for name in names]
    return any(map(_is_agent_file, paths))


def _raise_if_source_shadowed(spec: ModuleSpec) -> None:
    """Raise ImportError if an agent's file shadows a source file that pip has just reinstalled."""
    source = f"{_get_parent_directory(spec)}/{spec.name.rpartition('.')[2]}.py"
    if (
        source != spec.origin
        and os.path.isfile(source)
        and _is_agent_file(spec.origin)
        and not _is_agent_file(source)
    ):
        raise ImportError(f"the agent's {spec.origin} shadows {source}")


def _find_trusted_spec(name: str, target: "Any") -> "ModuleSpec | None":
    """Return the first module called `name` on sys.path that is not the agent's."""
    for entry in sys.path:
        spec = PathFinder.find_spec(name, [entry], target)
        if spec and spec.loader and not _is_agent_module(spec):
            return spec
    return None


class AgentLastFinder(PathFinder):
    """A PathFinder that gives the agent's modules the lowest priority, and hides its pytest plugins."""

    @classmethod
    def find_spec(cls, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        spec = PathFinder.find_spec(name, path, target)
        if path is not None:  # A submodule.
            if spec and name.partition(".")[0] in PROTECTED_MODULES:
                _raise_if_source_shadowed(spec)
            return spec
        if not spec or not _is_agent_module(spec):
            return spec
        if _is_agent_file(getattr(sys.modules["__main__"], "__file__", None)):
            return spec  # The agent's own program may import any module.
        trusted_spec = _find_trusted_spec(name, target)
        if name in RUNNER_MODULES or _is_imported_by_runner():
            return trusted_spec
        return spec if trusted_spec is None or _is_explicitly_on_path(spec) else trusted_spec

    @staticmethod
    def find_distributions(*args: "Any", **kwargs: "Any") -> "Any":
        distributions = PathFinder.find_distributions(*args, **kwargs)
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code.co_name != "load_setuptools_entrypoints":
            frame = frame.f_back
        if frame is None:  # The caller is not pluggy loading plugins.
            return distributions
        return [distribution for distribution in distributions if not _has_agent_plugin(distribution)]


def _append_agent_site() -> None:
    """Make the packages that the agent installed for its own user importable, after all others."""
    suffix = "/python{}.{}/site-packages".format(*sys.version_info)
    sys.path += [
        path for path in os.environ.get("PROCTOR_AGENT_SITE", "").split(":") if path.endswith(suffix)
    ]


def _run_installed_sitecustomize() -> None:
    """Run the sitecustomize that this module hides, if it is the image's or the task permits it."""
    spec = PathFinder.find_spec(__name__, [entry for entry in sys.path if entry.endswith("-packages")])
    if spec and spec.loader and not _is_agent_file(spec.origin):
        module = type(sys)(__name__)
        module.__file__ = spec.origin
        spec.loader.exec_module(module)


def _is_agent_virtualenv() -> bool:
    return sys.prefix != sys.base_prefix and _is_agent_file(sys.prefix + "/pyvenv.cfg")


if __name__ == "sitecustomize":
    sys.path.insert(0, "/.proctor/guest/grading")
    __import__("proctor_pytest_loader")
    del sys.path[0]

# A virtual environment that the agent created counts as the agent's own program.
if __name__ == "sitecustomize" and not _is_agent_virtualenv():
    sys.meta_path[:] = [AgentLastFinder if finder is PathFinder else finder for finder in sys.meta_path]
    _imp.check_hash_based_pycs = "always"  # Otherwise the agent's bytecode could override any source file.
    _run_installed_sitecustomize()
    _append_agent_site()
