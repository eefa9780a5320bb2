"""The findings of each task, and their text and JSON output."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace

from proctor.report.terminal import print_table, print_text
from proctor.tasks.model import Task
from proctor.utils.escaping import escape_json_for_terminal
from proctor.utils.phrases import format_count, format_name_list
from proctor_oracle.case import TaskSpec
from proctor_oracle.findings import LEVELS, Finding, Level

SCHEMA_VERSION = 1
MIN_GROUPED_TASKS = 4
"""A cause that this many tasks share is printed only for the first of them."""
MAX_LISTED_TASKS = 5

_LEVEL_PLURALS = {"error": "errors", "advice": "advice", "note": "notes"}

_TasksByCause = dict[tuple[str, Level, str], list[str]]
"""The keys of the tasks that have a finding, by its `group_key`."""


@dataclass
class TaskReport:
    """The result of linting, and optionally validating, one task."""

    task: Task
    spec: TaskSpec
    ignored_rules: set[str] = field(default_factory=set)
    include_notes: bool = False
    findings: list[Finding] = field(default_factory=list)
    suppressed_count: int = 0
    unchecked_reason: str | None = None
    """Why a trial that the validation needs could not be graded."""
    is_partial: bool = False
    """Whether a part of the validation was skipped."""
    mutant_count: int = 0
    """How many mutants were graded, including the trivial agents."""

    def add_findings(self, findings: Iterable[Finding]) -> None:
        """Add `findings` in order of severity, except for ignored rules and unrequested notes."""
        for finding in findings:
            if finding.level == "note" and not self.include_notes:
                continue
            if finding.rule in self.ignored_rules:
                self.suppressed_count += 1
            else:
                self.findings.append(finding if finding.file else self._add_task_location(finding))
        self.findings.sort(key=lambda finding: LEVELS.index(finding.level))

    def _add_task_location(self, finding: Finding) -> Finding:
        """Return `finding` with the file and line at which the task is defined."""
        path = self.task.source
        if self.task.line is None:
            candidates = path / "task.md", path / "task.toml"
            path = next((candidate for candidate in candidates if candidate.exists()), path)
        return replace(finding, file=str(path), line=self.task.line or 1)

    @property
    def status(self) -> str:
        if any(finding.level == "error" for finding in self.findings):
            return "unsound"
        if self.unchecked_reason:
            return "unchecked"
        return "partly" if self.is_partial else "sound"

    @property
    def metadata(self) -> dict[str, str]:
        """The task's key and format, and the user and network access of its agent."""
        agent = self.task.agent
        network_by_mode = {"no-network": "none", "allowlist": ",".join(agent.allowed_hosts) or "none"}
        return {
            "task": self.task.key,
            "format": self.task.format,
            "user": agent.user or "the image's",
            "network": network_by_mode.get(agent.network_mode, agent.network_mode),
        }


def compute_exit_code(reports: Sequence[TaskReport], *, strict: bool) -> int:
    """Return 3 if a task is unchecked, else 1 if there is an error (with `strict`, or advice), else 0."""
    if any(report.unchecked_reason for report in reports):
        return 3
    failing_levels = ("error", "advice") if strict else ("error",)
    return int(any(finding.level in failing_levels for report in reports for finding in report.findings))


def print_reports(reports: Sequence[TaskReport], *, validated: bool, as_json: bool) -> None:
    """Print `reports` to stdout. `validated` is True for `check`, and False for `lint`."""
    tasks_by_cause = _group_tasks_by_cause(reports)
    if as_json:
        document = {
            "schema_version": SCHEMA_VERSION,
            "tasks": [_serialize_report(report, validated) for report in reports],
            "causes": [
                {"rule": rule, "level": level, "cause": cause, "tasks": task_keys}
                for (rule, level, cause), task_keys in tasks_by_cause.items()
            ],
        }
        print(escape_json_for_terminal(json.dumps(document, indent=1)))
        return
    if validated:
        header = ["Task", "Format", "User", "Network", "Status", "Wrong runs"]
        rows = [[*report.metadata.values(), report.status, str(report.mutant_count)] for report in reports]
        print_table([header, *rows], text_column_count=5)
        print_text()
    for report in reports:
        _print_findings(report, tasks_by_cause)
    print_text(_format_summary(reports, tasks_by_cause, validated))


def _group_tasks_by_cause(reports: Sequence[TaskReport]) -> _TasksByCause:
    """Return the tasks of each cause. The causes are sorted by severity, then by frequency."""
    tasks_by_cause: _TasksByCause = defaultdict(list)
    for report in reports:
        for group_key in dict.fromkeys(finding.group_key for finding in report.findings):
            tasks_by_cause[group_key].append(report.task.key)
    return dict(sorted(tasks_by_cause.items(), key=lambda item: (LEVELS.index(item[0][1]), -len(item[1]))))


def _iter_printed_findings(
    report: TaskReport, tasks_by_cause: _TasksByCause
) -> Iterator[tuple[Finding, list[str]]]:
    """Yield each finding to print for `report`, with the keys of the other tasks that it represents."""
    for finding in report.findings:
        task_keys = tasks_by_cause[finding.group_key]
        if len(task_keys) < MIN_GROUPED_TASKS:
            yield finding, []
        elif task_keys[0] == report.task.key:
            yield finding, task_keys[1:]


def _print_findings(report: TaskReport, tasks_by_cause: _TasksByCause) -> None:
    checks_location = "`expected`" if report.task.line else "verifier/expected.yaml"
    printed_fixes = set()
    for finding, other_tasks in _iter_printed_findings(report, tasks_by_cause):
        print_text(f"{finding.file}:{finding.line}: {finding.level} [{finding.rule}] {report.task.key}")
        print_text(finding.problem, 2)
        if other_tasks:
            task_list = format_name_list(other_tasks, MAX_LISTED_TASKS)
            print_text(f"same cause in {format_count(len(other_tasks), 'other task')}: {task_list}", 2)
        description = f"fix: {finding.remedy}"
        if not finding.paste:
            print_text(f"{description}\n", 2)
        elif finding.paste in printed_fixes:
            print_text(f"{description}, as above\n", 2)
        else:
            print_text(f"{description}; in {checks_location}, write:", 2)
            print_text(f"{finding.paste}\n", 4)
            printed_fixes.add(finding.paste)
    if report.unchecked_reason:
        print_text(f"{report.task.key} could not be checked: {report.unchecked_reason}\n")


def _serialize_report(report: TaskReport, validated: bool) -> dict[str, object]:
    fields: dict[str, object] = dict(report.metadata)
    if validated:
        fields |= {
            "status": report.status,
            "unchecked": report.unchecked_reason,
            "tried": report.mutant_count,
        }
    fields["findings"] = [
        asdict(finding) | {"cause": finding.cause or finding.problem} for finding in report.findings
    ]
    fields["silenced"] = report.suppressed_count
    return fields


def _format_summary(reports: Sequence[TaskReport], tasks_by_cause: _TasksByCause, validated: bool) -> str:
    task_summary = format_count(len(reports), "task")
    if validated:
        status_counts = Counter(report.status.replace("partly", "partly checked") for report in reports)
        task_summary += ": " + ", ".join(f"{count:,} {status}" for status, count in status_counts.items())
    level_counts = Counter(finding.level for report in reports for finding in report.findings)
    finding_summary = ", ".join(
        f"{_LEVEL_PLURALS[level]}: {level_counts[level]:,}" for level in LEVELS if level_counts[level]
    )
    sections = [task_summary, finding_summary or "nothing found"]
    if any(len(task_keys) >= MIN_GROUPED_TASKS for task_keys in tasks_by_cause.values()):
        sections.append(
            f"{format_count(len(tasks_by_cause), 'cause')} (--task ID or --json shows each finding)"
        )
    if suppressed_count := sum(report.suppressed_count for report in reports):
        sections.append(f"silenced: {suppressed_count:,}")
    if level_counts:
        sections.append("to silence a rule, add the comment `# proctor: ignore RULE`")
    return "; ".join(sections)
