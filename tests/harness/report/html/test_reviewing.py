"""Reviews and runs in progress in `proctor view`."""

import json
import subprocess
import sys
import threading
import time

import httpx

from proctor.results.store import Run
from tests.support.report_pages import get_report_url, read_table_rows, read_texts
from tests.support.scripted_model import ScriptedModel, ScriptedReply

UNTRUSTED_NOTE = "<img src=x onerror=alert(1)> next"


def test_review_requires_token_same_origin_and_small_json_body(run_quiz, start_server):
    run = run_quiz("oracle")
    server = start_server(run.folder)
    [run_key] = server.history.directory_by_run_key
    url = f"{server.url}runs/{run_key}/review/0-0-1"
    review = {"started_at": run.results[0].started_at.isoformat(), "verdict": "fail", "note": ""}
    rejected_requests = [
        (403, url.replace(server.token, "other"), {}, {}),
        (403, url, {"Host": "example.com", "Origin": "http://example.com"}, {}),
        (403, url, {"Origin": "http://127.0.0.1:1"}, {}),
        (403, url, {"Origin": "null"}, {}),
        (415, url, {"Content-Type": "text/plain"}, {}),
        (413, url, {}, {"note": "x" * 140_000}),
        (400, url, {}, {"note": "x" * 10_001}),
        (400, url, {}, {"verdict": "maybe"}),
        (400, url, {}, {"started_at": "2020-01-01T00:00:00Z"}),
        (400, url.replace("0-0-1", "0-0-2"), {}, {}),
    ]
    with httpx.Client(trust_env=False) as client:
        for status_code, request_url, headers, fields in rejected_requests:
            assert client.post(request_url, headers=headers, json=review | fields).status_code == status_code
        assert "access-control-allow-origin" not in client.options(url).headers
        assert not (run.folder / "reviews.jsonl").exists()
        assert client.post(url, json=review).json()["reviews"]["trials"][0]["disputed"]


def test_review_in_page_is_stored_exported_and_saved_into_task(page, run_quiz, start_server, tmp_path):
    run = run_quiz("oracle")
    server = start_server(run.folder)
    page.goto(server.url)
    page.click("#runs a.name")
    page.click("#tasks a.name >> text=quiz/c")
    page.locator("#review textarea").press_sequentially("np")  # Both are keyboard shortcuts.
    page.go_back()
    page.click("#tasks a.name >> text=quiz/c")
    assert page.input_value("#review textarea") == "np"
    page.fill("#review textarea", UNTRUSTED_NOTE)
    page.click("#review button[value=pass]")
    page.click("text=Save into task")
    page.get_by_text("Saved as a trial that must pass").wait_for()
    assert read_texts(page, ".review .prose") == [UNTRUSTED_NOTE]
    [saved_path] = tmp_path.glob(".proctor/saved-trials/quiz.json/c/*/trial.json")
    assert json.loads(saved_path.read_text())["notes"] == [UNTRUSTED_NOTE]

    server.shutdown()
    server.server_close()
    page.goto(get_report_url(run))
    assert read_table_rows(page, "#reviews")[1][1:] == [
        "Failed",
        "Should passDisputed",
        f"reviewer: {UNTRUSTED_NOTE}",
    ]
    assert "agrees with reviewers on 0 of 1 trial" in page.inner_text("#reviews")
    page.click("#reviews a.name")
    assert read_texts(page, ".review .prose") == [UNTRUSTED_NOTE]
    assert page.locator("#review textarea").count() == 0


def test_page_follows_run_until_its_process_is_killed(page, start_server, run_main, tmp_path, monkeypatch):
    cases = [{"id": f"c{index:03}", "prompt": "Well?", "expected": {"answer": "yes"}} for index in range(150)]
    (tmp_path / "quiz.json").write_text(json.dumps({"cases": cases}))
    gates = [threading.Event() for _ in range(4)]
    command = [sys.executable, "-m", "proctor", "run", "quiz.json", "--out", "run", "--jobs", "1"]
    command += ["--agent", "model", "--model", "gpt-4o-mini"]

    def finish_trial(index):
        gates[index].set()
        wait_for_request_count(index + 2)

    def wait_for_request_count(count):
        while len(model.requests) < count:
            assert process.poll() is None
            time.sleep(0.02)

    with ScriptedModel(*(ScriptedReply("no", gate=gate) for gate in gates)) as model:
        for name, value in model.env.items():
            monkeypatch.setenv(name, value)
        process = subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL)
        try:
            wait_for_request_count(1)
            page.goto(start_server(tmp_path / "run").url)
            assert read_texts(page, "#runs .badge") == ["Running"]
            page.click("#runs a.name")
            assert read_texts(page, "#progress .legend span") == ["1 running", "149 pending"]
            assert read_texts(page, ".running-trials b") == ["quiz/c000"]
            assert "in progress: 1 running, 149 pending" in run_main("results", "run")[1]

            page.fill("#tasks input", "quiz")
            page.wait_for_function("() => !isSearchIndexPending()")
            page.click("#tasks .show-more")
            page.focus("#tasks input")
            row = page.locator("#tasks a.name >> text=quiz/c120")
            row.evaluate("node => node.scrollIntoView({block: 'center'})")
            row_top = row.bounding_box()["y"]
            finish_trial(0)
            page.get_by_text("1 of 150 trials finished").wait_for()
            assert abs(row.bounding_box()["y"] - row_top) < 1
            assert page.evaluate("document.activeElement.value") == "quiz"

            row.select_text()
            finish_trial(1)
            page.wait_for_function("() => pageData.progress.counts.failed === 2")
            assert page.evaluate("String(getSelection())") == "quiz/c120"

            page.click("#tasks a.name >> text=quiz/c000")
            page.fill("#review textarea", "Half a")
            finish_trial(2)
            page.wait_for_function("() => pageData.progress.counts.failed === 3")
            page.keyboard.type(" note")
            assert page.input_value("#review textarea") == "Half a note"
            page.go_back()
            page.get_by_text("3 of 150 trials finished").wait_for()
        finally:
            process.kill()
            process.wait()
            for gate in gates:
                gate.set()
    page.get_by_text("the run was interrupted").wait_for()
    assert page.locator("#progress").count() == 0
    assert Run.open(tmp_path / "run").record.stopped == "interrupted"
