"""Writes the exports and the HTML report into a run directory."""

import fcntl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from proctor.report.csv_table import render_csv
from proctor.report.junit import render_junit
from proctor.report.markdown import render_markdown
from proctor.report.summary_json import render_summary_json
from proctor.results.run_lock import try_read_lock
from proctor.results.store import Run, is_unfinished
from proctor.utils.atomic_write import write_atomically

_LOCK_RETRY_INTERVAL_SEC = 0.2


class ExportFormat(NamedTuple):
    file_name: str
    render: Callable[[Run], str]


EXPORT_FORMATS = {
    "json": ExportFormat("summary.json", render_summary_json),
    "junit": ExportFormat("junit.xml", render_junit),
    "markdown": ExportFormat("summary.md", render_markdown),
    "csv": ExportFormat("results.csv", render_csv),
}
"""Keyed by the value of --format."""


def write_run_reports(run: Run, log: Callable[[str], None]) -> None:
    """Write every export and `report.html`. A failure is passed to `log` and does not stop the others."""
    for export_format in EXPORT_FORMATS.values():
        path = run.folder / export_format.file_name
        with _log_write_failure(path, log):
            path.unlink(missing_ok=True)  # If rendering fails, a stale file would report outdated verdicts.
            write_atomically(path, export_format.render(run))
    report_path = run.folder / "report.html"
    with _log_write_failure(report_path, log):
        report_path.unlink(missing_ok=True)
        # Imported here to keep start-up fast.
        from proctor.report.html.render import write_html_report

        write_html_report(run)


def rewrite_run_reports(run_directory: Path, log: Callable[[str], None]) -> None:
    """Write the reports of a stored run again, after a review. An unfinished run writes them at its end."""
    while not is_unfinished(run_directory):
        with try_read_lock(run_directory) as is_acquired, (run_directory / "run.json").open("rb") as file:
            if is_acquired:
                fcntl.flock(file, fcntl.LOCK_EX)  # Reviewers write in turn, so the last reads every review.
                write_run_reports(Run.open(run_directory), log)
                return
        time.sleep(_LOCK_RETRY_INTERVAL_SEC)


@contextmanager
def _log_write_failure(path: Path, log: Callable[[str], None]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log(f"Cannot write {path}: {error!r}. The trial results are stored.")
