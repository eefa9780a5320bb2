"""Converts tasks to the plain values that `proctor_oracle` lints, and applies their ignore comments."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from proctor.authoring.check.report import TaskReport
from proctor.authoring.check.task_files import iter_regular_files, list_private_files, read_source_file
from proctor.errors import UsageError
from proctor.tasks.model import Task, Verifier
from proctor_mocks.values import iter_strings, suggest_name
from proctor_oracle import leaks
from proctor_oracle.case import PlannedCall, TaskSpec, Trajectory
from proctor_oracle.findings import RULES, Finding, parse_ignore_comments
from proctor_oracle.lint_cases import lint_case, lint_suite
from proctor_verifier.expected import Expected

MOCK_SEED = 0
"""Fixed, so that `check` is deterministic."""

_NO_CHECKS = Expected()
_SUFFIXES_WITH_COMMENTS = (".md", ".toml", ".yaml", ".yml", ".py", ".sh")


def lint_tasks(
    tasks: Sequence[Task], *, ignored_rules: Collection[str] = (), include_notes: bool = False
) -> list[TaskReport]:
    """Return a report for each task. An item of `ignored_rules` may be a comma-separated list."""
    rules = [rule.strip() for rule_list in ignored_rules for rule in rule_list.split(",")]
    for rule in rules:
        if rule not in RULES:
            raise UsageError(f"--ignore {rule}: unknown rule; {suggest_name(rule, RULES)}")
    reports = [TaskReport(task, _build_task_spec(task), set(rules), include_notes) for task in tasks]
    reports_by_source = defaultdict(list)
    reports_by_suite = defaultdict(list)
    for report in reports:
        reports_by_source[report.task.source].append(report)
        reports_by_suite[report.task.suite].append(report)
    for source, source_reports in reports_by_source.items():
        _apply_ignore_directives(source, source_reports)
    for report in reports:
        report.add_findings(lint_case(report.spec))
        if report.task.line is None:
            report.add_findings(dict.fromkeys(_lint_task_directory(report.task, report.spec)))
    hash_cache: dict[int, int] = {}
    for suite_reports in reports_by_suite.values():
        specs = [report.spec for report in suite_reports]
        environment_keys = [_compute_environment_key(report.task, hash_cache) for report in suite_reports]
        for index, finding in lint_suite(specs, environment_keys):
            suite_reports[index].add_findings([finding])
    return reports


def _build_task_spec(task: Task) -> TaskSpec:
    expected = task.expected or _NO_CHECKS
    extra_inputs = [
        task.system or "",
        *(message.content for message in task.messages),
        task.now or "",
        json.dumps(task.context, ensure_ascii=False),
    ]
    passages = [
        *iter_strings(task.context.get("retrieved_contexts")),
        *(passage for judge_check in expected.judge for passage in judge_check.contexts),
    ]
    oracle_trajectory = None
    if task.oracle and not task.oracle.folder:
        calls = [PlannedCall(call.tool, call.args, call.headers) for call in task.oracle.calls]
        oracle_trajectory = Trajectory(calls, task.oracle.answer)
    return TaskSpec(
        task.id,
        task.prompt or (task.user and task.user.persona) or "",
        expected,
        task.thresholds,
        extra_input="\n".join(extra_inputs),
        passages=[passage for passage in passages if passage.strip()],
        query=str(task.context.get("query", "")) if "retrieved_contexts" in task.context else "",
        tools=task.tools,
        user_tools=task.user_tools,
        scripted_user_calls=task.user.calls if task.user else {},
        state=task.state,
        now=task.now,
        has_user=task.user is not None,
        has_verifier_script=task.verifier is not None,
        has_partial_reward=task.reward == "partial",
        oracle=oracle_trajectory,
        difficulty=task.difficulty,
        seed=f"{MOCK_SEED}/{task.key}/1",
    )


def _compute_environment_key(task: Task, hash_cache: dict[int, int]) -> Hashable:
    """Return a key that is equal for cases with the same state, user, environment, agent settings and tools.

    `hash_cache` maps object ids to hashes, so that a component that cases share is hashed once.
    """
    components = [task.state, task.user, task.environment, task.agent, *task.tools.values()]
    for component in components:
        if id(component) not in hash_cache:
            hash_cache[id(component)] = hash(repr(component))
    return *task.tools, *(hash_cache[id(component)] for component in components)


def _apply_ignore_directives(source: Path, reports: list[TaskReport]) -> None:
    """Apply the ignore comments and `metadata.proctor_ignore` of `source` to the `reports` of its tasks."""
    report_by_line = {report.task.line: report for report in reports if report.task.line}
    if report_by_line:  # `source` is a suite file.
        contents = [(source, read_source_file(source, max_bytes=None))]
    else:
        paths = [*source.glob("task.*"), *list_private_files(reports[0].task).values()]
        contents = [
            (path, read_source_file(path)) for path in paths if path.suffix in _SUFFIXES_WITH_COMMENTS
        ]
    for path, content in contents:
        for rule, line, case_line in parse_ignore_comments(content, sorted(report_by_line)):
            _ignore_rule(rule, [report_by_line[case_line]] if case_line else reports, str(path), line)
    for report in reports:  # JSON has no comments.
        for rule in iter_strings(report.task.metadata.get("proctor_ignore")):
            _ignore_rule(rule, [report])


def _ignore_rule(rule: str, reports: list[TaskReport], file: str = "", line: int = 0) -> None:
    """Suppress `rule` in `reports`. If it is unknown, report that at `file` and `line`."""
    for report in reports:
        report.ignored_rules.add(rule)
    if rule not in RULES:
        problem = f"cannot ignore the unknown rule {rule}"
        remedy = suggest_name(rule, RULES)
        reports[0].add_findings([Finding("unknown-rule", "advice", problem, remedy, file=file, line=line)])


def _lint_task_directory(task: Task, spec: TaskSpec) -> Iterator[Finding]:
    # A larger file cannot be in the agent's input: a character is at most 4 bytes of UTF-8.
    max_bytes = 4 * (len(spec.prompt) + len(spec.extra_input))
    for name, path in list_private_files(task).items():
        if leaks.is_content_in_prompt(spec, read_source_file(path, max_bytes)):
            yield leaks.report_private_file_copy(spec, name, "", is_output=False)
    verifiers = [task.verifier, *(step.verifier for step in task.steps)]
    verifier_by_directory = {verifier.folder: verifier for verifier in verifiers if verifier}
    for verifier in verifier_by_directory.values():
        yield from _lint_verifier_directory(task, verifier)


def _lint_verifier_directory(task: Task, verifier: Verifier) -> Iterator[Finding]:
    # Imported lazily, because most suites do not need the shell parser.
    from proctor.authoring.check.workbooks import lint_workbooks
    from proctor_oracle.lint_tests import VerifierSource, lint_verifier

    environment = task.environment
    dockerfile = read_source_file(environment.context / "Dockerfile") if environment.context else ""
    workdir = environment.workdir or _parse_dockerfile_workdir(dockerfile) or environment.spare_workdir
    input_directory = environment.context or environment.files
    input_names = [path.name for path in iter_regular_files(input_directory)] if input_directory else []
    verifier_paths = {
        path.relative_to(directory).as_posix(): path
        for directory in filter(None, (verifier.underlay, verifier.folder))
        for path in iter_regular_files(directory)
    }
    source_paths = {name: path for name, path in verifier_paths.items() if path.suffix in (".py", ".sh")}
    if task.artifacts is None:
        artifact_paths = [workdir]
    elif not task.artifacts:  # The task saves no file by choice, or by the default of Harbor's format.
        artifact_paths = ["/"]
    else:
        artifact_paths = [posixpath.join(workdir, artifact.source) for artifact in task.artifacts]
    verifier_source = VerifierSource(
        files={name: read_source_file(path) for name, path in source_paths.items()},
        prompt="\n".join([task.prompt, *(step.prompt for step in task.steps)]),
        workdir=workdir,
        input_listing="\n".join([dockerfile, *input_names]),
        artifact_paths=artifact_paths,
        plugins=None if verifier.autoload_plugins else verifier.pytest_plugins,
    )
    root = task.source.resolve()
    workbook_findings = lint_workbooks(verifier_paths, verifier_source.files.values())
    for finding in (*lint_verifier(verifier_source), *workbook_findings):
        path = verifier_paths[finding.file]
        if path.is_relative_to(root):
            path = task.source / path.relative_to(root)
        yield replace(finding, file=str(path))


def _parse_dockerfile_workdir(dockerfile: str) -> str:
    """Return the final WORKDIR of `dockerfile`, or "" if it is unset or the root directory."""
    return posixpath.join("/", *re.findall(r'(?im)^\s*WORKDIR\s+"?([^\s"]+)', dockerfile)).rstrip("/")
