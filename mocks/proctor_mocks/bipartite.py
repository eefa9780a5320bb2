"""Maximum matching in a bipartite graph."""

from collections.abc import Sequence


def find_maximum_matching(candidates: Sequence[Sequence[int]]) -> dict[int, int]:
    """Assign a distinct candidate to as many entries as possible, and return {entry index: candidate}.

    `candidates[entry]` lists the candidates that the entry accepts, in order of preference.
    """
    candidate_by_entry: dict[int, int] = {}
    entry_by_candidate: dict[int, int] = {}
    for start_entry, preferred in enumerate(candidates):
        if preferred and preferred[0] not in entry_by_candidate:  # The usual case needs no search.
            candidate_by_entry[start_entry] = preferred[0]
            entry_by_candidate[preferred[0]] = start_entry
            continue
        # Search breadth-first for an augmenting path from `start_entry` to an unassigned candidate.
        predecessors: dict[int, int] = {}
        queue = [start_entry]
        unassigned = None
        for entry in queue:
            unvisited = [candidate for candidate in candidates[entry] if candidate not in predecessors]
            predecessors |= dict.fromkeys(unvisited, entry)
            unassigned = next(
                (candidate for candidate in unvisited if candidate not in entry_by_candidate), None
            )
            if unassigned is not None:
                break
            queue += (entry_by_candidate[candidate] for candidate in unvisited)
        # Each entry on the path takes the unassigned candidate, and releases its own to the preceding entry.
        while unassigned is not None:
            entry = predecessors[unassigned]
            released = candidate_by_entry.get(entry)
            entry_by_candidate[unassigned] = entry
            candidate_by_entry[entry] = unassigned
            unassigned = released
    return candidate_by_entry
