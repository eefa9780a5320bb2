"""Prints two trials side by side."""

import shutil
import textwrap
from itertools import groupby, zip_longest
from pathlib import Path
from typing import NamedTuple

from proctor.report.alignment import CallPair, align_calls
from proctor.report.search import format_json_value
from proctor.report.terminal import print_text
from proctor.results.schema import TrialResult
from proctor.results.store import load_evidence
from proctor.utils.escaping import escape_for_terminal
from proctor.utils.phrases import format_count
from proctor_verifier.evidence import Call, Evidence, truncate_middle

_MAX_CELL_CHARS = 400
_MIN_COLUMN_WIDTH = 30


class ComparedTrial(NamedTuple):
    run_directory: Path
    result: TrialResult

    def load_evidence(self) -> Evidence:
        """Load the trial's evidence, which is empty if the trial never started."""
        directory = self.run_directory / self.result.folder
        return load_evidence(directory) if (directory / "evidence.json").exists() else Evidence([], "")


def print_side_by_side(left: ComparedTrial, right: ComparedTrial, *, verbose: bool) -> None:
    """Print two trials in columns. Unless `verbose`, equal calls are collapsed and values are truncated."""
    width = max(_MIN_COLUMN_WIDTH, (shutil.get_terminal_size((120, 24)).columns - 3) // 2)

    def wrap_cell(cell: list[str]) -> list[str]:
        texts = (text if verbose else truncate_middle(text, _MAX_CELL_CHARS) for text in cell)
        escaped_texts = (escape_for_terminal(" ".join(text.split())) for text in texts)
        return [
            line for text in escaped_texts for line in textwrap.wrap(text, width, subsequent_indent="   ")
        ]

    def print_row(left_cell: list[str], right_cell: list[str], marker: str = " ") -> None:
        for left_line, right_line in zip_longest(wrap_cell(left_cell), wrap_cell(right_cell), fillvalue=""):
            print_text(f"{left_line:{width}} {marker} {right_line}".rstrip())

    print_row(_format_heading(left), _format_heading(right))
    left_evidence, right_evidence = left.load_evidence(), right.load_evidence()
    pairs = list(align_calls(left_evidence.calls, right_evidence.calls))
    first_index = next((index for index, pair in enumerate(pairs) if not pair.is_same), None)
    summary = "the same in both" if first_index is None else f"first difference at call {first_index + 1}"
    print_text(f"\nCalls: {summary}" if pairs else "\nNo calls")

    def get_marker(pair: CallPair) -> str:
        if pair.left is None or pair.right is None:
            return ">" if pair.left is None else "<"
        if not pair.is_same:
            return "|"
        left_call, right_call = left_evidence.calls[pair.left], right_evidence.calls[pair.right]
        return " " if _get_content(left_call) == _get_content(right_call) else "~"

    for marker, adjacent_pairs in groupby(pairs, get_marker):
        if marker == " " and not verbose:
            print_text(f"({format_count(len(list(adjacent_pairs)), 'identical call')})")
            continue
        for pair in adjacent_pairs:
            print_row(
                _format_call(left_evidence, pair.left), _format_call(right_evidence, pair.right), marker
            )
    sections = {
        "Answer": ([left_evidence.answer], [right_evidence.answer]),
        "Failures": (left.result.why, right.result.why),
    }
    for title, (left_cell, right_cell) in sections.items():
        if any(left_cell + right_cell):
            print_text(f"\n{title}")
            print_row(left_cell, right_cell, " " if left_cell == right_cell else "|")


def _format_heading(trial: ComparedTrial) -> list[str]:
    result = trial.result
    return [f"{result.agent}, attempt {result.attempt}: {result.status}", str(trial.run_directory)]


def _get_content(call: Call) -> tuple[object, ...]:
    return call.args, call.result, call.error


def _format_call(evidence: Evidence, index: int | None) -> list[str]:
    if index is None:
        return []
    call = evidence.calls[index]
    response = f"error {call.error.type}: {call.error.message}" if call.error else call.result
    lines = [f"{index + 1}. {call.tool} {format_json_value(call.args)}"]
    return lines if response is None else [*lines, f"-> {format_json_value(response)}"]
