"""The valid settings of a task that Proctor does not support, for which its trials are skipped."""

from collections.abc import Iterable


class SkipReasons:
    """Collects the reasons to skip a task, in order and without duplicates."""

    def __init__(self) -> None:
        self._reasons: dict[str, None] = {}

    def __bool__(self) -> bool:
        return bool(self._reasons)

    def add_reason(self, reason: str) -> None:
        self._reasons[reason] = None

    def add_unsupported(self, setting: str, reason: str) -> None:
        self.add_reason(f"`{setting}` is not supported: {reason}")

    def add_unsupported_keys(self, table: object, keys: Iterable[str], reason: str) -> None:
        """Add one reason for those of `keys` that are set in `table`, if there are any."""
        if used_keys := [key for key in keys if getattr(table, key)]:
            self.add_unsupported("`, `".join(used_keys), reason)

    def format_reasons(self) -> str | None:
        """Return the value of `Task.refusal`."""
        return "; ".join(self._reasons) or None
