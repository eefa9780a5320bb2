"""Static analysis of a verifier script: which packages, paths and virtual environments it may use."""

import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class ScriptAnalysis:
    source: str
    """The script without its comments and line continuations."""
    apt_packages: set[str]
    """The packages that it installs with apt."""
    python_path: set[str]
    """The directories that may be on its PYTHONPATH."""
    venv_directories: set[str]
    """The directories in which it may create a virtual environment."""
    library_directories: set[str]
    """The directories on its LD_LIBRARY_PATH."""
    program_directories: set[str]
    """The directories that it adds to PATH, and the `bin` of each virtual environment that it uses."""
    loaded_paths: set[str]
    """The files that it sources, and the pyvenv.cfg of each of `program_directories`."""
    words: set[str]
    installed_names: set[str]
    """The packages and programs that it installs in any way."""

    def may_run(self, program: str) -> bool:
        return program in self.words

    def may_download_with(self, program: str) -> bool:
        """Return True if the script runs `program` on a URL, or to install something."""
        return bool(re.search(rf"\b{re.escape(program)}\d* [^;&|\n]*(://|install)", self.source))

    def may_install(self, program: str) -> bool:
        """Return True if the script may provide `program` itself. uv uses any Python that is on PATH."""
        if re.fullmatch(r"python[\d.]*", program) and "uv" in self.installed_names:
            return True
        return program in self.installed_names


def analyze_script(script: str, env: Mapping[str, str], workdir: str) -> ScriptAnalysis:
    """Analyze the shell source `script`, which starts in `workdir` with the variables in `env`."""
    source = re.sub(r"(?m)^\s*#.*|\\\n", " ", script)
    unquoted_source = re.sub("[\"']", "", source)
    working_directories = [workdir, *re.findall(r"\bcd (/[\w./-]*)", unquoted_source)]
    words = set(re.findall(r"[\w./+-]+", unquoted_source))
    expanded_source = re.sub(r"(~|\$HOME|\${HOME})(?=/)", lambda _: env.get("HOME", "/root"), unquoted_source)
    program_directories = _resolve_paths(_find_program_directories(expanded_source), working_directories)
    sourced_paths = re.findall(
        r"(?m)(?:^|[;&|({]|\b(?:then|else|do) )[ \t]*(?:source|\.) +([\w./+-]+)", expanded_source
    )
    return ScriptAnalysis(
        source=source,
        apt_packages=set(_find_arguments(r"\bapt(?:-get)? [^;&|\n]*install", unquoted_source)),
        python_path=_resolve_paths(_find_python_path(unquoted_source, env), working_directories),
        venv_directories=_resolve_paths(_find_venv_paths(unquoted_source), working_directories),
        library_directories=_resolve_paths(
            env.get("LD_LIBRARY_PATH", "").replace(":", " ").split(), [workdir]
        ),
        program_directories=program_directories,
        loaded_paths=_resolve_paths(sourced_paths, working_directories)
        | _resolve_paths(["../pyvenv.cfg"], list(program_directories)),
        words=words,
        installed_names=_find_installed_names(unquoted_source, words),
    )


def _find_installed_names(source: str, words: set[str]) -> set[str]:
    requirements = _find_arguments(r"\b(?:install|add)\b", source)
    names = {re.split(r"[=<>~\[@]", requirement)[0] for requirement in requirements}
    if any(name.startswith("python3-") for name in names):
        names |= {"python3", "pip3", *(name.removeprefix("python3-") for name in names)}
    return names | {"uv", "uvx"} if words & {"uv", "uvx"} else names


def _find_arguments(command_pattern: str, source: str) -> list[str]:
    """Return the arguments that follow each match of the regular expression `command_pattern`."""
    return " ".join(re.findall(rf"{command_pattern}([^;&|>\n]*)", source)).split()


def _find_python_path(source: str, env: Mapping[str, str]) -> list[str]:
    values = re.findall(r"PYTHONPATH=([^\s;]*)", source) + env.get("PYTHONPATH", "").split()
    if not values:
        return []
    # A variable or a command substitution is assumed to expand to the working directory.
    return re.sub(r"\$[({]?[\w-]*[)}]?", ".", ":".join(values)).split(":")


def _find_program_directories(source: str) -> list[str]:
    entries = ":".join(re.findall(r"\bPATH=([^\s;]*)", source)).split(":")
    entries += re.findall(r"(?<![\w./$})-])([\w./-]*bin)/(?:activate|python[\d.]*|pytest)\b", source)
    return [entry for entry in entries if entry and "$" not in entry]


def _find_venv_paths(source: str) -> list[str]:
    paths = [path for path in _find_arguments(r"(?:-m|\buv) venv\b", source) if path != "."]
    if re.search(r"\buv (init|venv)\b", source):
        paths.append(".venv")
    return paths


def _resolve_paths(paths: Iterable[str], directories: list[str]) -> set[str]:
    """Resolve each of `paths` against each of `directories`."""
    return {
        posixpath.normpath(posixpath.join(directory, path)) for path in paths for directory in directories
    }
