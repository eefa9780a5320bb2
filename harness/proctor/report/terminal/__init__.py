"""Prints text and tables, with control characters escaped. Each submodule prints one view with them.

run       A run's tasks, rates and verdict
run_list  The table of stored runs
task      A task's attempts, and the details of a trial
failures  The failure groups, and the trials of one
search    Search results
diff      Two trials side by side
"""

import os
import re
import sys
import textwrap
from collections.abc import Sequence

from proctor.report.formatting import format_single_line
from proctor.utils.escaping import escape_for_terminal

MAX_ROWS = 50
_ANSI_COLOR_BY_STATUS = {"passed": 32, "failed": 31, "error": 35, "cancelled": 33, "skipped": 33}
_STATUS_CELL_PATTERN = re.compile(rf"(?<=  )({'|'.join(_ANSI_COLOR_BY_STATUS)})(?=  |$)")


def print_text(text: str = "", indent: int = 0, *, color_statuses: bool = False) -> None:
    """Print `text` to stdout, indented by `indent` spaces.

    With `color_statuses`, color each status that is delimited by two spaces, if stdout supports color.
    """
    output = textwrap.indent(escape_for_terminal(text), " " * indent)
    if color_statuses and sys.stdout.isatty() and "NO_COLOR" not in os.environ:
        output = _STATUS_CELL_PATTERN.sub(_colorize_status, output)
    print(output)


def _colorize_status(match: re.Match[str]) -> str:
    status = match[0]
    return f"\x1b[{_ANSI_COLOR_BY_STATUS[status]}m{status}\x1b[0m"


def print_warning(message: str) -> None:
    print(escape_for_terminal(message), file=sys.stderr, flush=True)


def print_table(rows: Sequence[Sequence[str]], text_column_count: int = 1) -> None:
    """Print `rows`, of which the first is the header. A column with no values is omitted.

    The first `text_column_count` columns are left-aligned, and the rest are right-aligned.
    """
    escaped_rows = [[escape_for_terminal(format_single_line(cell)) for cell in row] for row in rows]
    width_by_index = {
        index: max(map(len, column))
        for index, column in enumerate(zip(*escaped_rows, strict=True))
        if any(column[1:])
    }
    print_text()
    for row in escaped_rows:
        padded_cells = (
            row[index].ljust(width) if index < text_column_count else row[index].rjust(width)
            for index, width in width_by_index.items()
        )
        print_text("  ".join(padded_cells).rstrip(), color_statuses=True)
