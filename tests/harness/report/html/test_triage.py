"""Failure groups, search and the side-by-side view, in the page and the terminal, on one real run."""

import json
import random
import shutil

import pytest

from proctor.report.alignment import align_calls
from proctor.report.html import search_index
from proctor.report.html.overview import index_trials
from proctor_verifier.evidence import Call
from tests.support.refund_runs import reply_with_mistakes, write_refund_suite
from tests.support.report_pages import get_report_url, read_texts, run_in_thread
from tests.support.scripted_model import ScriptedModel

CAUSES = [
    "must_call_with: refund wrong amount",
    "must_call_with: refund missing call to refund",
    "no_unexpected_writes unexpected send_voucher",
    "answer wrong content",
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run of the models `small` and `large`, whose baseline is an earlier run of `large`."""
    directory = tmp_path_factory.mktemp("refunds")
    suite_path = write_refund_suite(directory / "refunds.json", 10)
    with ScriptedModel(reply_with_mistakes) as model, pytest.MonkeyPatch.context() as monkeypatch:
        for name, value in model.env.items():
            monkeypatch.setenv(name, value)
        options = {"agent": "model", "sandbox": "none"}
        baseline = run_in_thread(suite_path, directory / "before", model=["large"], **options)
        return run_in_thread(
            suite_path, directory / "after", model=["small", "large"], baseline=baseline.folder, **options
        )


def test_causes_are_on_the_first_screen_and_filter_the_navigation(page, run):
    page.goto(get_report_url(run))
    assert read_texts(page, ".causes button") == CAUSES
    assert read_texts(page, ".causes .numeric") == ["5", "3", "2", "1"]
    box = page.locator("#causes").bounding_box()
    assert box["y"] + box["height"] < page.viewport_size["height"]
    page.get_by_text("1 suspect task").click()
    assert read_texts(page, "#tasks a.name:has(+ .suspect)") == ["refunds/order-1000"]
    page.select_option("[name=outcome]", "")
    page.get_by_role("button", name=CAUSES[2]).click()
    assert read_texts(page, "#tasks a.name") == ["refunds/order-1003", "refunds/order-1009"]
    page.click("#tasks a.name")
    page.get_by_text("Failure 1 of 2").wait_for()


def test_cause_filter_is_independent_of_the_order_of_causes(page, run):
    page.goto(get_report_url(run))
    page.get_by_role("button", name=CAUSES[2]).click()
    page.click("#tasks a.name")
    page.get_by_text("Failure 1 of 2").wait_for()
    page.evaluate("pageData = { ...pageData, causes: pageData.causes.slice(1) }")
    page.go_back()
    page.locator("#causes").wait_for()
    assert read_texts(page, ".causes button") == CAUSES[1:]
    assert read_texts(page, "#tasks a.name") == ["refunds/order-1003", "refunds/order-1009"]


@pytest.mark.parametrize("is_served", [False, True])
def test_search_finds_answers_arguments_and_results(page, run, start_server, is_served):
    url = get_report_url(run)
    if is_served:
        server = start_server(run.folder)
        (run_key,) = server.history.directory_by_run_key
        url = f"{server.url}runs/{run_key}/"
    page.goto(url)
    excerpts_by_query = {
        "sorry-10 order-1003": 'result of call 2{"code":"SORRY-10"}',
        '"refunded $27"': "answerI refunded $27.",
        "<img order-1009": 'call 2send_voucher {"note":"<img src=x onerror=alert(1)>\\u001b[2J"}',
    }
    for query, excerpt in excerpts_by_query.items():
        page.fill("[name=q]", query)
        assert read_texts(page, ".excerpt") == [excerpt]
    # The two phrases occur in the same task, but not in the same trial.
    page.fill("[name=q]", '"refunded $27" "about that"')
    page.get_by_text("No task matches").wait_for()


def test_search_index_omits_passed_trials_first(run, monkeypatch):
    monkeypatch.setattr(search_index, "MAX_INDEX_CHARS", 1500)
    trials = index_trials(run)
    index = search_index.build_search_index(run, trials)
    assert {trials[trial_id].result.status for trial_id in index["trials"]} == {"failed"}
    assert index["omitted_count"] == len(trials) - len(index["trials"])


def test_page_compares_with_another_agent_and_with_the_baseline(page, run):
    page.goto(f"{get_report_url(run)}#task=refunds/order-1002&agent=small")
    page.get_by_role("link", name="Compare").click()
    assert page.get_by_label("Compare with").input_value() == "1-1"
    page.get_by_label("Compare with").select_option("baseline")
    page.wait_for_url("**with=baseline*")
    assert read_texts(page, ".first mark") == ['  "amount": 2200', '  "amount": 22']
    page.goto(f"{get_report_url(run)}#task=refunds/order-1003&agent=small&with=1-1")
    page.get_by_text("No call", exact=True).wait_for()
    assert read_texts(page, "#compared-calls :is(summary b, .first b)") == [
        "1 identical call",
        "send_voucher",
        "1 identical call",
    ]


def test_viewer_finds_a_baseline_run_that_was_stored_after_it_started(run, start_server, tmp_path):
    server = start_server(shutil.copytree(run.folder, tmp_path / "after"))
    segments = ["runs", next(iter(server.history.directory_by_run_key)), "trial", "0-2-1"]
    assert server.get_resource(segments)["baseline"] is None
    shutil.copytree(run.folder.with_name("before"), tmp_path / "before")
    assert server.get_resource(segments)["baseline"]["status"] == "passed"


def format_alignment(left, right):
    """Return the pairs of two strings, in which each character is a tool's name, as in "aa b- cc"."""
    pairs = align_calls(*([Call(tool, {}, 0) for tool in tools] for tools in (left, right)))
    return " ".join(
        ("-" if pair.left is None else left[pair.left]) + ("-" if pair.right is None else right[pair.right])
        for pair in pairs
    )


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [("abc", "axc", "aa bx cc"), ("abc", "ac", "aa b- cc"), ("", "a", "-a"), ("axyd", "azd", "aa xz y- dd")],
)
def test_equal_calls_are_aligned_again_after_a_difference(left, right, expected):
    assert format_alignment(left, right) == expected


def test_page_and_terminal_align_calls_alike(page, run):
    rng = random.Random(1)
    cases = [["".join(rng.choices("abcd", k=rng.randrange(9))) for _ in range(2)] for _ in range(1000)]
    page.goto(get_report_url(run))
    page_alignments = page.evaluate(
        """cases => JSON.parse(cases).map((sides) =>
             alignCalls(...sides.map((tools) => [...tools].map((tool) => ({ call_key: tool }))))
               .map((pair) => pair.map((call) => call?.call_key ?? "-").join("")).join(" "))""",
        json.dumps(cases),
    )
    assert page_alignments == [format_alignment(*case) for case in cases]


@pytest.mark.parametrize(
    ("command", "exit_code", "expected_strings"),
    [
        (
            "failures",
            0,
            ["1. must_call_with: refund: wrong amount (5 trials of 4 tasks", "way: refunds/order-1000"],
        ),
        ("failures 4", 0, ["answer: wrong content (1 trial)", "refunds/order-1007"]),
        ("failures 5", 2, ["from 1 to 4"]),
        ("search SORRY-10 1009", 0, ['result of call 2: {"code":"SORRY-10"}', "Found in 1 of"]),
        ("search sorry-10 --agent large", 0, ["Found in 0 of 10 trials"]),
        ("diff order-1002 --with-agent large", 0, ["first difference at call 2", "2200} | 2. refund"]),
        ("diff order-1003 --with-run baseline", 0, ["large, attempt 1: passed", "before", "onerror"]),
        ("diff order-1003 --with-attempt 9", 2, ["has no attempt 9"]),
        ("diff order-*", 2, ["matches several tasks"]),
    ],
)
def test_command_output(run, run_main, monkeypatch, command, exit_code, expected_strings):
    monkeypatch.setenv("COLUMNS", "400")
    name, *arguments = command.split()
    actual_exit_code, output = run_main(name, run.folder, *arguments)
    assert actual_exit_code == exit_code
    for expected in expected_strings:
        assert expected in " ".join(output.split())
