"""The review log, agreement, and reviews in the exports."""

import csv
import io
import json
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from proctor.errors import UsageError
from proctor.report.publish import EXPORT_FORMATS
from proctor.report.reviews import describe_reviews
from proctor.results import reviews
from proctor.results.agreement import compute_agreements
from proctor.results.reviews import append_reviews, build_review, load_review_log
from proctor_verifier.evidence import Check
from tests.support.run_builders import CONTROL_CHARACTER_PATTERN, UNTRUSTED_STRINGS


def add_review(run, index, verdict, note="", reviewer="ada"):
    append_reviews(run.folder, [build_review(run.results[index], reviewer, verdict, note)])


def test_latest_verdict_counts_and_each_reviewer_keeps_one_review(build_run):
    run = build_run({"a": "F"})
    steps = [
        (("pass", "", "ada"), "pass", ["ada"]),
        (("fail", "", "bob"), "fail", ["ada", "bob"]),
        (("pass", "Sure.", "ada"), "pass", ["bob", "ada"]),
        ((None, "Unsure.", "ada"), "fail", ["bob", "ada"]),
        ((None, "", "bob"), None, ["ada"]),
    ]
    for arguments, expected_verdict, expected_reviewers in steps:
        add_review(run, 0, *arguments)
        [trial] = replace(run).reviewed_trials
        assert [review.reviewer for review in trial.reviews] == expected_reviewers
        assert (trial.verdict, trial.is_disputed) == (expected_verdict, expected_verdict == "pass")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_concurrent_threads_and_processes_lose_no_review(build_run):
    run = build_run({"a": "F"})

    def write_reviews(prefix):
        with ThreadPoolExecutor(4) as pool:
            list(
                pool.map(lambda index: add_review(run, 0, "pass", "é" * 9000, f"{prefix}{index}"), range(25))
            )

    processes = [multiprocessing.get_context("fork").Process(target=write_reviews, args=[p]) for p in "abc"]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert (len(run.reviewed_trials[0].reviews), run.review_log.invalid_line_numbers) == (75, [])


def test_truncated_line_is_reported_and_does_not_corrupt_next_review(build_run):
    run = build_run({"a": "F"})
    (run.folder / "reviews.jsonl").write_text('{"agent": "bo')
    add_review(run, 0, "pass")
    assert run.reviewed_trials[0].verdict == "pass"
    assert describe_reviews(run)[-1] == "reviews.jsonl has invalid lines, which are ignored: 1."


def test_oversized_review_and_symlinked_log_are_rejected(build_run, monkeypatch):
    run = build_run({"a": "F"})
    for note, reviewer in ("x" * 10_001, "ada"), ("\udcff", "ada"), ("", " "):
        with pytest.raises(UsageError, match="is invalid"):
            add_review(run, 0, "pass", note, reviewer)
    monkeypatch.setattr(reviews, "MAX_LOG_BYTES", 100)
    with pytest.raises(UsageError, match="would exceed"):
        add_review(run, 0, "pass")
    assert not load_review_log(run.folder).reviews_by_execution
    (run.folder / "reviews.jsonl").unlink()
    (run.folder / "reviews.jsonl").symlink_to("target")
    with pytest.raises(UsageError, match="symbolic link"):
        add_review(run, 0, "pass")
    assert not (run.folder / "target").exists()


def test_judge_agreement_counts_only_trials_that_the_judge_decided(build_run):
    judge_pass, judge_fail = (Check("rubric", passed, "", reasoning="") for passed in (True, False))
    other_failure = Check("must_call", False, "")
    cases = {
        "agreed-pass": ("P", [judge_pass], "pass"),
        "agreed-fail": ("F", [judge_fail], "fail"),
        "false-pass": ("P", [judge_pass], "fail"),
        "false-failure": ("F", [judge_fail], "pass"),
        "other-failure": ("F", [judge_pass, other_failure], "fail"),
        "no-judge": ("F", [other_failure], "pass"),
        "ungraded": ("E", [], "pass"),
        "note-only": ("P", [judge_pass], None),
    }
    run = build_run(
        {name: status for name, (status, _, _) in cases.items()},
        result_fields={name: {"checks": checks} for name, (_, checks, _) in cases.items()},
    )
    for index, (_, _, verdict) in enumerate(cases.values()):
        add_review(run, index, verdict, "A note.")
    counts = {
        grader: (agreement.trials, agreement.agreed, agreement.false_passes, agreement.false_failures)
        for grader, agreement in compute_agreements(run.reviewed_trials).items()
    }
    assert counts == {"reward": (6, 3, 1, 2), "judge": (4, 2, 1, 1)}
    assert describe_reviews(run)[1].startswith("The judge agrees with reviewers on 2 of 4 trials (50.0%;")


def test_exports_show_reviews_as_text(build_run):
    run = build_run({f"t{index}": "F" for index in range(len(UNTRUSTED_STRINGS))})
    for index, string in enumerate(UNTRUSTED_STRINGS):
        add_review(run, index, "pass", string, reviewer=string[:100])
    exports = {name: export_format.render(run) for name, export_format in EXPORT_FORMATS.items()}
    assert not CONTROL_CHARACTER_PATTERN.search("".join(exports.values()))

    entries = json.loads(exports["json"])["reviews"]
    assert [entry["reviews"][0]["note"] for entry in entries] == [note.strip() for note in UNTRUSTED_STRINGS]
    rows = list(csv.DictReader(io.StringIO(exports["csv"])))
    assert {(row["status"], row["review_verdict"], row["disputed"]) for row in rows} == {
        ("failed", "pass", "1")
    }
    assert rows[4]["reviews"].startswith("'=HYPERLINK")
    test_cases = ElementTree.fromstring(exports["junit"]).findall(".//testcase")
    assert [[child.tag for child in case] for case in test_cases] == [["failure", "system-out"]] * len(rows)
    note_lines = [
        line for line in exports["markdown"].partition("### Reviews")[2].split("\n") if "pass: " in line
    ]
    assert [line[:5] + line[-1] for line in note_lines] == ["  - ``"] * len(rows)
