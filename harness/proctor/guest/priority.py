"""Orders files so that a limit on their number or size drops bulk, such as a virtual environment, first."""

from __future__ import annotations

from itertools import islice

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from typing import Any


def build_priority_key(paths: Iterable[str]) -> Callable[[str], list[tuple[int, str]]]:
    """Return a sort key for `paths` that visits each directory's smaller subtrees first."""
    descendant_counts: dict[str, int] = {}
    for path in paths:
        while path := path.rpartition("/")[0]:
            descendant_counts[path] = descendant_counts.get(path, 0) + 1

    def compute_key(path: str) -> list[tuple[int, str]]:
        key = []
        while path:
            parent, _, name = path.rpartition("/")
            key.append((descendant_counts.get(path, 0), name))
            path = parent
        return key[::-1]

    return compute_key


def iter_by_priority(
    iter_entries: Callable[[], Iterable[dict[str, Any]]], max_entries: int
) -> Iterator[dict[str, Any]]:
    """Yield the `max_entries` entries of highest priority in order, and then any others."""
    first_entries = list(islice(iter_entries(), max_entries + 1))
    is_complete = len(first_entries) <= max_entries
    list_entries = (lambda: first_entries) if is_complete else iter_entries
    compute_key = build_priority_key(entry["path"] for entry in list_entries())
    selected_entries: list[dict[str, Any]] = []
    remaining_entries = iter(list_entries())
    while batch := list(islice(remaining_entries, max_entries)):  # Batches bound the memory use.
        selected_entries += batch
        selected_entries.sort(key=lambda entry: compute_key(entry["path"]))
        del selected_entries[max_entries:]
    selected_paths = {entry["path"] for entry in selected_entries}
    yield from selected_entries
    if not is_complete:
        yield from (entry for entry in iter_entries() if entry["path"] not in selected_paths)
