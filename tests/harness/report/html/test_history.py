"""Results across runs: the history views, baseline marks and regrades."""

from pathlib import Path

from proctor.report.html import history
from tests.support.report_pages import (
    get_report_url,
    read_table_rows,
    read_texts,
    run_in_thread,
    write_quiz_suite,
)


def test_history_compares_each_task_with_its_last_graded_result(page, run_quiz, start_server, tmp_path):
    run_quiz("oracle")
    run_quiz("nop", task=["a"])
    run_quiz("nop")
    page.goto(start_server(tmp_path / "runs").url)
    assert len(read_texts(page, "#runs a.name")) == 3
    page.get_by_role("link", name="quiz").click()
    assert read_table_rows(page, "#recent")[1:] == [
        ["b", "Failed↓ Regressed", "✓↓"],
        ["a", "Failed", "✓↓✕"],
        ["c", "Failed", "✕✕"],
    ]

    run_quiz("oracle")
    page.reload()
    assert [row[1] for row in read_table_rows(page, "#recent")[1:]] == [
        "Failed",
        "Passed↑ Fixed",
        "Passed↑ Fixed",
    ]
    pass_rates = page.locator(".point").evaluate_all(
        "points => points.map(point => point.title.split(': ')[1])"
    )
    assert pass_rates == ["66.7%", "0%", "0%", "66.7%"]
    page.locator(".point").nth(1).click()
    page.get_by_text("0 of 1 graded task passed").wait_for()
    page.locator("#recent a.selected").click()
    assert read_texts(page, "#answer .note") == ["The agent gave no answer."]


def test_task_edited_after_run_is_marked_outdated(page, run_quiz, start_server, tmp_path):
    run_quiz("oracle")
    write_quiz_suite(tmp_path / "quiz.json", a="yes", b="yes")
    (tmp_path / "quiz.json").write_text((tmp_path / "quiz.json").read_text().replace("Well?", "Now?", 1))
    url = f"{start_server(tmp_path / 'runs').url}#suite=quiz&agent=oracle"
    page.goto(url)
    assert [row[1] for row in read_table_rows(page, "#recent")[1:]] == [
        "Failed",
        "PassedChanged since this run",
        "Passed",
    ]

    run_quiz("oracle")
    (tmp_path / "quiz.json").unlink()  # The digest in the later run still reveals the change.
    page.reload()
    assert read_table_rows(page, "#recent")[1][:2] == ["a", "PassedChanged"]
    page.locator("#recent .outdated").click()
    assert "has changed since this run" in read_texts(page, ".banner")[0]
    assert read_texts(page, "#prompt .prose") == ["Well?"]


def test_outdated_task_is_detected_from_another_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_in_thread(
        write_quiz_suite(Path("quiz.json"), a="yes", b="yes"),
        tmp_path / "runs/1",
        agent="nop",
        sandbox="none",
    )
    write_quiz_suite(Path("quiz.json"), a="yes", b="no")
    monkeypatch.chdir("runs")
    write_quiz_suite(Path("quiz.json"), a="another", b="project")
    cells_by_task = history.RunHistory([tmp_path / "runs"]).get_suite_series("quiz", "nop")["tasks"]
    assert {key: is_outdated for key, [[_, _, is_outdated, *_]] in cells_by_task.items()} == {
        "quiz/a": False,
        "quiz/b": True,
    }


def test_series_of_old_run_ends_at_that_run(run_quiz, tmp_path, monkeypatch):
    monkeypatch.setattr(history, "MAX_SERIES_RUNS", 2)
    runs = [run_quiz(agent) for agent in ("oracle", "nop", "oracle", "oracle")]
    run_history = history.RunHistory([tmp_path / "runs"])
    marks = [
        [
            cell[1]
            for cell in run_history.build_task_series(run.record.tasks[0], run.results[0].agent, key)["cells"]
        ]
        for run, key in zip(runs, run_history.directory_by_run_key, strict=True)
    ]
    assert marks == [[None], [None, "regressed"], ["fixed", None], ["fixed", None]]


def test_regraded_trial_shows_earlier_verdict(page, run_quiz, run_cli, tmp_path):
    run = run_quiz("oracle")
    (tmp_path / "quiz.json").write_text((tmp_path / "quiz.json").read_text().replace('"yes"', '"aye"', 1))
    run_cli("regrade", run.folder)
    page.goto(f"{get_report_url(run)}#task=quiz/a")
    assert read_texts(page, "h1 .badge") + read_texts(page, "#checks .note .badge") == ["Failed", "Passed"]


def test_report_shows_baseline_marks(page, run_quiz):
    page.goto(get_report_url(run_quiz("nop", baseline=run_quiz("oracle").folder)))
    assert read_texts(page, "#tasks .mark") == ["↓ Regressed"] * 2
    assert "2 regressed. This may be noise" in read_texts(page, ".comparison")[0]
    assert "14 extra attempts cleared 0 of 2 flipped tasks" in read_texts(page, ".comparison")[1]
    page.goto(f"{page.url}#task=quiz/a&agent=nop&attempt=8")
    assert "Extra attempt 8" in read_texts(page, ".tabs [aria-current]")[0]


def test_corrupt_or_unfinished_run_does_not_hide_other_runs(page, run_quiz, start_server, tmp_path):
    (run_quiz("oracle").folder / "summary.json").unlink()
    (run_quiz("oracle").folder / "summary.json").write_text("{")
    page.goto(start_server(tmp_path / "runs").url)
    assert read_texts(page, "#runs .rate b") == ["66.7%"]
    assert "summary.json is corrupt" in read_texts(page, ".banner")[0]
