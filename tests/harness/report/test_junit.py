"""The JUnit XML export."""

from xml.etree import ElementTree

import pytest

from proctor.report.junit import render_junit
from proctor_verifier.evidence import Check
from tests.support.run_builders import UNTRUSTED_STRINGS


def test_junit_has_one_test_case_per_task(build_run):
    tasks = {"a": "PP", "b": "PF", "c": "EE", "d": "CS", "e": "SS"}
    result_fields = {"a": {"cost_usd": 1}, "b": {"checks": [Check("answer", False, "no")]}}
    root = ElementTree.fromstring(
        render_junit(build_run(tasks, result_fields=result_fields, thresholds={"max_cost_usd": 1}))
    )
    assert {test.get("name"): [child.tag for child in test] for test in root.iter("testcase")} == {
        "a": [],
        "b": ["failure"],
        "c": ["error"],
        "d": ["error"],
        "e": ["skipped"],
        "max_cost_usd": ["failure"],
    }
    assert [root[0].get(name) for name in ("tests", "failures", "errors", "skipped")] == ["6", "2", "2", "1"]
    assert root.find(".//failure").get("message") == "answer: no"


@pytest.mark.parametrize("status_code", "PFECS-")
@pytest.mark.parametrize("thresholds", [{}, {"pass_rate": 0}, {"max_p95_latency_ms": 1}])
def test_junit_reports_failure_whenever_exit_code_is_nonzero(build_run, status_code, thresholds):
    run = build_run(
        {"a": "P", "b": status_code}, thresholds=thresholds, result_fields={"a": {"latency_ms": 2}}
    )
    root = ElementTree.fromstring(render_junit(run))
    assert run.exit_code == 0 or int(root.get("failures")) + int(root.get("errors"))


def test_junit_escapes_untrusted_strings(run_with_untrusted_strings):
    root = ElementTree.fromstring(render_junit(run_with_untrusted_strings))
    assert len(list(root.iter("testcase"))) == len(UNTRUSTED_STRINGS)
    xml_content = "".join(root.itertext())
    assert UNTRUSTED_STRINGS[3] in xml_content and r"\x1b[2J" in xml_content
