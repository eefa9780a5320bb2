"""Writes `report.html`, a page that shows a run without a server or a network connection.

Python collects the data, and the scripts in `page/` render it. Trials are grouped into compressed parts that
the page decodes on demand, so it opens as quickly for 10,000 trials as for ten.
"""

from collections.abc import Iterator

from proctor.report.counterparts import BaselineTrialFinder
from proctor.report.html.files import FileEmbedder
from proctor.report.html.overview import build_run_data, index_trials, sort_passed_last
from proctor.report.html.reviewing import build_reviews_data
from proctor.report.html.search_index import SearchIndexBuilder
from proctor.report.html.template import compress_to_base64, render_data_block, render_page, serialize_json
from proctor.report.html.trials import build_trial_data
from proctor.report.trial_files import TrialFiles
from proctor.results.store import Run
from proctor.utils.atomic_write import write_atomically

PART_SIZE_CHARS = 256 * 1024
"""A part is complete once its uncompressed JSON reaches this length."""
MAX_INLINE_CHARS = 24 * 1024**2
"""The total length of the encoded parts in the page. Further parts are written to `report/`."""


def write_html_report(run: Run) -> None:
    """Write `report.html` in the directory of `run`, and any parts that do not fit in it to `report/`."""
    overflow_directory = run.folder / "report"
    for stale_path in overflow_directory.glob("part-*.js"):
        stale_path.unlink()
    part_index_by_trial_id: dict[str, int] = {}
    inline_blocks = []
    remaining_chars = MAX_INLINE_CHARS
    index_builder = SearchIndexBuilder()
    for part_index, part in enumerate(_iter_parts(run, index_builder)):
        part_index_by_trial_id |= dict.fromkeys(part, part_index)
        members = ",".join(f'"{trial_id}":{trial_json}' for trial_id, trial_json in part.items())
        payload = compress_to_base64("{" + members + "}")
        if len(payload) <= remaining_chars:
            remaining_chars -= len(payload)
            inline_blocks.append(render_data_block(f"part-{part_index}", payload))
        else:
            overflow_directory.mkdir(exist_ok=True)
            script = f'document.currentScript.payload = "{payload}";'
            write_atomically(overflow_directory / f"part-{part_index}.js", script)
    search_index = compress_to_base64(serialize_json(index_builder.build_index()))
    inline_blocks.append(render_data_block("search-index", search_index))
    page = render_page(
        build_run_data(run, part_index_by_trial_id) | {"reviews": build_reviews_data(run)}, inline_blocks
    )
    write_atomically(run.folder / "report.html", page)


def _iter_parts(run: Run, index_builder: SearchIndexBuilder) -> Iterator[dict[str, str]]:
    """Yield batches of trial JSON by trial id, and add each trial to `index_builder`."""
    duration = (run.record.finished_at or run.record.started_at) - run.record.started_at
    embedder = FileEmbedder(run.folder, duration.total_seconds())
    baseline_finder = BaselineTrialFinder(run)
    part: dict[str, str] = {}
    part_chars = 0
    for trial_id, (task, result) in sort_passed_last(index_trials(run)):
        files = TrialFiles(run.folder, result)
        index_builder.add_trial(trial_id, files)
        part[trial_id] = serialize_json(build_trial_data(run, task, files, embedder, baseline_finder))
        part_chars += len(part[trial_id])
        if part_chars >= PART_SIZE_CHARS:
            yield part
            part = {}
            part_chars = 0
    if part:
        yield part
