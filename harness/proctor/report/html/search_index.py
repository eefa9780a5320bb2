"""Builds the index that `page/search.js` decodes on the first search."""

from typing import Any

from proctor.report.html.overview import TrialIndex, sort_passed_last
from proctor.report.html.trials import MAX_VALUE_CHARS
from proctor.report.search import iter_search_fields
from proctor.report.trial_files import TrialFiles
from proctor.results.store import Run
from proctor_verifier.evidence import truncate_middle

MAX_INDEX_CHARS = 16_000_000
"""Once the index reaches this size, further trials are omitted. Passed trials are indexed last."""
_CHARS_PER_REFERENCE = 10


class SearchIndexBuilder:
    """Trials share most of their arguments and results, so each distinct text is stored and scanned once."""

    def __init__(self) -> None:
        self._index_by_entry: dict[tuple[str, str], int] = {}
        self._references_by_trial_id: dict[str, list[tuple[int, int | None]]] = {}
        self._remaining_chars = MAX_INDEX_CHARS
        self._omitted_count = 0

    def add_trial(self, trial_id: str, files: TrialFiles) -> None:
        references = []
        for label, text, call_index in iter_search_fields(files) if self._remaining_chars >= 0 else ():
            entry = label, truncate_middle(text, MAX_VALUE_CHARS)
            self._remaining_chars -= _CHARS_PER_REFERENCE + (
                0 if entry in self._index_by_entry else len(entry[1])
            )
            if self._remaining_chars < 0:
                break
            references.append((self._index_by_entry.setdefault(entry, len(self._index_by_entry)), call_index))
        if self._remaining_chars < 0:
            self._omitted_count += 1
        else:
            self._references_by_trial_id[trial_id] = references

    def build_index(self) -> dict[str, Any]:
        """Return the distinct [label, text] entries, and each trial's [entry index, call index] pairs."""
        return {
            "entries": list(self._index_by_entry),
            "trials": self._references_by_trial_id,
            "omitted_count": self._omitted_count,
        }


def build_search_index(run: Run, trials: TrialIndex) -> dict[str, Any]:
    builder = SearchIndexBuilder()
    for trial_id, trial in sort_passed_last(trials):
        builder.add_trial(trial_id, TrialFiles(run.folder, trial.result))
    return builder.build_index()
