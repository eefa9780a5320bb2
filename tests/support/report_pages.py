"""Helpers for tests that open the HTML report in a browser."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import proctor

XSS_PAYLOAD = "<script>alert('ran')</script><img src=x onerror=alert('ran')>"


def run_in_thread(paths, output_directory, **options):
    """Call `proctor.run` on another thread, because Playwright runs an event loop on this one."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(proctor.run, paths, proctor.Options(out=output_directory, **options)).result()


def write_quiz_suite(path, **oracle_answers):
    """Write the suite `quiz`, with one case for each of `oracle_answers`. Every case expects "yes"."""
    cases = [
        {"id": case_id, "prompt": "Well?", "expected": {"answer": "yes"}, "oracle": {"answer": answer}}
        for case_id, answer in oracle_answers.items()
    ]
    path.write_text(json.dumps({"id": "quiz", "cases": cases}))
    return path


def get_report_url(run):
    return (run.folder / "report.html").as_uri()


def read_texts(scope, selector):
    """Wait for `selector` in `scope`, a page or locator, and return the text of every match."""
    scope.locator(selector).first.wait_for()
    return scope.locator(selector).all_text_contents()


def read_table_rows(scope, selector):
    """Wait for table rows under `selector` in `scope`, and return the text of their cells."""
    rows = scope.locator(f"{selector} tr")
    rows.first.wait_for()
    return rows.evaluate_all("rows => rows.map(row => [...row.cells].map(cell => cell.textContent))")


def expand_file(page, name, tab_label=None):
    """Expand the file entry `name`, select `tab_label` if given, and return the entry's locator."""
    file = page.locator(".file").filter(
        has=page.locator(".name", has_text=re.compile(f"(^|/){re.escape(name)}$"))
    )
    file.evaluate("node => node.expand()")
    if tab_label:
        file.get_by_role("button", name=tab_label, exact=True).click()
    return file


def read_changed_lines(file):
    return [row[2:] for row in read_table_rows(file, ".lines") if row[2] in ("+", "-")]
