"""Lint rules for a verifier's test.sh."""

import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from proctor_oracle.findings import Finding
from proctor_oracle.paths import is_verifier_path

MAX_FUNCTION_CALLS = 500
"""How many calls of shell functions the analysis follows."""

DOWNLOAD_COMMAND = re.compile(
    r"^(sudo )?((apt(-get)?|apk|dnf|yum|conda|npm|yarn|cargo|gem|go) (-\S+ )*(install|add|update|ci|get)\b"
    r"|(\S*python[\d.]* -m |uv )?pip3? install(?!.*--no-index)|uvx |uv (add|sync|tool)|npx |git clone"
    # A host without a dot, or in a private domain, is a service of the task.
    r"|(curl|wget) .*https?://(?!127\.|0\.0\.0\.0|[\w.-]+\.(local|localhost|internal)(?![\w.-]))[\w-]+\.)"
)
# These exit with status 0 regardless of the test results.
_ZERO_STATUS_COMMANDS = set("cat cp cut echo head ls mkdir printf sed sort tail tee true :".split())  # noqa: SIM905
_FILTER_COMMAND = re.compile(r"(tr|uniq|wc|column|ts)\b|awk (?!.*exit)|e?grep -[A-Za-z]*v")
_TEST_COMMAND = re.compile(
    r"\b(pytest|unittest|jest|vitest|bats|ctest|rspec)(\s|$)"
    r"|\b(npm|yarn|go|cargo|mvn|make|gradlew?) (run )?test\b"
    r"|^(\S*python[\d.]*|node|bash|sh) /(tests|verifier)/|^(diff|cmp|grep|test|\[\[?) "
)
_SCRIPT_RUNNER_NAME = re.compile(r"(\S*python[\d.]*|node|bash|sh|source|\.|\S*/\S+)$")
_READS_AGENT_FILE = re.compile(r'(cp|mv|cat) (-\S+ )*"?(?P<path>[\w/.][^\s"]*)')
_SETUP_COMMAND = re.compile(r"(command -v|which|type|hash|source|\.|mkdir) ")
_CONDITION_COMMAND = re.compile(r"(\[\[?|test|cd) ")
_NON_WRITING_COMMAND = re.compile(r"\s*((cat|ls|rm|test|\[\[?) [^>]*|(\w+ )?\w+=\S+\s*|echo [^>|]*)$")
_FLAG_BY_PLUGIN = {
    "ctrf": "--ctrf", "pytest_jsonreport": "--json-report", "timeout": "--timeout", "xdist": "-n",
    "pytest_cov": "--cov", "html": "--html", "rerunfailures": "--reruns", "asyncio": "--asyncio-mode",
}  # fmt: skip
_CLAUSE_TYPES = ("elif_clause", "else_clause", "case_item")
_BLOCK_TYPES = ("program", "compound_statement", "subshell", "do_group", *_CLAUSE_TYPES)


def lint_shell_script(
    source: str, declared_plugins: Collection[str] | None, workdir: str, *, delegates_reward: bool
) -> Iterator[Finding]:
    """Lint the shell script `source`.

    `declared_plugins` is None if pytest loads all installed plugins. `delegates_reward` is True if another
    file of the verifier may write the reward.
    """
    if re.match(r"#!.*(python|node|perl|ruby)", source):
        return
    root = Parser(Language(tree_sitter_bash.language())).parse(source.encode()).root_node
    commands = [node for node in _iter_nodes(root) if node.type == "command"]
    downloads = [node for node in commands if DOWNLOAD_COMMAND.search(_get_command_line(node))]
    if downloads:
        yield report_downloads(
            [_get_command_line(node) for node in downloads], _get_line_number(downloads[0])
        )
    if declared_plugins is not None:
        for command in commands:
            yield from _check_pytest_flags(command, declared_plugins)
    if not root.has_error:  # Analyzing a partial parse tree gives false positives.
        with suppress(RecursionError):
            yield from _ControlFlowAnalyzer(source, workdir, delegates_reward).analyze_script(root)


def _check_pytest_flags(command: Node, declared_plugins: Collection[str]) -> Iterator[Finding]:
    command_line = _get_command_line(command)
    if " install " in command_line:
        return
    pytest_arguments = re.split(r"[\s=]+", "".join(re.split(r"\bpytest(?:\s|$)", command_line)[1:]))
    for plugin, flag in _FLAG_BY_PLUGIN.items():
        if flag in pytest_arguments and f"-p {plugin}" not in command_line:
            yield from check_plugin_declared(plugin, flag, declared_plugins, _get_line_number(command))


def report_downloads(command_lines: Sequence[str], line: int) -> Finding:
    commands = f"`{command_lines[0][:60]}`"
    if len(command_lines) > 1:
        commands += f" and {len(command_lines) - 1} more"
    problem = f"{commands}: the reward of every trial depends on a download"
    remedy = "install it in the image, or list it in the verifier's requirements.txt"
    return Finding("verify-download", "advice", problem, remedy, line=line, cause=command_lines[0])


def check_plugin_declared(
    plugin: str, feature: str, declared_plugins: Collection[str], line: int
) -> Iterator[Finding]:
    """Yield a finding if `plugin`, which provides `feature`, is not in `declared_plugins`."""
    if not any(plugin.removeprefix("pytest_") in declared for declared in declared_plugins):
        problem = f"{feature} needs the pytest plugin {plugin}, and only declared plugins are loaded"
        remedy = f"add `verifier: {{pytest_plugins: [{plugin}]}}` to the task, and install the plugin"
        yield Finding("undeclared-plugin", "error", problem, remedy, line=line)


class _ControlFlowAnalyzer:
    """Follows each path through a script, to find missing rewards and reads of the wrong exit status.

    Each `_visit_*` method takes and returns `is_done`: whether the reward is written or the path has ended.
    `is_guarded` means that a failure does not trigger `set -e`. `redirects` apply to the node's last
    command.
    """

    def __init__(self, source: str, workdir: str, delegates_reward: bool) -> None:
        self._source = source
        self._workdir = workdir
        self._follows_setup_check = False
        """Whether a check of the verifier's setup, not of the agent's work, selects the current path."""
        self._findings: list[Finding] = []
        self._delegates_reward = delegates_reward
        self._function_call_count = 0
        self._shell_options = set("".join(re.findall(r"\A#!\S+ -(\w+)", source)))
        self._function_bodies: dict[str, Node] = {}
        self._last_command: Node | None = None
        reward_variables = re.findall(r"(\w+)=\S*reward\.(?:txt|json)", source)
        variable_patterns = [rf"\$\{{?{name}\b" for name in reward_variables]
        self._reward_reference = re.compile("|".join([r"reward\.(txt|json)", *variable_patterns]))

    def analyze_script(self, root: Node) -> list[Finding]:
        is_done = self._visit_node(root, is_done=False)
        if not is_done and not any(finding.rule == "no-reward" for finding in self._findings):
            last_statement = root.named_children[-1] if root.named_children else root
            self._report_missing_reward(last_statement, "the script can end")
        return list(dict.fromkeys(self._findings))

    def _visit_node(self, node: Node, is_done: bool, is_guarded: bool = False, redirects: str = "") -> bool:
        children = [child for child in node.named_children if child.type != "comment"]
        if node.type == "function_definition":
            self._function_bodies[_get_source(children[0])] = children[-1]
            return is_done
        if node.type == "redirected_statement" and (body := node.child_by_field_name("body")):
            redirect_nodes = children[1:]
            # The parser attaches the `|| command` that follows a here-document to its redirect.
            has_fallback = any(redirect.child_by_field_name("right") for redirect in redirect_nodes)
            all_redirects = " ".join([*map(_get_source, redirect_nodes), redirects])
            return self._visit_node(body, is_done, is_guarded or has_fallback, all_redirects)
        if node.type == "list":
            return self._visit_and_or_list(node, children, is_done, is_guarded, redirects)
        if node.type in ("if_statement", "case_statement"):
            return self._visit_branches(node, children, is_done, is_guarded) or self._is_reward_write(
                redirects
            )
        if node.type in ("for_statement", "c_style_for_statement", "while_statement"):
            return self._visit_node(children[-1], is_done, is_guarded)
        if node.type in _BLOCK_TYPES:
            for child in children:
                is_done = self._visit_node(child, is_done, is_guarded)
            return is_done or self._is_reward_write(redirects)
        return self._visit_command(node, is_done, is_guarded, redirects)

    def _visit_and_or_list(
        self, node: Node, children: list[Node], is_done: bool, is_guarded: bool, redirects: str
    ) -> bool:
        left, right = children[0], children[-1]
        is_or_list = _get_operator(node) == "||"
        is_done = self._visit_node(left, is_done, is_guarded=True)
        if self._is_reward_write(_get_source(right) + redirects):
            self._check_status_read(right)
        is_done_after_right = self._visit_node(right, is_done, is_guarded, redirects)
        if is_or_list and _get_command_name(right) in ("true", ":"):
            self._last_command = node
        self._follows_setup_check &= is_guarded
        if is_done:
            return True
        if is_or_list:  # In `A && write || write`, one of the two writes always runs.
            return is_done_after_right and self._is_reward_write(_get_source(left))
        return is_done_after_right and _get_command_name(left) in {*_ZERO_STATUS_COMMANDS, "cd"}

    def _visit_branches(self, node: Node, children: list[Node], is_done: bool, is_guarded: bool) -> bool:
        is_if_statement = node.type == "if_statement"
        clauses = [child for child in children if child.type in _CLAUSE_TYPES]
        header_nodes = node.children_by_field_name("condition") + node.children_by_field_name("value")
        conditions = [header_node for header_node in header_nodes if header_node.is_named]
        for condition in conditions:
            is_done = self._visit_node(condition, is_done, is_guarded=True)
        if is_if_statement and self._last_command and self._last_command.type == "pipeline":
            self._check_status_read(node)

        branches = [clause.named_children for clause in clauses]
        if is_if_statement:
            branches.insert(0, [child for child in children if child not in (*clauses, *conditions)])
        command_before_branches = self._last_command
        follows_setup_check = self._follows_setup_check
        branch_results = []
        for statements in branches:
            self._last_command = command_before_branches
            self._follows_setup_check = follows_setup_check
            is_branch_done = is_done
            for statement in statements:
                is_elif_condition = statement.parent != node and _is_before_then(statement)
                is_branch_done = self._visit_node(statement, is_branch_done, is_guarded or is_elif_condition)
            branch_results.append(is_branch_done)
        self._last_command = None
        self._follows_setup_check = False

        is_exhaustive = (
            not is_if_statement
            or any(clause.type == "else_clause" for clause in clauses)
            # `if [ ! -f reward.txt ]` writes the reward on exactly the path that lacks it.
            or any(self._reward_reference.search(_get_source(condition)) for condition in conditions)
        )
        return is_done or (all(branch_results) and is_exhaustive)

    def _visit_command(self, node: Node, is_done: bool, is_guarded: bool, redirects: str) -> bool:
        if node.type in ("comment", "word", "number", "extglob_pattern"):
            return is_done
        command_line = _get_command_line(node)
        name = _get_command_name(node)
        if "$?" in command_line and name != "trap" and (name != "echo" or self._is_reward_write(redirects)):
            self._check_status_read(node)
        if name == "set":
            self._update_shell_options(command_line)

        callee_names = re.findall(r"[\w-]+", command_line) if name == "trap" else [name]
        called_functions = [callee for callee in callee_names if callee in self._function_bodies]
        if not called_functions and name not in ("echo", "printf", "exit"):
            self._follows_setup_check = is_guarded and self._is_setup_check(command_line)
        for function in called_functions:
            self._function_call_count += 1
            if self._function_call_count > MAX_FUNCTION_CALLS:
                return True
            body = self._function_bodies.pop(function)  # Removed during the call, to stop recursion.
            is_done = self._visit_node(body, is_done, is_guarded or name == "trap")
            self._function_bodies[function] = body
        self._last_command = None if called_functions else node

        if is_done or self._is_reward_write(f"{_get_source(node)} {redirects}"):
            return True
        if self._delegates_reward and (_is_test_command(node) or _SCRIPT_RUNNER_NAME.match(name)):
            return True
        if name == "exit" or (name == "exec" and node.named_child_count > 1):
            # If the verifier's setup is broken, an error is the correct outcome.
            if not (name == "exit" and self._follows_setup_check):
                self._report_missing_reward(node, "the script can exit here")
            return True
        if not is_guarded and self._can_trigger_errexit(node):
            self._report_missing_reward(
                node, f"under `set -e`, a failure of `{command_line[:40]}` ends the script"
            )
        return False

    def _is_setup_check(self, command_line: str) -> bool:
        """Return True if the status of `command_line` depends on the image, and not on the agent's work."""
        command_line = command_line.removeprefix("! ")
        if DOWNLOAD_COMMAND.search(command_line) or _SETUP_COMMAND.match(command_line):
            return not re.search(rf" \"?({re.escape(self._workdir)}|\.)(/|\"?$)", command_line)
        if not _CONDITION_COMMAND.match(command_line) or re.search(r"\$[(?]|`", command_line):
            return False
        for variable in re.findall(r"\$\{?(\w+)", command_line):
            if re.search(rf"\b{variable}=|\b(read|for) .*\b{variable}\b", self._source) or variable.isdigit():
                return False
        if re.fullmatch(r"cd /\w+/?", command_line):  # The base image may set this workdir.
            return True
        paths = re.findall(r"""(?:^cd|\s-[defLrswx]) ["']?([^\s"']+)""", command_line)
        return all(path.rstrip("/") == self._workdir or is_verifier_path(path) for path in paths)

    def _update_shell_options(self, set_command: str) -> None:
        for sign, letters, long_option in re.findall(r" ([-+])(\w+)(?: (pipefail|errexit))?", set_command):
            options = {*letters, "e" if long_option == "errexit" else long_option}
            if sign == "-":
                self._shell_options |= options
            else:
                self._shell_options -= options

    def _can_trigger_errexit(self, node: Node) -> bool:
        """Return True if `set -e` is active, and incorrect agent output can make the command `node` fail."""
        if "e" not in self._shell_options or node.type == "negated_command":
            return False
        if node.type == "pipeline" and "pipefail" not in self._shell_options:
            return False
        command_line = _get_command_line(node)
        if re.search(r"\b(install|add)\b", command_line):
            return False
        if read := _READS_AGENT_FILE.match(command_line):
            is_script_output = re.search(
                rf'(>|\btee( -a)?) *"?{re.escape(read["path"])}(?![^\s;"])', self._source
            )
            return not (is_script_output or is_verifier_path(read["path"])) or _is_test_command(node)
        return _is_test_command(node)

    def _is_reward_write(self, source: str) -> bool:
        return bool(self._reward_reference.search(source)) and not _NON_WRITING_COMMAND.match(source)

    def _check_status_read(self, node: Node) -> None:
        """Report `node`, which reads the last exit status, if that status is not the tests'."""
        statement = self._last_command
        if not statement:
            return
        # `out=$(...)` has the exit status of the inner command.
        wrapper_types = ("variable_assignment", "string", "command_substitution")
        while statement.type in wrapper_types and statement.named_children:
            statement = statement.named_children[-1]
        is_pipeline = statement.type == "pipeline"
        if is_pipeline and (
            "pipefail" in self._shell_options
            or all(_get_command_name(stage) in _ZERO_STATUS_COMMANDS for stage in statement.named_children)
        ):
            return
        # `echo done && echo 1 > reward.txt` is unconditional, and does not try to read the tests' status.
        if not is_pipeline and "$?" not in _get_source(node):
            return
        final_command = statement.named_children[-1] if statement.type in ("pipeline", "list") else statement
        name = _get_command_name(final_command)
        is_filter = is_pipeline and _FILTER_COMMAND.match(_get_command_line(final_command))
        if is_filter or name in _ZERO_STATUS_COMMANDS - {"cp", "ls"}:
            problem = (
                f"the exit status read here is that of `{name}` on line {_get_line_number(final_command)},"
                " not that of the tests"
            )
            remedy = "redirect the tests' output to a file, and save `RC=$?` on the next line"
            self._findings.append(
                Finding("lost-status", "error", problem, remedy, line=_get_line_number(node))
            )

    def _report_missing_reward(self, node: Node, cause: str) -> None:
        problem = f"{cause} without writing a reward, so a failing agent gets an error instead of reward 0"
        remedy = "start the script with `echo 0 > /logs/verifier/reward.txt`"
        self._findings.append(Finding("no-reward", "error", problem, remedy, line=_get_line_number(node)))


def _iter_nodes(root: Node) -> Iterator[Node]:
    """Yield the named nodes in preorder, without recursion."""
    stack = [root]
    while stack:
        node = stack.pop()
        yield node
        stack += reversed(node.named_children)


def _is_test_command(node: Node) -> bool:
    if node.type == "command" and _get_command_name(node) in _ZERO_STATUS_COMMANDS:
        return False
    return bool(_TEST_COMMAND.search(_get_command_line(node)))


def _is_before_then(node: Node) -> bool:
    siblings = node.parent.children if node.parent else []
    return any(sibling.type == "then" and sibling.start_byte > node.start_byte for sibling in siblings)


def _get_operator(node: Node) -> str:
    return next(child.type for child in node.children if not child.is_named)


def _get_source(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def _get_command_line(node: Node) -> str:
    """Return the source of `node` on one line, without the variable assignments that precede a command."""
    name_node = node.child_by_field_name("name") if node.type == "command" else None
    offset = name_node.start_byte - node.start_byte if name_node else 0
    source = (node.text or b"")[offset:].decode(errors="replace")
    return " ".join(source.replace("\\\n", " ").split())


def _get_command_name(node: Node) -> str:
    program = _get_command_line(node).partition(" ")[0]
    return posixpath.basename(program) if program.startswith(("/bin/", "/usr/bin/")) else program


def _get_line_number(node: Node) -> int:
    return node.start_point[0] + 1
