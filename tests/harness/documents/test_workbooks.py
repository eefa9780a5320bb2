import io

import pytest
import xlsxwriter

from proctor.documents.extraction import extract_document


@pytest.mark.parametrize(
    ("last_value", "expected_values", "expected_text"),
    [
        (0, [None, None], "## Sheet1\nTRUE\t\t0\n\t=1-1\n=1+1"),  # Both are XlsxWriter's placeholder.
        (2, ["0", "2"], "## Sheet1\nTRUE\t\t0\n\t0\n2"),
    ],
)
def test_text_and_preview_have_the_same_cached_values(last_value, expected_values, expected_text):
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer, {"in_memory": True}) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row("A1", [True, None, 0])
        sheet.write_formula("B3", "=1-1")
        sheet.write_formula("A5", "=1+1", value=last_value)
    document = extract_document(buffer.getvalue(), "xlsx", with_preview=True)
    assert document.text == expected_text
    assert document.sheets[0]["cells"] == [
        [1, 1, "TRUE", None, False],
        [1, 3, "0", None, True],
        [3, 2, expected_values[0], "=1-1", bool(last_value)],
        [5, 1, expected_values[1], "=1+1", bool(last_value)],
    ]
