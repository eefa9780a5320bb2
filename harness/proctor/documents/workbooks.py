"""Reads the cells of a workbook, for its text, preview, diff and profile. Formulas are not evaluated."""

import io
import re
from collections.abc import Iterator
from datetime import datetime, time
from functools import cached_property
from typing import Any, NamedTuple

from proctor.documents.archives import MAX_UNCOMPRESSED_BYTES, open_archive


class SheetCell(NamedTuple):
    row: int
    column: int
    value: Any
    """For a formula, its cached value, or None if it has none."""
    formula: str | None = None
    """Starts with "="."""


class WorkbookReader:
    """Streams the rows of each sheet. The methods raise openpyxl's exceptions if `content` is corrupt."""

    def __init__(self, content: bytes, max_uncompressed_bytes: int = MAX_UNCOMPRESSED_BYTES) -> None:
        self._content = content
        with open_archive(content, max_uncompressed_bytes) as archive:
            names = archive.namelist()
            # openpyxl reports this flag as set when it is absent.
            self._is_calculation_pending = "xl/workbook.xml" in names and bool(
                re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml"))
            )
        self.chart_count = sum(bool(re.fullmatch(r"xl/charts/chart\w*\.xml", name)) for name in names)
        self._formula_workbook = self._load_workbook(data_only=False)

    def iter_sheets(self) -> Iterator[tuple[str, Iterator[list[SheetCell]]]]:
        """Yield the name and the rows of each sheet. Empty rows and empty cells are omitted."""
        for sheet in self._formula_workbook.worksheets:
            yield sheet.title, map(self._clear_placeholders, self._iter_stored_rows(sheet))

    def _load_workbook(self, *, data_only: bool) -> Any:
        import openpyxl

        workbook = openpyxl.load_workbook(io.BytesIO(self._content), read_only=True, data_only=data_only)
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # The dimensions that a file declares are often incorrect.
        return workbook

    @cached_property
    def _value_workbook(self) -> Any:
        """openpyxl reads either the formulas or their cached values, so a formula needs a second pass."""
        return self._load_workbook(data_only=True)

    def _iter_stored_rows(self, sheet: Any) -> Iterator[list[SheetCell]]:
        cached_rows = self._iter_cached_rows(sheet.title)
        for row_index, row in enumerate(sheet.iter_rows()):
            cached_row: Any = ()
            if any(cell.data_type == "f" for cell in row):
                cached_row = next(cells for index, cells in cached_rows if index == row_index)
            cells = [
                _build_formula_cell(cell, cached_row[cell.column - 1])
                if cell.data_type == "f"
                else SheetCell(cell.row, cell.column, cell.value)
                for cell in row
                if cell.value is not None
            ]
            if cells:
                yield cells

    def _iter_cached_rows(self, sheet_name: str) -> Iterator[tuple[int, Any]]:
        yield from enumerate(self._value_workbook[sheet_name].iter_rows())

    def _clear_placeholders(self, cells: list[SheetCell]) -> list[SheetCell]:
        return [
            cell._replace(value=None) if cell.formula and cell.value == 0 and self._has_placeholders else cell
            for cell in cells
        ]

    @cached_property
    def _has_placeholders(self) -> bool:
        """XlsxWriter stores 0 as the value of every formula, and requests a calculation on load."""
        return self._is_calculation_pending and all(
            cell.value == 0
            for sheet in self._formula_workbook.worksheets
            for cells in self._iter_stored_rows(sheet)
            for cell in cells
            if cell.formula
        )


def _build_formula_cell(cell: Any, cached_cell: Any) -> SheetCell:
    formula = cell.value
    if not isinstance(formula, str):  # An array formula or a data table is an object.
        formula = getattr(formula, "text", "=TABLE()")
    # A cached empty string is also None, but has the type "str".
    is_empty_string = cached_cell.value is None and cached_cell.data_type != "n"
    return SheetCell(cell.row, cell.column, "" if is_empty_string else cached_cell.value, formula)


def format_cell_value(value: Any) -> str:
    """Format `value` as a spreadsheet shows it without a number format."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # 0.1 + 0.2 is shown as 0.3.
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    return "" if value is None else str(value)
