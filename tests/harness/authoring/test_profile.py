import json

import openpyxl
import pytest
from openpyxl.chart import BarChart
from openpyxl.worksheet.formula import ArrayFormula

from proctor import UsageError
from proctor.authoring.profile.artifact import profile_artifact
from proctor.authoring.profile.formatting import format_profile
from tests.support.documents import build_docx, build_paragraph


def test_json_is_profiled_by_path(write_files, run_cli):
    value = {"users": [{"id": 1, "tags": ["a"]}, {"id": 9.5, "tags": [], "a\x1b": None}]}
    value["by_id"] = {str(number): {"ok": True} for number in range(60)}
    write_files({"a.json": json.dumps(value)})
    profile = json.loads(run_cli("profile", "a.json", "--json").stdout)
    assert profile["depth"] == 4
    assert profile["paths"]["$.users[].id"]["types"] == {"integer": 1, "number": 1}
    assert profile["paths"]["$.users[].id"]["range"] == [1, 9.5]
    assert profile["paths"]["$.users[].tags"]["items"] == [0, 1]
    assert profile["paths"]["$.by_id.*.ok"]["values"] == {"true": 60}
    assert '$.users[]["a\\u001b"]' in run_cli("profile", "a.json").stdout


CSV_CONTENT = 'zip,price,note\n02134,1.5,"a,\nb"\n10115,-2,\n'


@pytest.mark.parametrize(
    "text",
    [
        CSV_CONTENT,
        "\ufeff" + CSV_CONTENT.replace("\n", "\r\n"),
        'sep=;\nzip;price;note\n02134;1.5;"a,\nb"\n10115;-2;\n',
        'zip\tprice\tnote\n02134\t1.5\t"a,\nb"\n10115\t-2\t\n',
        f"Sales,,\n\n{CSV_CONTENT},,\n",
    ],
)
def test_csv_is_profiled_by_column(write_files, text):
    profile = profile_artifact(write_files({"a.csv": text.encode()}) / "a.csv")
    assert profile["rows"] == 2
    assert {name: column["types"] for name, column in profile["columns"].items()} == {
        "zip": {"text": 1, "integer": 1},
        "price": {"number": 1, "integer": 1},
        "note": {"text": 1, "null": 1},
    }
    assert profile["columns"]["price"]["range"] == (-2, 1.5)


def test_ambiguous_number_is_profiled_as_text(write_files):
    profile = profile_artifact(write_files({"a.csv": "a;b\n1.180;1.18\n"}) / "a.csv")
    assert [column["types"] for column in profile["columns"].values()] == [{"text": 1}, {"number": 1}]


def test_workbook_formulas_are_counted_by_column(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Region", "Total"])
    for row in range(2, 6):
        workbook.active.append([f"r{row}", f'=SUMIFS(A:A,A:A,"IF(")+_xlfn.XLOOKUP(A{row},A:A,A:A)'])
    workbook.active["C2"] = ArrayFormula("C2:C3", "=SUM(A2:A3)")
    workbook.active.add_chart(BarChart())
    workbook.save(tmp_path / "a.xlsx")
    profile = profile_artifact(tmp_path / "a.xlsx")
    columns = profile["sheets"]["Sheet"]["columns"]
    assert (profile["charts"], profile["sheets"]["Sheet"]["rows"]) == (1, 4)
    assert columns["B Total"] == {"types": {"formula": 4}, "functions": {"SUMIFS": 4, "XLOOKUP": 4}}
    assert columns["C"]["functions"] == {"SUM": 1}
    assert profile["text"].startswith("## Sheet\nRegion\tTotal\nr2\t=SUMIFS(")
    assert "  B Total   formula x4; SUMIFS x4, XLOOKUP x4" in format_profile(profile)
    assert 'sheet "Sheet", rows 4, formulas without cached value 5' in format_profile(profile)


def test_workbook_over_extraction_limit_is_profiled_without_text(tmp_path, monkeypatch):
    workbook = openpyxl.Workbook()
    workbook.active.append([1, 2])
    workbook.save(tmp_path / "a.xlsx")
    monkeypatch.setattr("proctor.documents.extraction.MAX_FILE_BYTES", 0)
    profile = profile_artifact(tmp_path / "a.xlsx")
    assert (profile["sheets"]["Sheet"]["rows"], profile["text_error"]) == (1, "it is larger than 0 MB")


def test_text_profile_has_line_counts_and_headings(write_files):
    text = "---\na: b\n---\n# One #\n\n```\n# code\n```\nTwo\n---\n#tag\n"
    profile = profile_artifact(write_files({"a.md": text}) / "a.md")
    assert (profile["lines"], profile["blank_lines"]) == (11, 1)
    assert [tuple(heading.values()) for heading in profile["headings"]] == [(4, 1, "One"), (9, 2, "Two")]


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("a.xlsx", b"text", "cannot be read as a workbook"),
        ("a.json", b"{", "a.json:1: not valid JSON"),
        ("a.csv", b"", "has no header"),
        ("a.txt", "é".encode("utf-16"), "save the file as UTF-8"),
    ],
)
def test_malformed_file_raises_usage_error(write_files, name, content, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        profile_artifact(write_files({name: content}) / name)


@pytest.mark.parametrize(
    ("rows", "title_row_count", "row_count", "column_names"),
    [
        ([["Report"], [], ["Name", "Sum"], ["a", "=SUM(1,2)"]], 1, 1, ["A Name", "B Sum"]),
        ([["Exported today"], ["Source: shop"], ["Name", "Sum"], ["a", 1]], 2, 1, ["A Name", "B Sum"]),
        ([["Name"], ["a"], ["b"]], 0, 2, ["A Name"]),
        ([["Name"], ["a", 1]], 0, 1, ["A Name", "B"]),
        ([[1, 2], ["a", "b"]], 0, 2, ["A", "B"]),
        ([], 0, 0, []),
    ],
)
def test_title_rows_are_not_used_as_sheet_header(tmp_path, rows, title_row_count, row_count, column_names):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save(tmp_path / "a.xlsx")
    sheet = profile_artifact(tmp_path / "a.xlsx")["sheets"]["Sheet"]
    assert (sheet["rows_above_header"], sheet["rows"], list(sheet["columns"])) == (
        title_row_count,
        row_count,
        column_names,
    )


def test_document_is_profiled_by_its_extracted_text(write_files):
    content = build_docx(build_paragraph("Summary", style="Heading2") + build_paragraph("Total: 1", "200"))
    root = write_files({"a.docx": content, "corrupt.docx": content[:50]})
    profile = profile_artifact(root / "a.docx")
    assert (profile["kind"], profile["text"]) == ("docx", "## Summary\nTotal: 1200")
    assert profile["headings"] == [{"line": 1, "level": 2, "text": "Summary"}]
    with pytest.raises(UsageError, match="cannot be read: it is not a valid docx file"):
        profile_artifact(root / "corrupt.docx")
