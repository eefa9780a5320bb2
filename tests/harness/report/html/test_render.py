"""The run and trial views of `report.html`."""

import json
import shlex
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from proctor.report.html import render, trials
from proctor.results.store import Run
from tests.support.report_pages import get_report_url, read_table_rows, read_texts, run_in_thread

XSS_PAYLOAD = "</script><!--<img src=x onerror=alert(1)>{script}"
SUITE = {
    "id": "shop",
    "system": "Refund nothing.",
    "attempts": 2,
    "state": {"paid": True},
    "tools": {
        "look": {"response": {"total": 12345678901234567891, "note": XSS_PAYLOAD}},
        "refund": {"set": {"state.paid": False}, "response": "done"},
    },
    "cases": [
        {"id": "greet", "prompt": "Say hello.", "tags": [XSS_PAYLOAD], "expected": {"answer": "hello"}},
        {"id": "refund", "prompt": f"Refund me. {XSS_PAYLOAD}", "expected": {"must_not_call": ["refund"]}},
        {"id": "tone", "prompt": "Be kind.", "difficulty": "hard", "expected": {"rubric": "It is kind."}},
        {"id": "outage", "prompt": "Break.", "expected": {"rubric": "Unanswerable."}},
    ],
}


class MockModelHandler(BaseHTTPRequestHandler):
    """Model `eager` calls `look` and `refund` on request, `passive` calls no tool, and `judge` fails all."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        request = json.loads(body)
        tool_result_count = sum(message["role"] == "tool" for message in request["messages"])
        message = {"role": "assistant", "content": f"hello \x1b[2J\u202e{XSS_PAYLOAD}"}
        if request["model"] == "judge":
            verdict = {
                "reasoning": f"It is curt. {XSS_PAYLOAD}",
                "verdict": "fail",
                "passed": False,
                "score": 0.2,
            }
            message["content"] = "no idea" if b"Unanswerable" in body else json.dumps(verdict)
        elif request["model"] == "eager" and b"Refund me" in body and tool_result_count < 3:
            call = {
                "name": ["look", "look", "refund"][tool_result_count],
                "arguments": json.dumps({"why": XSS_PAYLOAD}),
            }
            message |= {
                "content": None,
                "tool_calls": [{"id": f"c{tool_result_count}", "type": "function", "function": call}],
            }
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        reply = json.dumps({"choices": [choice], "usage": {"prompt_tokens": 20, "completion_tokens": 5}})
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(reply.encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("page")
    (root / "shop.json").write_text(json.dumps(SUITE))
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), MockModelHandler) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        patch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        patch.setenv("OPENAI_API_KEY", "none")
        options = {"agent": "model", "model": ["passive", "eager"], "judge_model": "judge", "sandbox": "none"}
        completed_run = run_in_thread(root / "shop.json", root / "out", seed=77, **options)
        server.shutdown()
    return completed_run


@pytest.fixture
def run_copy(run, tmp_path):
    return Run.open(shutil.copytree(run.folder, tmp_path / "copy"))


def read_task_names(page):
    return read_texts(page, "#tasks a.name")


def test_standalone_report_compares_agents_and_lists_failures_first(page, run, tmp_path):
    standalone_report = shutil.copy(run.folder / "report.html", tmp_path)
    page.goto(f"file://{standalone_report}")
    assert read_texts(page, ".agents h2") == ["passive", "eager"]
    assert read_texts(page, ".headline > b") == ["66.7%", "33.3%"]
    assert read_texts(page, ".headline .muted")[0] == "95% interval 20.8% to 93.9%"
    assert read_texts(page, ".legend span")[:3] == ["2 passed", "1 error", "1 failed"]
    assert "exit code 3" in read_texts(page, ".banner")[0]
    assert read_task_names(page) == ["shop/refund", "shop/tone", "shop/outage", "shop/greet"]
    assert read_texts(page, "#tasks .badge")[:2] == ["Passed", "Failed"]
    page.get_by_text("shop/refund").click()
    assert read_texts(page, "[aria-current]") == ["✕eager", "✕Attempt 1"]


def test_search_and_filters_restrict_table_and_persist_across_navigation(page, run):
    page.goto(get_report_url(run))
    page.get_by_role("button", name=XSS_PAYLOAD).click()
    assert read_task_names(page) == ["shop/greet"]
    page.select_option("[name=tag]", "")
    page.select_option("[name=outcome]", "differs")
    assert read_task_names(page) == ["shop/refund"]
    page.select_option("[name=outcome]", "")
    page.keyboard.press("/")
    page.keyboard.type("KIND tone")  # The "n" must not trigger the keyboard shortcut.
    assert (read_task_names(page), read_texts(page, "[role=status]")) == (["shop/tone"], ["1 of 4 tasks"])
    page.get_by_text("shop/tone").click()
    page.get_by_text("Failure 1 of 4").wait_for()
    page.keyboard.press("Escape")
    assert read_task_names(page) == ["shop/tone"]


def test_filter_value_absent_from_run_is_shown_as_selected(page, run):
    page.goto(get_report_url(run) + "#outcome=regressed&tag=old")
    assert read_texts(page, "[role=status]") == ["0 of 4 tasks"]
    assert [page.input_value(f"[name={name}]") for name in ("outcome", "tag")] == ["regressed", "old"]


def test_next_failure_shortcut_visits_each_failure_once(page, run):
    page.goto(get_report_url(run))
    read_task_names(page)
    failed_trials = {
        (f"shop/{result.task}", result.agent, str(result.attempt))
        for result in run.results
        if result.status != "passed"
    }
    visited_trials = []
    for position in [*range(1, len(failed_trials) + 1), 1]:
        page.keyboard.press("n")
        page.get_by_text(f"Failure {position} of {len(failed_trials)}").wait_for()
        visited_trials.append(tuple(page.evaluate("Object.values(parseRoute())")))
    assert set(visited_trials) == failed_trials
    page.keyboard.press("p")
    page.get_by_text(f"Failure {len(failed_trials)} of").wait_for()


def test_clicking_failed_check_highlights_its_call(page, run):
    page.goto(f"{get_report_url(run)}#task=shop/refund&agent=eager&attempt=2")
    assert read_texts(page, ".step .kind") == ["Model", "Tool"] * 3 + ["Model"]
    assert read_texts(page, ".check.failed dd")[0] == "no call to refund"
    page.locator("#checks").get_by_text("must_not_call: refund").click()
    assert (
        read_texts(page, ".step[open] .step-title b")
        == read_texts(page, ".step.highlighted .step-title b")
        == ["refund"]
    )
    assert json.loads(read_texts(page, ".step.highlighted pre")[0]) == {"why": XSS_PAYLOAD}
    assert (
        read_table_rows(page, ".step.highlighted")[1:]
        == read_table_rows(page, "#state")[1:]
        == [["/paid", "true", "false"]]
    )

    page.get_by_text("Expand all").click()
    assert json.loads(read_texts(page, "[data-call='0'] pre")[1]) == SUITE["tools"]["look"]["response"]
    first_step, second_step = (
        read_texts(page.locator(".step.model").nth(index), ".body")[0] for index in (0, 1)
    )
    assert "Refund me" in first_step and "→ look" in first_step
    assert "Refund me" not in second_step and "12345678901234567891" in second_step


def test_markup_from_agent_or_task_is_rendered_as_text(page, run):
    page.goto(f"{get_report_url(run)}#task=shop/refund&agent=eager")
    assert read_texts(page, "#prompt > .prose") == [f"Refund me. {XSS_PAYLOAD}"]
    assert read_texts(page, "#answer .prose") == [rf"hello \x1b[2J\u202e{XSS_PAYLOAD}"]
    assert read_texts(page, ".turn .muted") == ["Refund nothing."]
    page.get_by_text("Expand all").click()
    assert not page.locator("img").count()


def test_trial_shows_judge_reasoning_and_error_reason(page, run):
    page.goto(f"{get_report_url(run)}#task=shop/tone")
    assert read_texts(page, ".check.failed dd")[-1] == f"It is curt. {XSS_PAYLOAD}"
    assert read_texts(page, ".step .kind") == ["Model", "Judge"]
    page.goto(f"{get_report_url(run)}#task=shop/outage")
    assert read_texts(page, ".banner.error .prose") == [
        next(result.reason for result in run.results if result.reason)
    ]


def test_rerun_command_includes_task_model_seed_and_attempt(page, run):
    page.goto(f"{get_report_url(run)}#task=shop/refund&agent=eager&attempt=2")
    arguments = shlex.split(read_texts(page, "#rerun code")[0])
    flag_values = [
        arguments[arguments.index(f"--{flag}") + 1] for flag in ("task", "model", "seed", "attempt")
    ]
    assert flag_values == ["shop/refund", "eager", "77", "2"]


def test_narrow_viewport_has_no_horizontal_overflow(page, run):
    page.set_viewport_size({"width": 360, "height": 700})
    for fragment, last_selector in ("", "#tasks"), ("#task=shop/refund&agent=eager", "#rerun"):
        page.goto(get_report_url(run) + fragment)
        page.wait_for_selector(last_selector)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_large_run_inlines_failures_and_writes_other_parts_to_files(page, run_copy, monkeypatch):
    monkeypatch.setattr(render, "PART_SIZE_CHARS", 1)
    monkeypatch.setattr(render, "MAX_INLINE_CHARS", 6000)
    render.write_html_report(run_copy)
    page.goto(f"{get_report_url(run_copy)}#task=shop/greet&agent=eager")
    assert read_texts(page, "#prompt > .prose") == ["Say hello."]
    shutil.rmtree(run_copy.folder / "report")
    page.reload()
    assert "Keep the report/ directory next to this page" in read_texts(page, ".banner")[0]
    page.goto(f"{get_report_url(run_copy)}#task=shop/tone")
    assert read_texts(page, "#prompt > .prose") == ["Be kind."]


def test_truncated_timeline_keeps_calls_referenced_by_checks(page, run_copy, monkeypatch):
    monkeypatch.setattr(trials, "MAX_STEPS_PER_KIND", 1)
    render.write_html_report(run_copy)
    page.goto(f"{get_report_url(run_copy)}#task=shop/refund&agent=eager")
    assert read_texts(page, ".step.tool .index") == ["1", "3"]
    assert "4 later steps omitted" in read_texts(page, "#timeline > .note")[0]


def test_corrupt_evidence_affects_only_that_trial(page, run_copy):
    (run_copy.folder / "trials/eager/shop/refund/1/evidence.json").write_text("{")
    render.write_html_report(Run.open(run_copy.folder))
    page.goto(f"{get_report_url(run_copy)}#task=shop/refund&agent=eager")
    assert "evidence.json cannot be read" in read_texts(page, ".banner")[0]


def test_corrupt_or_missing_trial_files_affect_only_that_trial(page, run_copy):
    (run_copy.folder / "trials/eager/shop/refund/1/trace.jsonl").write_text("[1]\n")
    (run_copy.folder / "trials/eager/shop/refund/1/artifacts/manifest.json").unlink()
    shutil.rmtree(run_copy.folder / "trials/passive/shop/greet")
    render.write_html_report(Run.open(run_copy.folder))
    page.goto(f"{get_report_url(run_copy)}#task=shop/refund&agent=eager")
    assert "trace.jsonl cannot be read; artifacts/manifest.json is missing" in read_texts(page, ".banner")[0]
    assert read_texts(page, ".step .kind") == ["Tool"] * 3
    page.goto(f"{get_report_url(run_copy)}#task=shop/greet")
    page.get_by_text("This task did not run.").wait_for()
