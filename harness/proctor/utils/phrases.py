"""English phrases for counts and lists of names."""

from collections.abc import Sequence


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, pluralized unless `count` is 1."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"


def format_name_list(names: Sequence[str], max_count: int | None) -> str:
    """Join the first `max_count` of `names` (all if None), followed by the number omitted."""
    listed_names = names[:max_count]
    joined_names = ", ".join(listed_names)
    omitted_count = len(names) - len(listed_names)
    return f"{joined_names} and {omitted_count:,} more" if omitted_count else joined_names
