"""Previews and diffs of documents, audio and video, in Chromium."""

import base64
import io
import json
import wave

import pytest

from proctor.report.html import documents
from tests.support.documents import GIF, build_docx, build_notebook, build_paragraph, build_pdf, build_pptx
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

SAMPLE_RATE = 48_000
MARKDOWN = f"""# Title

{XSS_PAYLOAD} [link](https://example.invalid) ![logo](https://example.invalid/a.png) ![local](/etc/a.png)

| a | b |
|---|---|
| 1 | 2 |
"""


def build_wav(duration_sec):
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes(bytes(2 * SAMPLE_RATE * duration_sec))
    return buffer.getvalue()


def build_comparable_files(total):
    return {
        "report.docx": build_docx(build_paragraph("Summary", style="Heading1") + build_paragraph(total)),
        "report.pdf": build_pdf(total),
        "book.ipynb": build_notebook(
            MARKDOWN,
            {"output_type": "stream", "text": total},
            {"output_type": "display_data", "data": {"text/html": XSS_PAYLOAD, "text/plain": "<HTML>"}},
            {"output_type": "display_data", "data": {"image/gif": base64.b64encode(GIF).decode()}},
        ),
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("documents")
    expected_files = build_comparable_files("1200")
    agent_files = build_comparable_files("1300") | {
        "notes.md": MARKDOWN.encode(),
        "deck.pptx": build_pptx(),
        "corrupt.docx": bytes(10),
        "short.wav": build_wav(1),
        "long.wav": build_wav(60),
        "corrupt.mp4": XSS_PAYLOAD.encode(),
    }
    artifacts = [{"source": name, "expected": f"verifier/{name}"} for name in expected_files]
    task_files = {
        "task.md": f"---\nartifacts: {json.dumps([*artifacts, '/app'])}\n---\nMake files.".encode(),
        "verifier/expected.yaml": b"files: [notes.md]",
        "oracle/solve.sh": b"cp /oracle/files/* .",
        **{f"oracle/files/{name}": content for name, content in agent_files.items()},
        **{f"verifier/{name}": content for name, content in expected_files.items()},
    }
    for name, content in task_files.items():
        (root / "task" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "task" / name).write_bytes(content)
    sandbox = require_sandbox("docker" if get_unavailable_reason("bubblewrap") else "bubblewrap")
    with pytest.MonkeyPatch.context() as monkeypatch:  # The machine's load must not limit the previews.
        monkeypatch.setattr(documents, "MIN_REPORT_SEC", documents.MAX_TOTAL_SEC)
        return run_in_thread(root / "task", root / "out", agent="oracle", sandbox=sandbox)


@pytest.mark.parametrize("is_served", [False, True])
def test_documents_and_media_are_previewed(page, run, start_server, is_served):
    url = get_report_url(run)
    if is_served:
        server = start_server(run.folder)
        url = f"{server.url}runs/{next(iter(server.history.directory_by_run_key))}/"
    page.goto(f"{url}#task={run.record.tasks[0].key}")
    for name in "report.docx", "report.pdf", "book.ipynb":
        assert read_changed_lines(expand_file(page, name)) == [["-", "1200"], ["+", "1300"]]
    assert read_texts(expand_file(page, "report.docx", "Preview"), ".document h1") == ["Summary"]
    assert len(read_texts(expand_file(page, "deck.pptx"), ".document section")) == 2
    assert "not a valid docx file" in read_texts(expand_file(page, "corrupt.docx"), ".note")[0]
    for name in "notes.md", "book.ipynb":
        file = expand_file(page, name, "Preview")
        assert read_texts(file, ".document p")[0] == f"{XSS_PAYLOAD} link [image: logo] [image: local]"
        assert read_table_rows(file, ".document") == [["a", "b"], ["1", "2"]]
        assert not file.locator(".document :is(script, [href])").count()
    assert read_texts(file, "samp") == ["1300", "<HTML>"]
    assert file.locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 1

    for name, duration_sec in ("short.wav", 1), ("long.wav", 60):
        player = expand_file(page, name).locator("audio").element_handle()
        page.wait_for_function("player => player.readyState > 0", arg=player)
        assert player.is_visible()
        assert player.evaluate("player => [player.duration, player.seekable.end(0)]") == [duration_sec] * 2
    assert "cannot play this video" in read_texts(expand_file(page, "corrupt.mp4"), ".note")[0]


def test_preview_timeout_is_a_fraction_of_the_run_duration():
    assert list(map(documents.compute_report_timeout, [0, 10, 200, 3600])) == [5, 5, 10, 20]


def test_previews_stop_at_time_and_size_limits(tmp_path):
    previewer = documents.DocumentPreviewer(timeout_sec=1e-9)

    def build_preview(source, max_chars):
        (tmp_path / "a.md").write_text(source)
        return previewer.build_preview("a.md", str(tmp_path / "a.md"), max_chars)[0]

    assert build_preview("first", 1000)["text"] == "first"
    assert "open the trial in `proctor view`" in build_preview("second", 1000)["error"]
    assert build_preview("first", 1000)["text"] == "first"
    assert "size limit" in build_preview("first", 10)["error"]
