"""Lint rules for a verifier directory and its Python tests."""

import ast
import posixpath
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from proctor_oracle.findings import Finding
from proctor_oracle.lint_shell import (
    DOWNLOAD_COMMAND,
    check_plugin_declared,
    lint_shell_script,
    report_downloads,
)
from proctor_oracle.paths import is_filename_in_text, is_verifier_path

MAX_TEST_FUNCTIONS = 10
MAX_TEST_CASES = 25
MIN_DUPLICATE_TESTS = 3
MAX_LISTED_LINES = 5
MAX_PATH_CHARS = 300

_PLUGIN_BY_MARK = {
    "asyncio": "asyncio",
    "timeout": "timeout",
    "flaky": "rerunfailures",
    "dependency": "dependency",
}
_PLUGIN_BY_FIXTURE = {"mocker": "pytest_mock", "benchmark": "benchmark", "httpx_mock": "pytest_httpx"}
_NON_AGENT_DIRECTORY = re.compile(r"/(verifier|tests|logs|tmp|usr|etc|dev|proc|bin|opt)/")
_REFERENCE_DATA_PATH = re.compile(r"(?i)(?<![a-z])(expected|ground.?truth|golden|fixtures?)(?![a-z])")
_ANSWER_NAME = re.compile(r"(?i)(?<![a-z])(answers?|expected|truth|golden|oracle)(?![a-z])")
_TEST_SUPPORT_FILENAME = re.compile(r"conftest|fixture|expected|^test_")
_ABSOLUTE_FILE_PATH = re.compile(r"/[\w./-]+\.\w+")
_COMMAND_OR_URL_FUNCTION = re.compile(
    r"^subprocess\.|^os\.system$|(?P<url>^(requests|httpx)\.get$|url(open|retrieve)$)"
)
_FILE_IMPORT_FUNCTION = re.compile(r"\b(spec_from_file_location|SourceFileLoader|run_path)$")
_MOVE_REMEDY = "move it to the verifier directory"

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class VerifierSource:
    """A verifier's source files, and the parts of its task that the lint rules need."""

    files: Mapping[str, str]
    """The contents of the shell and Python files, by relative path."""
    prompt: str = ""
    workdir: str = "/app"
    input_listing: str = ""
    """A string that contains the names of the agent's initial files."""
    artifact_paths: Sequence[str] = ("/app",)
    """The files and directories that are saved for review."""
    plugins: Collection[str] | None = ()
    """The declared pytest plugins, or None if all installed plugins are loaded."""


def lint_verifier(verifier: VerifierSource) -> Iterator[Finding]:
    """Lint test.sh and the Python tests. Each finding's `file` is a key of `verifier.files`."""
    if "test.sh" in verifier.files:
        for finding in _lint_test_sh(verifier):
            yield replace(finding, file="test.sh")
    all_tests: list[tuple[str, FunctionNode]] = []
    for filename in _select_test_files(verifier):
        tests, findings = _lint_test_file(verifier.files[filename], verifier)
        all_tests += [(filename, test) for test in tests]
        for finding in findings:
            yield replace(finding, file=filename)
    case_count = sum(_count_test_cases(test) for _, test in all_tests)
    if len(all_tests) > MAX_TEST_FUNCTIONS or case_count > MAX_TEST_CASES:
        problem = (
            f"{len(all_tests)} test functions generate {case_count} cases;"
            f" the recommended maximum is {MAX_TEST_FUNCTIONS} functions and {MAX_TEST_CASES} cases"
        )
        remedy = "check in one test that an output exists, parses and is correct; keep only typical cases"
        filename, first_test = all_tests[0]
        yield Finding("too-many-tests", "advice", problem, remedy, file=filename, line=first_test.lineno)


def _lint_test_sh(verifier: VerifierSource) -> Iterator[Finding]:
    source = verifier.files["test.sh"]
    delegates_reward = any(
        re.search(r"reward\.(txt|json)", content)
        for name, content in verifier.files.items()
        if name != "test.sh"
    )
    yield from lint_shell_script(
        source, verifier.plugins, verifier.workdir, delegates_reward=delegates_reward
    )
    yield from _check_compared_files(source, verifier)


def _select_test_files(verifier: VerifierSource) -> list[str]:
    """Return each conftest.py and the test files that test.sh names, or all of them if it names none."""
    filenames = [
        name for name in verifier.files if re.fullmatch(r"(.*/)?(test_.*|.*_test|conftest)\.py", name)
    ]
    named_files = [name for name in filenames if is_filename_in_text(name, verifier.files.get("test.sh", ""))]
    if not named_files:
        return filenames
    return [name for name in filenames if name in named_files or name.endswith("conftest.py")]


def _lint_test_file(source: str, verifier: VerifierSource) -> tuple[list[FunctionNode], list[Finding]]:
    """Return the test functions in the Python `source`, and its findings."""
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = sorted(ast.walk(ast.parse(source)), key=lambda node: getattr(node, "lineno", 0))
        tests = [node for node in nodes if isinstance(node, FunctionNode) and node.name.startswith("test")]
        return tests, [
            *_check_duplicate_tests(tests),
            *_check_assertion_messages(nodes),
            *_check_plugin_uses(nodes, tests, verifier),
            *_check_file_paths(nodes, verifier),
            *_check_imports(nodes, verifier),
            *_check_agent_imports(nodes, verifier),
            *_check_downloads(nodes),
        ]
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        # This is only advice, because the image may have a newer Python than the host.
        problem = f"the file does not parse: {error}"
        line = getattr(error, "lineno", 0) or 1
        return [], [Finding("broken-test", "advice", problem, "fix the syntax, and lint again", line=line)]


def _count_test_cases(test: FunctionNode) -> int:
    case_count = 1
    for decorator in test.decorator_list:
        match decorator:
            case ast.Call(ast.Attribute(attr="parametrize"), [_, ast.List(rows) | ast.Tuple(rows), *_]):
                case_count *= len(rows)
    return case_count


def _check_duplicate_tests(tests: list[FunctionNode]) -> Iterator[Finding]:
    tests_by_structure = defaultdict(list)
    for test in tests:
        if not test.decorator_list:
            statements = test.body[1:] if ast.get_docstring(test) else test.body
            tests_by_structure[_compute_structure_key(statements)].append(test)
    for duplicates in tests_by_structure.values():
        if len(duplicates) >= MIN_DUPLICATE_TESTS:
            first, second, *others = duplicates
            problem = f"{first.name}, {second.name} and {len(others)} more differ only in their values"
            remedy = "merge them into one function with @pytest.mark.parametrize"
            yield Finding("copied-tests", "advice", problem, remedy, line=first.lineno)


def _compute_structure_key(statements: Sequence[ast.AST]) -> tuple[Any, ...]:
    """Return a key that is equal for code that differs only in its constants."""
    nodes = (node for statement in statements for node in ast.walk(statement))
    return tuple((type(node), getattr(node, "id", None), getattr(node, "attr", None)) for node in nodes)


def _check_assertion_messages(nodes: list[ast.AST]) -> Iterator[Finding]:
    lines = [node.lineno for node in nodes if isinstance(node, ast.Assert) and node.msg is None]
    if not lines:
        return
    first_line, *other_lines = lines
    problem = "this assertion has no message"
    if other_lines:
        listed_lines = ", ".join(map(str, other_lines[:MAX_LISTED_LINES]))
        if len(other_lines) > MAX_LISTED_LINES:
            listed_lines += ", ..."
        problem += f", nor have {len(other_lines)} more (lines {listed_lines})"
    remedy = 'describe the failure: assert actual == expected, f"total: got {actual}, expected {expected}"'
    yield Finding("bare-assert", "advice", problem, remedy, line=first_line, cause="assert")


def _check_plugin_uses(
    nodes: list[ast.AST], tests: list[FunctionNode], verifier: VerifierSource
) -> Iterator[Finding]:
    """Report the first mark or fixture of each pytest plugin that is not loaded."""
    if verifier.plugins is None:
        return
    first_use_by_plugin: dict[str, tuple[str, int]] = {}
    for node in nodes:
        match node:
            case ast.Attribute(ast.Attribute(attr="mark"), mark) if mark in _PLUGIN_BY_MARK:
                first_use_by_plugin.setdefault(_PLUGIN_BY_MARK[mark], (f"the mark {mark}", node.lineno))
    all_source = "\n".join(verifier.files.values())
    for test in tests:
        for parameter in test.args.args:
            name = parameter.arg
            # The verifier may define a fixture or a parametrized argument of the same name.
            if name in _PLUGIN_BY_FIXTURE and not re.search(rf"def {name}\b|[\"',]{name}[\"',]", all_source):
                first_use_by_plugin.setdefault(
                    _PLUGIN_BY_FIXTURE[name], (f"the fixture {name}", parameter.lineno)
                )
    loaded_plugins = [*verifier.plugins, *re.findall(r"(?:-p |pytest_plugins *=).*", all_source)]
    for plugin, (feature, line) in first_use_by_plugin.items():
        yield from check_plugin_declared(plugin, feature, loaded_plugins, line)


def _check_downloads(nodes: list[ast.AST]) -> Iterator[Finding]:
    """Report the first call that installs a package or requests a remote URL."""
    for node in nodes:
        if not isinstance(node, ast.Call) or not node.args:
            continue
        function_match = _COMMAND_OR_URL_FUNCTION.search(ast.unparse(node.func))
        if not function_match:
            continue
        arguments = getattr(node.args[0], "elts", node.args[:1])
        # An argument that is not a constant is most often `sys.executable`.
        command_line = " ".join(
            str(argument.value) if isinstance(argument, ast.Constant) else "python" for argument in arguments
        )
        if DOWNLOAD_COMMAND.search(f"curl {command_line}" if function_match["url"] else command_line):
            yield report_downloads([command_line], node.lineno)
            return


def _check_compared_files(shell_source: str, verifier: VerifierSource) -> Iterator[Finding]:
    """Check the operands of `diff` and `cmp`. A path that occurs twice may be one that test.sh creates."""
    for line_number, line in enumerate(shell_source.split("\n"), 1):
        comparison = re.match(r"[^#]*\b(?:diff|cmp) ([^;|&>]*)", line)
        if not comparison:
            continue
        for path in re.findall(rf"(?<![^\s\"']){_ABSOLUTE_FILE_PATH.pattern}", comparison[1]):
            if shell_source.count(path) == 1:
                yield from _check_fixture_path(path, [], line_number, verifier)


def _check_fixture_path(
    path: str, variable_names: list[str], line: int, verifier: VerifierSource
) -> Iterator[Finding]:
    """Report `path`, the value of `variable_names`, if it is reference data that the agent can access."""
    # Names count only for inputs, because EXPECTED_OUTPUT is often the path that the agent must write.
    is_answer_input = is_filename_in_text(path, verifier.input_listing) and any(
        _ANSWER_NAME.search(name) for name in (posixpath.basename(path), *variable_names)
    )
    is_reference_data = is_answer_input or _REFERENCE_DATA_PATH.search(path)
    if (
        is_reference_data
        and _is_agent_path(path, verifier)
        and not is_filename_in_text(path, verifier.prompt)
    ):
        problem = f"{path} appears to be reference data for the tests, but the agent can read and modify it"
        yield Finding("agent-fixture", "error", problem, _MOVE_REMEDY, line=line)


def _is_agent_path(path: str, verifier: VerifierSource) -> bool:
    if is_verifier_path(path):  # The workdir may be the root directory.
        return False
    return _is_within(path, [verifier.workdir]) or not _NON_AGENT_DIRECTORY.match(path)


def _check_file_paths(nodes: list[ast.AST], verifier: VerifierSource) -> Iterator[Finding]:
    """Report reference data that the agent can access, and graded outputs that are not saved."""
    line_by_path, variables = _collect_file_paths(nodes, verifier)
    unsaved_paths = []
    for path, line in line_by_path.items():
        variable_names = [name for name, value in variables.items() if value == path]
        yield from _check_fixture_path(path, variable_names, line, verifier)
        is_input = is_filename_in_text(path, verifier.input_listing)
        is_output = is_filename_in_text(path, verifier.prompt) and not is_input
        if is_output and _is_agent_path(path, verifier) and not _is_saved_for_review(path, verifier):
            unsaved_paths.append(path)
    if unsaved_paths:
        problem = f"these files are graded, but not saved for review: {', '.join(unsaved_paths)}"
        line = line_by_path[unsaved_paths[0]]
        remedy = "list each under `artifacts`"
        yield Finding("output-not-kept", "advice", problem, remedy, line=line, cause="artifacts")


def _collect_file_paths(
    nodes: list[ast.AST], verifier: VerifierSource
) -> tuple[dict[str, int], dict[str, str]]:
    """Return the first line of each absolute file path in `nodes`, and the path in each variable."""
    line_by_path: dict[str, int] = {}
    variables = {"workdir": verifier.workdir}
    concatenations = (node for node in nodes if isinstance(node, ast.JoinedStr | ast.BinOp))
    operands = {operand for node in concatenations for operand in ast.iter_child_nodes(node)}
    changes_directory = any(re.search(r"\b(cd |chdir)", source) for source in verifier.files.values())
    for node in nodes:
        path = "" if node in operands else _evaluate_path(node, variables)
        match node:
            case ast.Call(ast.Name("open"), [ast.Constant(str(filename)), *_]) if not changes_directory:
                path = posixpath.join(verifier.workdir, filename)
        if _ABSOLUTE_FILE_PATH.fullmatch(path):
            line_by_path.setdefault(path, getattr(node, "lineno", 1))
        if isinstance(node, ast.Assign) and (assigned_path := _evaluate_path(node.value, variables)):
            variables |= {target.id: assigned_path for target in node.targets if isinstance(target, ast.Name)}
    return line_by_path, variables


def _is_saved_for_review(path: str, verifier: VerifierSource) -> bool:
    """Return True if `path` is an artifact, or if the verifier may copy it."""
    if any("shutil.copy" in source and "/logs/" in source for source in verifier.files.values()):
        return True
    path_directory_or_variable = rf"{re.escape(path)}|{re.escape(posixpath.dirname(path))}(/?\s|/\S*\*)|\$"
    copy_command = rf"\b(cp|mv|tar|rsync)\b.*({path_directory_or_variable})"
    if re.search(copy_command, verifier.files.get("test.sh", "")):
        return True
    return _is_within(path, verifier.artifact_paths)


def _check_imports(nodes: list[ast.AST], verifier: VerifierSource) -> Iterator[Finding]:
    """Report test support modules that are imported from the agent's files."""
    verifier_filenames = {posixpath.basename(name) for name in verifier.files}
    uses_sys_path = any(isinstance(node, ast.Attribute) and ast.unparse(node) == "sys.path" for node in nodes)
    for module, line in _iter_imports(nodes):
        filename = module.rpartition(".")[2] + ".py"
        if not _TEST_SUPPORT_FILENAME.search(filename) or filename in verifier_filenames:
            continue
        is_input = is_filename_in_text(filename, verifier.input_listing)
        is_agent_module = is_input or (uses_sys_path and "." not in module)
        if is_agent_module and not is_filename_in_text(filename, verifier.prompt):
            problem = f"{module} is imported from the agent's files, so the agent can modify it"
            yield Finding("agent-fixture", "error", problem, _MOVE_REMEDY, line=line)


def _check_agent_imports(nodes: list[ast.AST], verifier: VerifierSource) -> Iterator[Finding]:
    """Report the first import of the agent's code into the tests' process."""
    verifier_modules = {part for name in verifier.files for part in name.removesuffix(".py").split("/")}
    agent_filenames = f"{verifier.prompt}\n{verifier.input_listing}"
    workdir = verifier.workdir.rstrip("/")
    imports = []
    for module, line in _iter_imports(nodes):
        package, basename = module.partition(".")[0], module.rpartition(".")[2]
        if package in sys.stdlib_module_names or package in verifier_modules:
            continue
        # `scipy.stats` is not the agent's stats.py.
        is_agent_file = is_filename_in_text(f"{basename}.py", agent_filenames) and (
            package in (basename, workdir[1:]) or f"{package}/" in agent_filenames
        )
        if is_agent_file and not _TEST_SUPPORT_FILENAME.search(f"{basename}.py"):
            imports.append((line, module))
    agent_scripts = [
        path
        for path in _collect_file_paths(nodes, verifier)[0]
        if path.endswith(".py") and _is_agent_path(path, verifier)
    ]
    for node in nodes if agent_scripts else ():
        if isinstance(node, ast.Call) and _FILE_IMPORT_FUNCTION.search(ast.unparse(node.func)):
            imports.append((node.lineno, "a module"))
    if imports:
        line, module = min(imports)
        problem = (
            f"the test imports {module} from the agent's files, so that code can read and alter the tests"
        )
        remedy = "use the fixture `import_as_agent`, which runs the module in another process as another user"
        yield Finding("agent-import", "advice", problem, remedy, line=line, cause="import")


def _iter_imports(nodes: list[ast.AST]) -> Iterator[tuple[str, int]]:
    """Yield the name and line of each module that `nodes` import by an absolute name."""
    for node in nodes:
        match node:
            case ast.Import(aliases):
                yield from ((alias.name, node.lineno) for alias in aliases)
            case ast.ImportFrom(str(module), level=0) | ast.Call(
                ast.Attribute(attr="import_module" | "importorskip")
                | ast.Name("import_module" | "__import__"),
                [ast.Constant(str(module)), *_],
            ):
                yield module, node.lineno


def _evaluate_path(node: ast.AST, variables: Mapping[str, str]) -> str:
    """Return the path that `node` builds from literals and `variables`, as in `Path("/app") / "out.json"`.

    Return "" for any other expression.
    """
    operands: Sequence[ast.AST] = ()
    match node:
        case ast.Constant(str(string)):
            return string if len(string) < MAX_PATH_CHARS else ""
        case ast.Name(name) | ast.FormattedValue(ast.Name(name)):
            return variables.get(name, "")
        case ast.JoinedStr():
            operands = node.values
        case ast.BinOp(left, ast.Div() | ast.Add(), right):
            operands = left, right
        case ast.Call(
            ast.Name("Path") | ast.Attribute(attr="Path") | ast.Attribute(ast.Attribute(attr="path"), "join")
        ):
            operands = node.args
    segments = [_evaluate_path(operand, variables) for operand in operands]
    if not segments or not all(segments) or sum(map(len, segments)) > MAX_PATH_CHARS:
        return ""
    is_concatenation = isinstance(node, ast.JoinedStr) or isinstance(getattr(node, "op", None), ast.Add)
    return "".join(segments) if is_concatenation else posixpath.join(*segments)


def _is_within(path: str, roots: Sequence[str]) -> bool:
    return any(f"{path}/".startswith(root.rstrip("/") + "/") for root in roots)
