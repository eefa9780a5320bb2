"""Converts supereval's `baseline.json` to a Proctor baseline."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from proctor.results.schema import Baseline, BaselineEntry, TaskRecord
from proctor.tasks.naming import sanitize_name
from proctor.utils.digest import hash_value
from proctor.utils.stored_models import StoredModel


class SuperevalCaseResult(StoredModel):
    vars: dict[str, Any]
    passed: bool
    case_id: str = ""


class SuperevalBaseline(StoredModel):
    run_id: str
    dataset: str
    cases: list[SuperevalCaseResult]


def convert_supereval_baseline(baseline: SuperevalBaseline, tasks: Sequence[TaskRecord]) -> Baseline:
    """Match each case of `baseline` with `tasks`, by id or else by input.

    supereval assigns a random id to a case that has none, so only its input can identify such a case.
    """
    suite = sanitize_name(baseline.dataset)
    dataset_tasks = _select_dataset_tasks(suite, tasks)
    tasks_by_id = {task.id: task for task in dataset_tasks}
    case_ids = {sanitize_name(case.case_id) for case in baseline.cases}
    tasks_by_input = defaultdict(list)
    for task in dataset_tasks:
        if task.id not in case_ids:
            tasks_by_input[task.vars_digest].append(task)
    input_digests = [hash_value(case.vars) for case in baseline.cases]
    case_count_by_input = Counter(input_digests)

    entries: dict[str, BaselineEntry] = {}
    for case, input_digest in zip(baseline.cases, input_digests, strict=True):
        case_id = sanitize_name(case.case_id)
        matching_tasks = tasks_by_input[input_digest]
        if case_id in tasks_by_id:
            matching_tasks = [tasks_by_id[case_id]]
        elif case_count_by_input[input_digest] > 1 and matching_tasks:
            # Cases with the same input are listed in task order.
            matching_tasks = [matching_tasks.pop(0)]
        elif len(matching_tasks) > 1 and not case.passed:
            # These tasks share one verdict, which does not identify the one that failed.
            entries |= {task.key: BaselineEntry("skipped", 0, 0) for task in matching_tasks}
            continue
        entry = BaselineEntry("passed" if case.passed else "failed", int(case.passed), 1)
        for task in matching_tasks:
            # supereval stores only a case's input, so no other edit can be detected.
            is_edited = task.vars_digest != input_digest
            entries[task.key] = replace(entry, digest="edited") if is_edited else entry
        if not matching_tasks:
            entries[f"{suite}/{sanitize_name(case.case_id or input_digest[:16])}"] = entry
    return Baseline(run=baseline.run_id, agents={"supereval": entries})


def _select_dataset_tasks(suite: str, tasks: Sequence[TaskRecord]) -> list[TaskRecord]:
    """Return the `tasks` of `suite`. If there are none, assume that the only supereval suite was renamed."""
    if suite_tasks := [task for task in tasks if task.suite == suite]:
        return suite_tasks
    supereval_tasks = [task for task in tasks if task.vars_digest]
    return supereval_tasks if len({task.suite for task in supereval_tasks}) == 1 else []
