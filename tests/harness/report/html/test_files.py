"""Artifact previews and diffs in the report, and their isolation from the page."""

import datetime
import http.client
import io
import json
import os
import random
import re
import shutil
import zipfile
from urllib.parse import urlsplit

import openpyxl
import pytest

from proctor.report.html import documents, files, render
from proctor.results.store import Run
from tests.support.documents import GIF
from tests.support.report_pages import (
    XSS_PAYLOAD,
    expand_file,
    get_report_url,
    read_changed_lines,
    read_table_rows,
    read_texts,
    run_in_thread,
)
from tests.support.sandbox_availability import get_unavailable_reason, require_sandbox

SVG = b"""<svg xmlns="http://www.w3.org/2000/svg" width="40" height="30" onload="alert('ran')">
<script>alert('ran')</script><rect width="40" height="30" fill="teal"/></svg>"""
PDF = b"""%PDF-1.1
1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj
2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj
3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 300 100]>>endobj
trailer<</Root 1 0 R>>"""
SELF_REPORTED_SPAN = {
    "name": "chat " + XSS_PAYLOAD,
    "traceId": "1" * 32,
    "spanId": "2" * 16,
    "startTimeUnixNano": "1",
}
SELF_REPORTED_SPAN["attributes"] = [{"key": "gen_ai.operation.name", "value": {"stringValue": "chat"}}]


def build_workbook(price):
    """Return an xlsx file, patched to contain a cached value and a shared formula as Excel writes them."""
    workbook = openpyxl.Workbook()
    original_buffer = io.BytesIO()
    edited_buffer = io.BytesIO()
    workbook.active.title = "Sales"
    workbook.active.append(["item", "price", "double", "sold"])
    workbook.active.append([XSS_PAYLOAD, price, "=1", datetime.date(2026, 10, 12)])
    workbook.active.append(["mug", 0.1 + 0.2, "=2", True])
    workbook.create_sheet("Notes")["B2"] = "=SUM(Sales!B2:B3)"
    workbook.save(original_buffer)
    with (
        zipfile.ZipFile(original_buffer) as original_archive,
        zipfile.ZipFile(edited_buffer, "w", zipfile.ZIP_DEFLATED) as edited_archive,
    ):
        for name in original_archive.namelist():
            shared_formula = (
                f'<f t="shared" ref="C2:C3" si="0">B2*2+$B$9+LOG10(1)&amp;"B2"</f><v>{2 * price}</v>'
            )
            xml = re.sub(r"<f>1</f><v ?(/>|></v>)", shared_formula, original_archive.read(name).decode())
            edited_archive.writestr(
                name, re.sub(r"<f>2</f><v ?(/>|></v>)", '<f t="shared" si="0"/><v>0.6</v>', xml)
            )
    return edited_buffer.getvalue()


def build_zip_bomb():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/workbook.xml", b" " * 65 * 1024**2)
    return buffer.getvalue()


AGENT_FILES = {
    "totals.json": b'{"b": 12345678901234567891, "a": [1.50, 3]}',
    "same.txt": b"as expected\n",
    "windows.txt": b"one\r\ntwo\r\n",
    "book.xlsx": build_workbook(5),
    "bomb.xlsx": build_zip_bomb(),
    "people.csv": '\ufeffname,note\r\n"Okafor, Ada","said ""hi""\nand left"\r\nBen,\r\n'.encode(),
    "wide.tsv": "a\tb\r\né\t2\r\n".encode(),
    "euros.csv": b"a;b\n1,5;2\n",
    "code.py": "print('\x1b[31m\u202e')\n".encode(),
    "page.html": XSS_PAYLOAD.encode(),
    "large.html": XSS_PAYLOAD.encode() + b"\n" + b"x" * 5 * 1024**2 + b"\nthe end\n",
    "large.gif": GIF + bytes(5 * 1024**2),
    "drawing.svg": SVG,
    "large.svg": SVG + b" " * 5 * 1024**2,
    "dot.gif": GIF,
    "paper.pdf": PDF,
    "page.pdf": XSS_PAYLOAD.encode(),
    "data.bin": bytes(range(256)),
    os.fsdecode(b"<b>odd #?%\xff.txt"): b"odd",
}
EXPECTED_FILES = {
    "totals.json": b'{"a": [1.50, 2],\n "b": 12345678901234567890}',
    "same.txt": AGENT_FILES["same.txt"],
    "windows.txt": b"one\ntwo\n",
    "book.xlsx": build_workbook(4),
    "absent.txt": b"never written\n",
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A real run that is moved and whose task is deleted, like a run downloaded from CI."""
    root = tmp_path_factory.mktemp("artifacts")
    artifacts = [{"source": name, "expected": f"verifier/{name}"} for name in EXPECTED_FILES]
    traces = json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [SELF_REPORTED_SPAN]}]}]})
    task_files = {
        "task.md": f"---\nartifacts: {json.dumps([*artifacts, '/app'])}\n---\nMake files.".encode(),
        "verifier/test.sh": b"echo 'the totals are <b>wrong</b>'; echo 0 > /logs/verifier/reward.txt",
        "oracle/solve.sh": b"cp /oracle/files/* . && ln -s same.txt link && python3 /oracle/spans.py",
        "oracle/spans.py": f"""import os
from urllib.request import Request, urlopen
url = os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] + "/v1/traces"
urlopen(Request(url, {traces.encode()!r}, {{"content-type": "application/json"}}))""".encode(),
        **{f"oracle/files/{name}": content for name, content in AGENT_FILES.items()},
        **{f"verifier/{name}": content for name, content in EXPECTED_FILES.items()},
    }
    for name, content in task_files.items():
        (root / "work/files" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "work/files" / name).write_bytes(content)
    sandbox = require_sandbox("docker" if get_unavailable_reason("bubblewrap") else "bubblewrap")
    with pytest.MonkeyPatch.context() as monkeypatch:  # The machine's load must not limit the previews.
        monkeypatch.setattr(documents, "MIN_REPORT_SEC", documents.MAX_TOTAL_SEC)
        run_in_thread(root / "work/files", root / "out", agent="oracle", sandbox=sandbox)
    shutil.rmtree(root / "work")
    return Run.open((root / "out").rename(root / "downloaded"))


@pytest.fixture
def trial_page(page, run):
    page.goto(f"{get_report_url(run)}#task={run.record.tasks[0].key}")
    return page


def download_file(page, file):
    with page.expect_download() as download:
        file.get_by_text("Download", exact=True).click()
    return download.value.path().read_bytes()


def test_artifact_is_diffed_against_expected_file(trial_page):
    assert read_changed_lines(expand_file(trial_page, "totals.json")) == [
        ["-", "    2"],
        ["+", "    3"],
        ["-", '  "b": 12345678901234567890'],
        ["+", '  "b": 12345678901234567891'],
    ]
    assert read_texts(expand_file(trial_page, "same.txt"), ".badge") == ["Same as expected"]
    assert "only in line endings" in read_texts(expand_file(trial_page, "windows.txt"), ".note")[0]
    missing_file = expand_file(trial_page, "absent.txt")
    assert (read_texts(missing_file, ".badge"), read_table_rows(missing_file, ".lines")) == (
        ["Missing"],
        [["1", "never written"]],
    )


def compute_lcs_length(old_lines, new_lines):
    """Return the length of the longest common subsequence, by dynamic programming."""
    lengths = [0] * (len(new_lines) + 1)
    for old_line in old_lines:
        previous_lengths = lengths[:]
        for index, new_line in enumerate(new_lines):
            if old_line == new_line:
                lengths[index + 1] = previous_lengths[index] + 1
            else:
                lengths[index + 1] = max(previous_lengths[index + 1], lengths[index])
    return lengths[-1]


def test_diff_is_a_shortest_edit_script(trial_page):
    rng = random.Random(1)
    pairs = [[rng.choices("abc", k=rng.randrange(9)) for _ in range(2)] for _ in range(400)]
    edit_scripts = trial_page.evaluate("pairs => pairs.map(pair => computeEditScript(...pair))", pairs)
    for (old_lines, new_lines), edits in zip(pairs, edit_scripts, strict=True):
        assert [line for sign, line in edits if sign != "+"] == old_lines
        assert [line for sign, line in edits if sign != "-"] == new_lines
        assert sum(sign == " " for sign, _ in edits) == compute_lcs_length(old_lines, new_lines)


def test_workbook_shows_values_formulas_and_diff(trial_page):
    workbook = expand_file(trial_page, "book.xlsx")
    assert [line[:13] for _, line in read_changed_lines(workbook)] == [
        "Sales!B2: 4",
        "Sales!C2: 8  ",
        "Sales!B2: 5",
        "Sales!C2: 10 ",
    ]
    assert read_table_rows(expand_file(trial_page, "book.xlsx", "Values"), ".grid")[2:] == [
        ["2", XSS_PAYLOAD, "5", "10", "2026-10-12"],
        ["3", "mug", "0.3", "0.6", "TRUE"],
    ]
    formulas = read_texts(expand_file(trial_page, "book.xlsx", "Formulas"), ".formula")
    assert formulas == ['=B2*2+$B$9+LOG10(1)&"B2"', '=B3*2+$B$9+LOG10(1)&"B2"']
    assert read_table_rows(expand_file(trial_page, "book.xlsx", "Notes"), ".grid") == [
        ["", "A", "B"],
        ["2", "", "=SUM(Sales!B2:B3)"],
    ]
    assert "decompresses to more than 64 MB" in read_texts(expand_file(trial_page, "bomb.xlsx"), ".note")[0]


def test_text_csv_and_pdf_artifacts_are_previewed_inline(trial_page):
    assert read_table_rows(expand_file(trial_page, "people.csv"), ".grid") == [
        ["1", "name", "note"],
        ["2", "Okafor, Ada", 'said "hi"\nand left'],
        ["3", "Ben", ""],
    ]
    assert read_table_rows(expand_file(trial_page, "wide.tsv"), ".grid") == [["1", "a", "b"], ["2", "é", "2"]]
    assert read_table_rows(expand_file(trial_page, "euros.csv"), ".grid") == [
        ["1", "a", "b"],
        ["2", "1,5", "2"],
    ]
    assert read_table_rows(expand_file(trial_page, "code.py"), ".lines") == [
        ["1", r"print('\x1b[31m\u202e')"]
    ]
    assert read_table_rows(expand_file(trial_page, "large.html"), ".lines")[-1][1] == "the end"
    assert "no preview" in read_texts(expand_file(trial_page, "data.bin"), ".note")[0]
    assert download_file(trial_page, expand_file(trial_page, "data.bin")) == AGENT_FILES["data.bin"]
    assert ["/app/link", "the file is a symbolic link"] in read_table_rows(trial_page, "#artifacts .list")
    with trial_page.expect_event("framenavigated", lambda frame: frame.url.startswith("chrome-extension:")):
        expand_file(trial_page, "paper.pdf")  # The event shows that Chromium's PDF viewer loaded it.


def test_clicking_failed_script_check_highlights_verifier_log(trial_page):
    trial_page.click(".check.failed .check-header")
    assert read_table_rows(trial_page, ".file.highlighted") == [["1", "the totals are <b>wrong</b>"]]


def test_self_reported_span_is_not_rendered_as_model_call(trial_page):
    assert (read_texts(trial_page, ".step .kind"), read_texts(trial_page, ".step b")) == (
        ["Self-reported"],
        [SELF_REPORTED_SPAN["name"]],
    )


@pytest.mark.parametrize("is_served", [False, True])
def test_artifacts_cannot_execute_scripts(page, run, start_server, is_served):
    server = start_server(run.folder)
    base_url = (
        f"{server.url}runs/{next(iter(server.history.directory_by_run_key))}/"
        if is_served
        else get_report_url(run)
    )
    page.goto(f"{base_url}#task={run.record.tasks[0].key}")
    assert read_table_rows(expand_file(page, "page.html"), ".lines") == [["1", XSS_PAYLOAD]]
    assert download_file(page, expand_file(page, "page.html")) == AGENT_FILES["page.html"]
    for name, width in ("drawing.svg", 40), ("large.svg", 40), ("dot.gif", 1), ("large.gif", 1):
        image = expand_file(page, name).locator("img")
        assert image.evaluate("image => image.decode().then(() => image.naturalWidth)") == width
    expand_file(page, "page.pdf")
    large_file = expand_file(page, "large.html")
    if not is_served:  # A link would open it as a page.
        assert not large_file.locator("a").count()
        return
    assert download_file(page, large_file) == AGENT_FILES["large.html"]
    for name in "page.html", "drawing.svg":
        with page.expect_download():
            page.evaluate("url => location.href = url", f"{run.results[0].folder}/artifacts/app/{name}")


def test_files_outside_run_directory_are_neither_served_nor_embedded(run, start_server, tmp_path):
    run_directory = shutil.copytree(run.folder, tmp_path / "run", copy_function=os.link)
    (tmp_path / "secret").write_text("secret")
    app_directory = f"{run.results[0].folder}/artifacts/app"
    (run_directory / app_directory / "code.py").unlink()
    (run_directory / app_directory / "code.py").symlink_to(tmp_path / "secret")
    server = start_server(run_directory)
    base_url = f"{urlsplit(server.url).path}runs/{next(iter(server.history.directory_by_run_key))}"

    def fetch_path(path):
        connection = http.client.HTTPConnection(*server.server_address)
        connection.request("GET", f"{base_url}/{path}")
        response = connection.getresponse()
        return response.status, response.read()

    artifact_by_name = {
        file["name"]: file for file in json.loads(fetch_path("trial/0-0-1")[1])["files"]["artifacts"]
    }
    assert artifact_by_name["/app/code.py"] == {"name": "/app/code.py", "missing": True}
    assert fetch_path(next(file["url"] for name, file in artifact_by_name.items() if "odd" in name)) == (
        200,
        b"odd",
    )
    for path in (
        f"{app_directory}/code.py",
        "trials/../../secret",
        "trials/..%2F..%2Fsecret",
        "trials/%00",
        "trials",
    ):
        assert fetch_path(path)[0] == 404


def test_files_over_run_size_limit_are_still_listed(page, run, tmp_path, monkeypatch):
    run_copy = Run.open(shutil.copytree(run.folder, tmp_path / "run", copy_function=os.link))
    monkeypatch.setattr(files, "MAX_RUN_BYTES", 0)
    render.write_html_report(run_copy)
    page.goto(f"{get_report_url(run_copy)}#task={run.record.tasks[0].key}")
    assert "the report reached its size limit" in read_texts(expand_file(page, "people.csv"), ".note")[0]
    assert read_texts(expand_file(page, "same.txt"), ".badge") == ["Same as expected"]
