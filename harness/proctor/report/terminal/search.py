"""Prints the trials that match a search."""

from proctor.report.formatting import format_single_line
from proctor.report.search import find_matching_fields, format_excerpt, iter_search_fields
from proctor.report.terminal import print_text
from proctor.report.trial_files import TrialFiles
from proctor.results.schema import TrialResult
from proctor.results.store import Run
from proctor.utils.phrases import format_count

_MAX_MATCHES_PER_TRIAL = 3


def print_search_results(run: Run, terms: list[str], trials: list[TrialResult], max_rows: int | None) -> None:
    """Print the first `max_rows` of `trials` that contain all of `terms`, and count all of them."""
    match_count = 0
    for trial in trials:
        fields = find_matching_fields(list(iter_search_fields(TrialFiles(run.folder, trial))), terms)
        match_count += bool(fields)
        if not fields or (max_rows and match_count > max_rows):
            continue
        heading = f"{trial.suite}/{trial.task}  {trial.status}  {trial.agent}, attempt {trial.attempt}"
        print_text(heading, color_statuses=True)
        for label, text, call_index in fields[: max_rows and _MAX_MATCHES_PER_TRIAL]:
            location = label if call_index is None else f"{label} {call_index + 1}"
            print_text(f"{location}: {format_single_line(format_excerpt(text, terms))}", indent=2)
    hint = "; --verbose shows all" if max_rows and match_count > max_rows else ""
    print_text(f"Found in {match_count:,} of {format_count(len(trials), 'trial')}{hint}.")
