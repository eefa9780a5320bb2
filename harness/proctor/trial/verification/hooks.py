"""Recognizes the files that a verifier's tools load automatically, as code or as configuration."""

import posixpath
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

from proctor.trial.verification.script_analysis import ScriptAnalysis

CA_BUNDLE_PATH = "/etc/ssl/certs/ca-certificates.crt"
HOOK_VARIABLES = (
    "BASH_ENV",
    "ENV",
    "NODE_OPTIONS",
    "PYTHONSTARTUP",
    "LD_PRELOAD",
    "SSL_CERT_FILE",
    "PIP_CERT",
)
"""Variables that name a file which a program loads at startup."""

_PYTEST_CONFIG_NAMES = ("conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml")
_HOOK_PATTERNS = (
    # Python.
    r"/(site|user)customize([./].*)?$|\._pth$|/pybuilddir\.txt$|/python\d+\.zip$",
    # pytest, for tests in /tests.
    r"^/(pyproject\.toml|setup\.cfg|tox\.ini)$",
    # pytest and the installers, with their dependencies. A script installs them only if they are missing.
    r"-packages/(_?pytest\w*|pluggy|iniconfig|ctrf|pip|uv|_distutils_hack|_virtualenv)([./-]|$)",
    r"-packages/(?i:packaging|pygments|py|attr|exceptiongroup|tomli)([./]|-\d|$)",
    # The dynamic loader, the C library and OpenSSL.
    r"^/etc/(ld\.so\.preload|ld-musl-.*\.path|nsswitch\.conf)$|/libnss_.*\.so[.\d]*$",
    r"^(/usr)?/lib(64)?/(.*/)?(gconv|ossl-modules|engines-[\d.]+)/",
    r"^/(etc/ssl|usr/lib/ssl|etc/pki/tls)/openssl\.cnf$",
)
# The files that matter only if the script runs a command that matches the key.
_HOOK_PATTERNS_BY_COMMAND = {
    "apt": r"^(/etc/apt/apt\.conf|/etc/dpkg/dpkg\.cfg|/usr/lib/apt/)",
    "apt.* (update|install)": r"^/etc/apt/(sources\.list|preferences|trusted\.gpg)",
    "pip3?|uvx?": r"/(pip\.conf|uv\.toml)$",
    "https|pip3?|uvx?": f"^{re.escape(CA_BUNDLE_PATH)}$",
}
_CACHE_PATTERN = r"/(\.cache/(uv|pip)|\.local/share/uv/tools/pytest)/"
_CACHE_PATTERNS_BY_COMMAND = {
    "apt": r"^/var/lib/dpkg/info/.*\.(pre|post)(inst|rm)$",
    "apt.* (update|install)": r"^/var/cache/apt/",
    # A script that does not update relies on the agent's lists of the image's sources.
    "apt.* update": r"^/var/lib/apt/lists/",
}
# As a link, one of these would give its files paths that match no other pattern.
_HOOK_LINKS = re.compile(
    r".*/((site|dist)-packages(/[^/]*\.pth)?|lib(64)?/python[\d.]+|\.config|\.cache(/uv|/pip)?"
    r"|\.(local|cargo)(/bin|/lib|/share(/uv(/\w+)?)?)?)|/usr(/local)?/lib(64)?"
)
# Python imports these from PYTHONPATH at startup, before the import guard can check where they come from.
_STARTUP_MODULES = re.compile(
    r"(.*?)/(encodings|codecs|io|abc|site|os|stat|(posix|generic)path|importlib|types|warnings"
    r"|_(collections_abc|sitebuiltins|bootlocale|distutils_hack|virtualenv))(/__init__)?(\.pyc?|\.[^/]*so)?"
)


def is_pytest_config(path: str) -> bool:
    """Return True if pytest may load `path`. It does not look inside installed packages."""
    return path.rpartition("/")[2] in _PYTEST_CONFIG_NAMES and not re.search(r"-packages/.*/", path)


def list_startup_files(env: Mapping[str, str], workdir: str) -> set[str]:
    """Return the paths that the HOOK_VARIABLES in `env` name."""
    words = re.split(r"[\s:=]+", " ".join(env.get(name, "") for name in HOOK_VARIABLES))
    return {
        posixpath.normpath(posixpath.join(workdir, word)) for word in words if re.match(r"[^-].*[./]", word)
    }


@dataclass(frozen=True)
class HookFinder:
    script: ScriptAnalysis
    startup_files: Collection[str] = ()
    """See `list_startup_files`. It also has the pyvenv.cfg of each directory on PATH."""
    python_path: Collection[str] = ()
    """The real path of each directory on the script's PYTHONPATH."""
    ignored_prefixes: tuple[str, ...] = ()
    """Directories, with a trailing slash, that the verifier's environment keeps its tools from searching."""

    def is_hook(self, path: str, kind: str) -> bool:
        if path in self.startup_files:
            return True
        if path.startswith(self.ignored_prefixes):
            return False
        if self._hook_pattern.search(path) or is_pytest_config(path):
            return True
        if kind == "link" and _HOOK_LINKS.fullmatch(path):
            return True
        match = _STARTUP_MODULES.fullmatch(path) if self.python_path and kind != "dir" else None
        return match is not None and match[1] in self.python_path

    def is_cache(self, path: str) -> bool:
        return not path.startswith(self.ignored_prefixes) and bool(self._cache_pattern.search(path))

    @cached_property
    def _hook_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join([*_HOOK_PATTERNS, *self._select_patterns(_HOOK_PATTERNS_BY_COMMAND)]))

    @cached_property
    def _cache_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join([_CACHE_PATTERN, *self._select_patterns(_CACHE_PATTERNS_BY_COMMAND)]))

    def _select_patterns(self, patterns_by_command: Mapping[str, str]) -> list[str]:
        return [
            pattern
            for command, pattern in patterns_by_command.items()
            if re.search(rf"\b({command})\b", self.script.source)
        ]
