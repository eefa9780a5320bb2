"""Builds the runtime: a copy of the running Python that works in any image, with this package and pytest.

Run as `python assemble.py SOURCES TARGET`, where SOURCES contains `guest` and `pytest`. The copy
starts through its own dynamic loader, so it loads nothing from the image that it is mounted in.
"""

import compileall
import fcntl
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

STDLIB_DIRECTORY_NAME = "python{}.{}".format(*sys.version_info)
EXCLUDED_STDLIB_PATTERNS = (
    "test",
    "tests",
    "site-packages",
    "dist-packages",
    "idlelib",
    "tkinter",
    "_tkinter*",
    "turtledemo",
    "config-*",
    "*.opt-?.pyc",
    "sitecustomize.*",
    "EXTERNALLY-*",
)
PYTHON_COMMAND = (
    "/.proctor/lib/ld.so",
    *("--inhibit-cache", "--inhibit-rpath", ":/.proctor/bin/interpreter", "--library-path", "/.proctor/lib"),
    "/.proctor/bin/interpreter",
)


def build_module_command(module: str) -> list[str]:
    """Return the argv that calls `main()` of the guest module named `module` in a sandbox."""
    return [*PYTHON_COMMAND, "-ISB", "-Xutf8", "-c", f"from guest.{module} import main; main()"]


def build_shell_command(command: str) -> list[str]:
    """Return the argv that runs `command` with bash, or with /bin/sh if the image has no bash.

    `command` may be the path of a script. Its #! line, if it has one, selects the interpreter.
    """
    return ["/bin/sh", "-c", 'command -v bash >/dev/null && exec bash -c "$0"; exec /bin/sh -c "$0"', command]


def find_shared_libraries(programs: Iterable[Path]) -> dict[str, Path]:
    """Map the name of each shared library that `programs` need to its path.

    The dynamic loader's name is its absolute path.
    """
    ldd_output = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    matches = re.findall(r"^\t(?:(\S+) => )?(/.+) \(0x", ldd_output, re.MULTILINE)
    return {name or path: Path(path) for name, path in matches}


def copy_python(prefix: Path, executable_name: str) -> dict[str, Path]:
    """Copy the interpreter, its standard library and pip to `prefix`. Return their shared libraries."""
    interpreter = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
    source_stdlib = Path(sysconfig.get_path("stdlib"))
    target_stdlib = prefix / sys.platlibdir / STDLIB_DIRECTORY_NAME
    shutil.copytree(
        source_stdlib,
        target_stdlib,
        ignore=shutil.ignore_patterns(*EXCLUDED_STDLIB_PATTERNS),
        ignore_dangling_symlinks=True,
        dirs_exist_ok=True,
    )
    pip_spec = find_spec("pip")
    if pip_spec and pip_spec.origin:
        shutil.copytree(Path(pip_spec.origin).parent, target_stdlib / "pip", dirs_exist_ok=True)
    (prefix / "bin").mkdir(exist_ok=True)
    shutil.copy(interpreter, prefix / "bin" / executable_name)
    extensions = [source_stdlib / path.relative_to(target_stdlib) for path in target_stdlib.glob("*/*.so")]
    return find_shared_libraries([interpreter, *extensions])


def write_wrapper_script(path: Path, command: Iterable[str]) -> None:
    """Write an executable script at `path` that runs `command` with the script's arguments appended."""
    quoted_command = " ".join(f"'{argument}'" for argument in command)
    path.write_text(f'#!/bin/sh\nexec {quoted_command} "$@"\n')
    path.chmod(0o755)


def make_tree_readable(root: Path) -> None:
    """Make everything under `root` world-readable, preserving whether it is executable."""
    for path in root, *root.rglob("*"):
        if not path.is_symlink():
            path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)


def build_runtime(sources: Path, target: Path) -> None:
    """Fill `target` with Python, its shared libraries, the contents of `sources` and the commands."""
    (target / "lib").mkdir(exist_ok=True)
    for name, path in copy_python(target, "interpreter").items():
        if name.startswith("/"):
            _copy_dynamic_loader(path, target / "lib/ld.so")
        else:
            shutil.copy(path, target / "lib" / name)
    shutil.copytree(sources, target, dirs_exist_ok=True)
    stdlib = target / sys.platlibdir / STDLIB_DIRECTORY_NAME
    (stdlib / "guest").unlink(missing_ok=True)
    (stdlib / "guest").symlink_to("../../guest")
    site_packages = Path(site.getsitepackages([str(target)])[0])
    site_packages.mkdir(parents=True, exist_ok=True)
    (site_packages / "loader.pth").write_text("import sys; sys.executable = '/.proctor/bin/python3'\n")
    _write_commands(target / "bin")
    for directory in target / "guest", target / "pytest", stdlib:
        compileall.compile_dir(directory, quiet=2, rx=re.compile("/pip/|/lib2to3/"))
    make_tree_readable(target)


def _copy_dynamic_loader(source: Path, target: Path) -> None:
    """Copy the loader, patched to ignore the image's /etc/ld.so.preload, which an agent could write."""
    target.write_bytes(source.read_bytes().replace(b"/etc/ld.so.preload", b"/.proctor/preloads"))
    target.chmod(0o755)


def _write_commands(bin_directory: Path) -> None:
    (bin_directory / "bwrap").touch()  # The mount point for the host's bwrap.
    write_wrapper_script(bin_directory / "tool", build_module_command("tool"))
    write_wrapper_script(bin_directory / "as-agent", build_module_command("as_agent"))
    for name in "python", "python3":
        write_wrapper_script(bin_directory / name, PYTHON_COMMAND)
    write_wrapper_script(bin_directory / "pip", [*PYTHON_COMMAND, "-m", "pip"])


def main() -> None:
    sources, target = map(Path, sys.argv[1:])
    fcntl.flock(os.open(target, os.O_RDONLY), fcntl.LOCK_EX)  # Concurrent runs may share `target`.
    if not (target / "ready").exists():
        build_runtime(sources, target)
        (target / "ready").touch()


if __name__ == "__main__":
    main()
