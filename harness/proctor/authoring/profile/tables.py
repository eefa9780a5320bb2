"""Profiles CSV files and Excel workbooks by column."""

import csv
import io
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from proctor.authoring.profile.value_stats import ValueStats
from proctor.documents.workbooks import SheetCell, WorkbookReader
from proctor.errors import UsageError
from proctor.tasks.parsing.diagnostics import MAX_DOCUMENT_BYTES
from proctor.tasks.parsing.document import read_text

DELIMITERS = ",\t;|"
DELIMITER_SAMPLE_CHARS = 65536
MAX_TITLE_ROWS = 10
MAX_UNCOMPRESSED_BYTES = 1024**3

_NUMBER = re.compile(
    r"[-+]?(?P<integer>0|[1-9]\d{0,17})?(?P<fraction>\.\d+)?(?P<exponent>[eE][-+]?\d\d?)?(?<=\d)", re.ASCII
)


def profile_csv(path: Path) -> dict[str, Any]:
    text = read_text(path)
    csv.field_size_limit(MAX_DOCUMENT_BYTES)
    if declaration := re.match(r'"?sep=(.)"?\n', text):  # Excel's delimiter declaration.
        delimiter = declaration[1]
        text = "\n" + text[declaration.end() :]
    else:
        delimiter = max(DELIMITERS, key=lambda candidate: _find_commonest_width(text, candidate))
    _, commonest_width = _find_commonest_width(text, delimiter)

    rows = _iter_csv_rows(text, delimiter)
    title_row_count = 0
    for _, header in rows:
        # A title has only its first cell filled, regardless of how many delimiters pad it.
        is_title = header[0].strip() and not any(cell.strip() for cell in header[1:])
        if commonest_width == 1 or not is_title:
            break
        title_row_count += 1
    else:
        raise UsageError(f"{path} has no header; start the table with a row of column names")

    columns = [ValueStats() for _ in header]
    row_count = 0
    ragged_lines = []
    for line_number, row in rows:
        row_count += 1
        if len(row) != len(header):
            ragged_lines.append(line_number)
        for column, cell in zip(columns, row, strict=False):
            column.add_value(_parse_cell(cell.strip(), delimiter))
    profile = {"kind": "csv", "delimiter": delimiter, "rows": row_count, "rows_above_header": title_row_count}
    if ragged_lines:
        profile |= {"ragged_rows": len(ragged_lines), "first_ragged_line": ragged_lines[0]}
    names = _make_column_names_unique(header)
    return profile | {
        "columns": {name: column.to_summary() for name, column in zip(names, columns, strict=True)}
    }


def _iter_csv_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and cells of each non-blank row."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    return ((reader.line_num, row) for row in reader if any(map(str.strip, row)))


def _find_commonest_width(text: str, delimiter: str) -> tuple[int, int]:
    """Return (row count, width) for the commonest width above 1 at the start of `text`, or else (0, 1)."""
    rows = _iter_csv_rows(text[:DELIMITER_SAMPLE_CHARS], delimiter)
    width_counts = Counter(len(row) for _, row in rows if len(row) > 1)
    return max(((row_count, width) for width, row_count in width_counts.items()), default=(0, 1))


def _make_column_names_unique(header: list[str]) -> list[str]:
    """Append the column number to each empty or duplicate name in `header`."""
    names = [cell.strip() for cell in header]
    name_counts = Counter(names)
    return [
        name if name and name_counts[name] == 1 else f"{name} (column {number})".strip()
        for number, name in enumerate(names, 1)
    ]


def _parse_cell(cell: str, delimiter: str) -> Any:
    """Return `cell` as a number if it is unambiguously one, as None if it is empty, or else unchanged."""
    if delimiter == ";" and re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", cell):
        return cell  # In locales that delimit with semicolons, a period may be a thousands separator.
    number = _NUMBER.fullmatch(cell)
    if not number or not (number["integer"] or number["fraction"]):
        return cell or None
    return float(cell) if number["fraction"] or number["exponent"] else int(cell)


def profile_workbook(path: Path) -> dict[str, Any]:
    """Profile the cells in this process, which allows a larger file than the extraction of its text."""
    try:
        with warnings.catch_warnings(action="ignore"):
            workbook = WorkbookReader(path.read_bytes(), MAX_UNCOMPRESSED_BYTES)
            sheets = {name: _profile_sheet(rows) for name, rows in workbook.iter_sheets()}
    except Exception as error:  # openpyxl's exceptions have no common base class.
        raise UsageError(
            f"{path} cannot be read as a workbook ({error}); save it again as .xlsx, or profile a part of it"
        ) from None
    return {"kind": "xlsx", "charts": workbook.chart_count, "sheets": sheets}


def _profile_sheet(rows: Iterator[list[SheetCell]]) -> dict[str, Any]:
    from openpyxl.utils import get_column_letter

    first_rows = list(islice(rows, MAX_TITLE_ROWS + 1))
    header_index = _find_header_index(first_rows)
    header = {}
    if header_index is not None:
        header = {cell.column: cell.value for cell in first_rows[header_index]}
        first_rows = first_rows[header_index + 1 :]

    columns: dict[int, ValueStats] = defaultdict(ValueStats)
    row_count = uncached_formula_count = 0
    for cells in chain(first_rows, rows):
        row_count += 1
        for cell in cells:
            if cell.formula:
                columns[cell.column].add_formula(_list_formula_functions(cell.formula))
                uncached_formula_count += cell.value is None
            else:
                columns[cell.column].add_value(cell.value)
    summaries = {
        f"{get_column_letter(number)} {header.get(number, '')}".strip(): columns[number].to_summary()
        for number in sorted({*header, *columns})
    }
    profile = {"rows": row_count, "rows_above_header": header_index or 0}
    if any("formula" in summary.get("types", ()) for summary in summaries.values()):
        profile["formulas_without_cached_value"] = uncached_formula_count
    return profile | {"columns": summaries}


def _find_header_index(rows: list[list[SheetCell]]) -> int | None:
    """Return the index of the first multi-cell row, or else of the first row, if it has only strings."""
    if not rows:
        return None
    first_wide_index = next((index for index, cells in enumerate(rows) if len(cells) > 1), 0)
    for index in first_wide_index, 0:
        if all(isinstance(cell.value, str) and not cell.formula for cell in rows[index]):
            return index
    return None


def _list_formula_functions(formula: str) -> list[str]:
    """Return the distinct functions that `formula` calls, by whole name: SUMIFS is neither SUM nor IF."""
    unquoted = re.sub(r""""[^"]*"|'[^']*'|_xl\w\w\.""", "", formula)
    return list(dict.fromkeys(re.findall(r"(?<![\w.])([A-Z][\w.]*)\(", unquoted.upper())))
