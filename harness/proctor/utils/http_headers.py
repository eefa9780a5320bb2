"""The HTTP headers that a proxy must not forward. All names are in lower case."""

from collections.abc import Collection, Iterable
from typing import AnyStr

CONNECTION_HEADERS = frozenset({"connection", "keep-alive"})
"""Headers that control connection reuse. A proxy that copies the body verbatim removes only these."""

HOP_BY_HOP_HEADERS = CONNECTION_HEADERS | {"content-length", "expect", "te", "transfer-encoding", "upgrade"}
"""Headers that a proxy removes when it parses a message and frames the body again."""


def remove_headers(
    headers: Iterable[tuple[AnyStr, AnyStr]], excluded_names: Collection[str]
) -> list[tuple[AnyStr, AnyStr]]:
    """Return the (name, value) pairs of `headers` whose lower-case name is not in `excluded_names`."""
    return [(name, value) for name, value in headers if _normalize_name(name) not in excluded_names]


def _normalize_name(name: str | bytes) -> str:
    return (name.decode("latin-1") if isinstance(name, bytes) else name).lower()
