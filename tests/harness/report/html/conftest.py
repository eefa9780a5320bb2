import shutil
import threading
from contextlib import ExitStack

import pytest

from proctor.report.html.server import ReportServer
from tests.support.report_pages import run_in_thread, write_quiz_suite

LOCAL_URL_PREFIXES = ("file:", "data:", "blob:", "chrome", "http://127.0.0.1:")


@pytest.fixture(scope="module")  # With a wider scope, Playwright's event loop would break other tests.
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    executable_path = shutil.which("chromium") or shutil.which("google-chrome")
    if not executable_path:
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=executable_path)


@pytest.fixture(scope="module")
def shared_page(browser):
    return browser.new_page()


@pytest.fixture
def page(shared_page):
    """A blank page. A script error, dialog, CSP violation or external request fails the test."""
    violations = []

    def record_page_error(error):
        violations.append(error.stack)

    def record_dialog(dialog):
        violations.append(dialog.message)
        dialog.dismiss()

    def record_csp_violation(message):
        if "Content Security Policy" in message.text:
            violations.append(message.text)

    def record_external_request(request):
        if not request.url.startswith(LOCAL_URL_PREFIXES):
            violations.append(request.url)

    listeners = {
        "pageerror": record_page_error,
        "dialog": record_dialog,
        "console": record_csp_violation,
        "request": record_external_request,
    }
    shared_page.goto("about:blank")
    shared_page.set_viewport_size({"width": 1280, "height": 720})
    for event, listener in listeners.items():
        shared_page.on(event, listener)
    yield shared_page
    for event, listener in listeners.items():
        shared_page.remove_listener(event, listener)
    assert not violations


@pytest.fixture
def start_server():
    """start_server(directory) serves the runs in `directory` as `proctor view` does. Returns the server."""
    with ExitStack() as stack:

        def start_server(directory):
            server = stack.enter_context(ReportServer([directory]))
            threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
            stack.callback(server.shutdown)
            return server

        yield start_server


@pytest.fixture
def run_quiz(tmp_path):
    """run_quiz(agent, **options) runs `quiz.json` into a new directory under `runs/`."""
    suite_path = write_quiz_suite(tmp_path / "quiz.json", a="yes", b="yes", c="no")

    def run_quiz(agent, **options):
        run_count = len(list(tmp_path.glob("runs/*")))
        return run_in_thread(
            suite_path, tmp_path / "runs" / str(run_count), agent=agent, sandbox="none", **options
        )

    return run_quiz
