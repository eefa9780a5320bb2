"""Helpers that build recorded tool calls and grade them."""

from dataclasses import replace

from proctor_verifier.evidence import Call, Evidence
from proctor_verifier.expected import Expected
from proctor_verifier.reward import grade_evidence


def make_call(tool, **args):
    """Return a successful read-only call to `tool`."""
    return Call(tool, args, 0, 0, result="ok")


def make_write_call(tool, **args):
    return replace(make_call(tool, **args), writes=True)


def assign_sequential_times(calls):
    """Return copies of `calls` that run one after another, without overlapping."""
    return [replace(call, start=index, end=index + 0.5) for index, call in enumerate(calls)]


def grade_calls(expected, *calls, answer="done", **options):
    """Grade sequential `calls` and `answer` against `expected`, the fields of an `Expected`."""
    evidence = Evidence(assign_sequential_times(calls), answer)
    return grade_evidence(Expected.model_validate(expected), evidence, **options)


def get_failed_checks(verdict):
    """Return the failed checks of `verdict`, keyed by name."""
    return {check.name: check for check in verdict.checks if not check.passed}
