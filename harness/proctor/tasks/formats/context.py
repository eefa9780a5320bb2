"""The state that the loaders of all formats share: the loaded tasks, errors and referenced data files."""

import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from proctor.tasks.formats.python_tools import PythonModule
from proctor.tasks.hashing import TaskHasher
from proctor.tasks.model import Task
from proctor.tasks.parsing.document import Document, ErrorCollector, read_document
from proctor.tasks.tool_conflicts import iter_route_conflicts, iter_unmatchable_limits
from proctor.utils.digest import hash_value
from proctor_mocks.tools import Tool

DATA_FILE_SUFFIXES = (".yaml", ".yml", ".json", ".jsonl")


class LoadContext:
    """The state of one call to `load`. A loader calls `add_task` for each task, inside `with errors`."""

    def __init__(
        self, allow_env: Collection[str] = (), allow_mount: Sequence[Path] = (), skills: bool | None = None
    ) -> None:
        self.allow_env = allow_env
        """The host environment variables that a task may read."""
        self.allow_mount = allow_mount
        """The host paths that a task may mount."""
        self.skills = skills
        """The value of `--skills/--no-skills`. None selects the format's default."""
        self.search_root: Path | None = None
        """The directory being searched, as the user passed it. None if the user passed a file."""
        self.errors = ErrorCollector()
        """The errors of the file or task directory being loaded."""
        self.tasks: dict[tuple[str, str], Task] = {}
        """The loaded tasks, by normalized suite name and id."""
        self.data_files: dict[Path, Document] = {}
        """The files that tasks reference, by real path."""
        self.response_files: set[Path] = set()
        """The real paths of the files that mocks send as they are."""
        self.tools_by_openapi_source: dict[tuple[Path, str], dict[str, Tool]] = {}
        """By the specification's path and the source as JSON."""
        self.tools_by_file: dict[Path, dict[str, Tool]] = {}
        self.python_modules: dict[Path, PythonModule] = {}
        self._generated_id_counts: Counter[tuple[str, str]] = Counter()
        self._first_task_by_suite: dict[str, Task] = {}
        self._hasher = TaskHasher()

    def add_task(
        self, node: Document, apply_host_inputs: Callable[[Task], Task] | None = None, **fields: Any
    ) -> None:
        """Validate, hash and store the `Task` with `fields`, which is defined at `node`.

        `apply_host_inputs` is called after hashing, so that values from the host are not part of the digest.
        """
        task = Task(**{"source": node.path, "line": node.line, **fields, "digest": ""})
        _validate_task(task, node)
        _validate_tools(task, node)
        key = _normalize_name(task.suite), _normalize_name(task.id)
        self._raise_if_duplicate(task, key, node)
        task = task.model_copy(update=self._hasher.compute_digests(task))
        self.tasks[key] = apply_host_inputs(task) if apply_host_inputs else task

    def _raise_if_duplicate(self, task: Task, key: tuple[str, str], node: Document) -> None:
        """Raise if `task` or its suite would have the same results directory as an earlier one."""
        first_in_suite = self._first_task_by_suite.setdefault(key[0], task)
        if key in self.tasks:
            scope, other_task = "task", self.tasks[key]
        elif first_in_suite.suite != task.suite:
            scope, other_task = "suite", first_in_suite
        else:
            return
        location = f"{other_task.source}:{other_task.line}" if other_task.line else other_task.source
        raise node.build_error(
            f"duplicate id: {task.key!r} would share its {scope}'s results directory with "
            f"{other_task.key!r} at {location}; give each {scope} an id that differs by more than case"
        )

    def generate_case_id(self, suite: str, case_input: object) -> str:
        """Return an id for a case that has none. It is a hash of `case_input`, so other edits preserve it."""
        case_id = f"case-{hash_value(case_input)[:12]}"
        self._generated_id_counts[suite, case_id] += 1
        occurrence = self._generated_id_counts[suite, case_id]
        return case_id if occurrence == 1 else f"{case_id}-{occurrence}"

    def resolve_path(self, node: Document, name: str, base_directory: Path, suite_directory: Path) -> Path:
        """Return the real path of `name`, which `node` references relative to `base_directory`.

        The path must exist, inside `base_directory`, `suite_directory` or `search_root`, and not be hidden.
        """
        path = Path(os.path.realpath(base_directory / name.replace("\\", "/").replace("\0", "?")))
        allowed_roots = (root for root in (base_directory, suite_directory, self.search_root) if root)
        if not any(_is_visible_under(path, root.resolve()) for root in allowed_roots):
            problem = f"{name!r} resolves to {path}, which is hidden or outside {suite_directory.resolve()}"
            remedy = "move it there, or run a directory that contains both it and the task"
            raise node.build_error(f"{problem}; {remedy}")
        if not os.path.exists(path):
            raise node.build_error(f"{name!r} does not exist; write a path relative to {base_directory}")
        return path

    def read_python_module(
        self, node: Document, name: str, base_directory: Path, suite_directory: Path
    ) -> PythonModule:
        """Parse the Python file `name`, resolved as in `resolve_path`. Each file is parsed only once."""
        path = self.resolve_path(node, name, base_directory, suite_directory)
        if path not in self.python_modules:
            if path.name != PurePosixPath(name).name or "." in path.stem:
                raise node.build_error(f"{name!r} is a symlink or has a dot in its name; copy or rename it")
            module = PythonModule(
                path, lambda file: self.resolve_path(node, str(file), base_directory, suite_directory)
            )
            self.python_modules[path] = module
            self.data_files |= {file: Document(file, None) for file in module.real_paths}
        return self.python_modules[path]

    def read_data_file(
        self, node: Document, name: str, base_directory: Path, suite_directory: Path
    ) -> Document:
        """Parse the file `name`, resolved as in `resolve_path`. Each file is parsed only once."""
        path = self.resolve_path(node, name, base_directory, suite_directory)
        if path not in self.data_files:
            if node.value is not None and path == node.path.resolve():
                raise node.build_error(
                    f"{name!r} refers to this file itself; move the data to a separate file"
                )
            if not path.is_file() or path.suffix.lower() not in DATA_FILE_SUFFIXES:
                raise node.build_error(
                    f"{name!r} is not a .yaml, .json or .jsonl file; reference one, or write the data inline"
                )
            self.data_files[path] = read_document(path)
        return self.data_files[path]


def _validate_task(task: Task, node: Document) -> None:
    """Raise at `node` if `task` has no check, has no prompt or requires more passes than attempts."""
    if not (task.refusal or task.verifier) and (task.expected is None or task.expected.is_empty()):
        if task.source.is_dir():
            remedy = "add verifier/expected.yaml, verifier/test.sh or verifier/test_*.py"
        else:
            remedy = "add a check to `expected`, such as `answer` or `must_call`"
        raise node.build_error(f"the task {task.id!r} has no check, so any agent would pass; {remedy}")
    if not (task.refusal or task.prompt.strip() or (task.user and task.user.persona)):
        raise node.build_error(f"the task {task.id!r} has no prompt; add the agent's instructions")
    if task.expected and task.expected.needs_oracle_run:
        if not task.oracle or task.oracle.folder:
            problem = f"the task {task.id!r} has `state_matches_oracle`, which replays the oracle's calls"
            raise node.build_error(f"{problem}; list them under `oracle.calls`, or in oracle/calls.yaml")
        if task.state is None and not any(tool.changes_any_state for tool in task.all_tools.values()):
            raise node.build_error(
                f"the task {task.id!r} has no `state` to compare with the oracle's; add it"
            )
    if (task.required_passes or 0) > task.attempts:
        problem = f"`required_passes` ({task.required_passes}) exceeds `attempts` ({task.attempts})"
        raise node.build_error(f"{problem}; increase `attempts` or reduce `required_passes`")


def _validate_tools(task: Task, node: Document) -> None:
    """Raise near `node` if two tools of `task` share a route, or if a forbidden call cannot be matched."""
    for name in sorted(task.user_tools.keys() & task.tools.keys()):
        raise node.build_error(f"both the agent and the user have a tool named {name!r}; rename one")
    for call in (call for calls in task.user.calls.values() for call in calls) if task.user else ():
        if call.tool not in task.user_tools:
            raise node.build_error(f"a reply of the user calls {call.tool!r}; add it to `user.tools`")
    for name, message in iter_route_conflicts(task.tools):
        raise node.find_nearest("tools", name).build_error(message)
    if task.expected:
        for message in iter_unmatchable_limits(task.expected, task.tools):
            raise node.find_nearest("expected", "must_not_call").build_error(message)


def _normalize_name(name: str) -> str:
    """Return `name` as a case-insensitive, Unicode-normalizing file system compares it."""
    return unicodedata.normalize("NFC", name).casefold()


def _is_visible_under(path: Path, root: Path) -> bool:
    """Return True if `path` is inside `root`, and no component below `root` starts with a dot."""
    return path.is_relative_to(root) and not any(
        part.startswith(".") for part in path.relative_to(root).parts
    )
