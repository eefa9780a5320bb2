"""Checks that compare a count with a limit."""

from proctor_verifier.evidence import Check


def check_minimum(name: str, actual: int, minimum: int, unit: str) -> Check:
    return _build_check(name, actual >= minimum, f"at least {minimum:,}", actual, unit)


def check_maximum(name: str, actual: int, maximum: int, unit: str) -> Check:
    return _build_check(name, actual <= maximum, f"at most {maximum:,}", actual, unit)


def _build_check(name: str, passed: bool, expected: str, actual: int, unit: str) -> Check:
    detail = f"{unit}: expected {expected}, and got {actual:,}"
    return Check(name, passed, detail, expected=expected, actual=f"{actual:,}")
