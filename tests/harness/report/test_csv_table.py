"""The CSV export."""

import csv
import io

import pytest

from proctor.report.csv_table import render_csv
from tests.support.run_builders import CONTROL_CHARACTER_PATTERN, UNTRUSTED_STRINGS


@pytest.mark.parametrize("delimiter", ",;")
def test_csv_escapes_formulas_and_control_characters(run_with_untrusted_strings, delimiter):
    content = render_csv(run_with_untrusted_strings)
    rows = list(csv.reader(io.StringIO(content), delimiter=delimiter))
    assert len(rows) == 1 + len(UNTRUSTED_STRINGS)
    assert not [cell for row in rows for cell in row if cell.lstrip(' "').startswith(tuple("=+-@\t"))]
    assert not CONTROL_CHARACTER_PATTERN.search(content)
