import io
import zipfile

import openpyxl
import pytest


def build_workbook(cell_xml):
    """Return a workbook whose only cell is `cell_xml`. openpyxl cannot write a cached value."""
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = "=1+1"
    original, output = io.BytesIO(), io.BytesIO()
    workbook.save(original)
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(output, "w") as destination:
        for name in source.namelist():
            content = source.read(name).decode()
            if cell_xml and name == "xl/worksheets/sheet1.xml":
                content = content[: content.index("<c ")] + cell_xml + content[content.index("</row>") :]
            destination.writestr(name, content)
    return output.getvalue()


@pytest.mark.parametrize(
    ("cell_xml", "source", "expected_findings"),
    [
        ("", "load_workbook('right.xlsx', data_only=True)", ["uncached-formulas error"]),
        ("", "pd.read_excel('right.xlsx')", ["uncached-formulas error"]),
        ("", "load_workbook('right.xlsx'); read_excel(output)", ["uncached-formulas advice"]),
        ("", "load_workbook('right.xlsx', data_only=False)", []),
        ('<c r="A1"><f>1+1</f><v>2</v></c>', "pd.read_excel('right.xlsx')", []),
        ('<c r="A1"><f>1+1</f><v>0</v></c>', "pd.read_excel('right.xlsx')", ["uncached-formulas error"]),
        ('<c r="A1" t="str"><f>""</f><v></v></c>', "pd.read_excel('right.xlsx')", []),
    ],
)
def test_formulas_that_tests_read_as_none_are_reported(
    write_files, run_lint, cell_xml, source, expected_findings
):
    files = {
        "t/task.md": "Add the totals.",
        "t/verifier/test_totals.py": source,
        "t/verifier/right.xlsx": build_workbook(cell_xml),
        "t/verifier/corrupt.xlsx": "text",
    }
    assert run_lint(write_files(files) / "t") == expected_findings
