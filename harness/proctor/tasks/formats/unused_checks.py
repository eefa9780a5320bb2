"""Rejects a file in a task directory that is written as a check, but that grading would never use."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from proctor.errors import TaskFileError
from proctor.tasks.formats.context import LoadContext
from proctor.tasks.parsing.diagnostics import build_file_error
from proctor.tasks.parsing.document import read_document
from proctor_verifier.expected import Expected

_MAX_INSPECTED_BYTES = 1 << 20
_CHECK_DIRECTORY_PATTERN = re.compile(
    r"(?i)(tests?|(verif|validat|evaluat)\w*|evals?|checks?|grad(er|ers|ing)|expected)"
)
_CHECK_FILE_STEM_PATTERN = re.compile(r"(?i)expect(s|ed|ations?)?|checks?")
_SCRIPT_SUFFIXES = (".py", ".sh", ".bash")
_DOCUMENT_SUFFIXES = (".yaml", ".yml", ".json")
_TEST_FUNCTION_PATTERN = re.compile(r"^[ \t]*(async )?def test(_\w*|[A-Z]\w*)?\(", re.MULTILINE)
_TEST_SCRIPT_NAME_PATTERN = re.compile(r"(?i)(run[-_]?)?(tests?|verif(y|ier)|checks?|grader?)")
_VERIFIER_SCRIPT_NAME_PATTERN = re.compile(
    r"(?i)(run[-_]?)?(tests?|checks?|(verif|validat|evaluat)[a-z]+|eval|grader?|scorer?)([-_].*)?"
)
"""Wider than `_TEST_SCRIPT_NAME_PATTERN`, for the verifier's directory, which has no authoring tools."""
_REWARD_FILE_PATTERN = re.compile(r"/logs/verifier/reward\.")
_CHECK_KEY_PATTERN = re.compile(
    r"\b(must_\w+|call_order|call_counts|answer_match|answer_json|max_tool_calls)\b"
)
"""The keys of `Expected` that a test's data file is unlikely to have."""
_DIRECTORY_USE_PATTERN = re.compile(
    r"(?<!/logs)/verifier(?!/[\w.-])|/verifier/\S*[*?$]|dirname|BASH_SOURCE|\$\{0|__file__"
)
"""Matches a script that may run any file in verifier/, without naming it."""


def reject_unused_checks(
    task_directory: Path,
    context: LoadContext,
    script_directory_name: str,
    *,
    has_script: bool,
    is_native: bool,
) -> None:
    """Raise at the first file in `task_directory` that is a check, and that nothing reads or runs.

    Call it after the task's YAML files are in `context.data_files`. `script_directory_name` is the directory
    of the format's verifier script. Only a task that `is_native` runs `test_*.py` files without a test.sh.
    """
    finder = _UnusedCheckFinder(task_directory, script_directory_name, has_script, is_native)
    for path in finder.paths:
        if _get_effective_name(path).suffix in _DOCUMENT_SUFFIXES:
            is_read = Path(os.path.realpath(path)) in context.data_files
            remedy = None if is_read else finder.get_document_remedy(path)
        else:
            remedy = finder.get_script_remedy(path)
        if remedy:
            raise build_file_error(path, 1, f"this file has checks that would never run; {remedy}")


class _UnusedCheckFinder:
    def __init__(
        self, directory: Path, script_directory_name: str, has_script: bool, is_native: bool
    ) -> None:
        self._directory = directory
        self._script_directory = directory / script_directory_name
        self._has_script = has_script
        self._is_native = is_native
        self._has_test_sh = (self._script_directory / "test.sh").is_file()
        self.paths = list(self._iter_paths())

    def _iter_paths(self) -> Iterator[Path]:
        """Yield the top-level files, and the files in each directory whose name suggests checks."""
        # A task that is also packaged for Harbor or BenchFlow has a second copy of its verifier script.
        is_dual_format = self._has_script and all(
            (self._directory / name).exists() for name in ("task.md", "task.toml")
        )
        real_script_directory = os.path.realpath(self._script_directory)
        for path in sorted(self._directory.iterdir()):
            if not path.is_dir():
                yield from _select_inspectable([path])
            elif path == self._script_directory:
                yield from _select_inspectable(sorted(path.rglob("*")), path)
            elif path.name == "steps":
                yield from _select_inspectable(sorted(path.glob("*/expected.y*ml")))
            elif (
                _CHECK_DIRECTORY_PATTERN.fullmatch(path.name)
                and not is_dual_format
                and os.path.realpath(path) != real_script_directory
            ):
                yield from _select_inspectable(sorted(path.rglob("*")), path)

    @cached_property
    def _script_texts(self) -> dict[Path, str]:
        """The content of each script that is uploaded with the verifier."""
        return {
            path: _read_text(path)
            for path in self.paths
            if self._has_script and path.suffix in _SCRIPT_SUFFIXES and self._is_uploaded(path)
        }

    def _is_uploaded(self, path: Path) -> bool:
        return path.is_relative_to(self._script_directory)

    def _is_referenced(self, path: Path, *, may_be_data: bool = False) -> bool:
        """Return True if another script imports `path`, or names it or a subdirectory that contains it.

        If `may_be_data`, a script may also compute the name, from the quoted stem or with a glob.
        """
        if not self._is_uploaded(path):
            return False
        names = "|".join(map(re.escape, path.relative_to(self._script_directory).parts))
        if may_be_data:
            names += rf"""|["']{re.escape(path.stem)}["']|\*{re.escape(path.suffix)}"""
        pattern = re.compile(rf"(?<![\w-])({names})(?![\w-])|\b(import|from|-m) .*\b{re.escape(path.stem)}\b")
        return any(pattern.search(text) for script, text in self._script_texts.items() if script != path)

    def get_document_remedy(self, path: Path) -> str | None:
        """Return the remedy if `path` has declarative checks that are not a script's data."""
        has_check_name = self._is_native and bool(_CHECK_FILE_STEM_PATTERN.fullmatch(path.stem))
        has_check_key = bool(_CHECK_KEY_PATTERN.search(_read_text(path)))
        has_no_reader = self._is_uploaded(path) and not self._has_script
        if not (has_check_name or has_check_key or has_no_reader):
            return None
        if self._is_referenced(path, may_be_data=not has_check_key) or self._is_in_settings(path):
            return None
        keys: set[str] = set()
        with suppress(TaskFileError):
            value = read_document(path).find_nearest("expected").value
            keys = set(value) if isinstance(value, dict) else keys
        # An expected.yaml may have a misspelled key. Any other file must consist of checks.
        is_expected_file = self._is_native and path.name.lower() in ("expected.yaml", "expected.yml")
        if not keys or not (is_expected_file or keys <= Expected.model_fields.keys()):
            return None
        return f"move its checks to {'verifier/' if self._is_native else ''}expected.yaml"

    def _is_in_settings(self, path: Path) -> bool:
        """Return True if task.md names `path`, for example as an artifact's expected file."""
        settings_path = self._directory / "task.md"
        name = path.relative_to(self._directory).as_posix()
        pattern = rf"expected[\"']?: *[\"']?(\./)?{re.escape(name)}"
        return settings_path.is_file() and bool(re.search(pattern, _read_text(settings_path)))

    def get_script_remedy(self, path: Path) -> str | None:
        """Return the remedy if `path` has tests or writes a reward, and the verifier does not run it."""
        # Another format's tests are run as they are written, and may have unused files beside them.
        if self._has_script and not self._is_native:
            return None
        text = _read_text(path)
        name = _get_effective_name(path)
        name_pattern = _VERIFIER_SCRIPT_NAME_PATTERN if self._is_uploaded(path) else _TEST_SCRIPT_NAME_PATTERN
        has_tests = name.suffix == ".py" and bool(_TEST_FUNCTION_PATTERN.search(text))
        if not (has_tests or _REWARD_FILE_PATTERN.search(text) or name_pattern.fullmatch(name.stem)):
            return None
        script_name = f"{self._script_directory.name}/test.sh"
        if not self._is_uploaded(path):
            file_name = "test_*.py" if has_tests and self._is_native else "test.sh"
            return f"move it to {self._script_directory.name}/{file_name}"
        if (
            path == self._script_directory / "test.sh"
            or path.name == "conftest.py"
            or self._is_referenced(path)
        ):
            return None
        if self._has_script and not has_tests and path.match("test_*.py"):
            return None  # pytest imports it, which runs its top-level code.
        if not (self._is_native and has_tests):
            return f"run it from {script_name}, or delete it"
        if not path.match("test_*.py"):
            is_collected = self._has_test_sh and path.match("*_test.py") and self._uses_directory()
            return None if is_collected else "rename it to test_*.py, or delete it"
        return (
            f"run it from {script_name}, or delete it"
            if self._has_test_sh and not self._uses_directory()
            else None
        )

    def _uses_directory(self) -> bool:
        """Return True if test.sh, or a script that it names, may run files without naming them."""
        test_sh_path = self._script_directory / "test.sh"
        test_sh_text = self._script_texts.get(test_sh_path, "")
        return any(
            _DIRECTORY_USE_PATTERN.search(text)
            for path, text in self._script_texts.items()
            if path == test_sh_path or (path.name in test_sh_text and not path.match("test_*.py"))
        )


def _select_inspectable(paths: Sequence[Path], root: Path | None = None) -> Iterator[Path]:
    """Yield the scripts and documents among `paths`. A document below a subdirectory of `root` is data."""
    for path in paths:
        suffix = _get_effective_name(path).suffix
        is_document = suffix in _DOCUMENT_SUFFIXES and root in (None, path.parent)
        is_hidden = any(part.startswith(".") for part in path.relative_to(root or path.parent).parts)
        if (is_document or suffix in _SCRIPT_SUFFIXES) and not is_hidden and path.is_file():
            yield path


def _get_effective_name(path: Path) -> Path:
    """Return the name of `path` in lower case, without the `.txt` that an editor may have appended."""
    return Path(path.name.lower().removesuffix(".txt"))


def _read_text(path: Path) -> str:
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(_MAX_INSPECTED_BYTES)
