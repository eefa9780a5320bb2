"""Loading Supersimple suites."""

from proctor.tasks.loader import load

SUITE = """
    id: revenue
    name: Revenue
    attempts: 3
    requiredPasses: 2
    judgeGuidance: Any language.
    cases:
      - id: arr
        prompt: What is ARR?
        judgeGuidance: Round freely.
        sources: [dwh]
        research: true
        checks:
          - {id: figure, type: judge_final_answer, criterion: Gives ARR., expected: 2.50}
          - {id: method, type: judge_thread, criterion: Uses the metric.}
"""


def test_suite_loads_checks_sources_and_camel_case_settings(write_file, get_load_error):
    [task] = load([write_file("s.yaml", SUITE)])
    assert (task.key, task.attempts, task.required_passes) == ("revenue/arr", 3, 2)
    assert task.context == {"sources": ["dwh"], "research": True}
    assert task.expected.judge_guidance == "Any language.\n\nRound freely."
    assert [(check.type, check.expected) for check in task.expected.judge] == [
        ("judge_final_answer", "2.50"),
        ("judge_thread", None),
    ]
    suite_with_tools = (
        SUITE + "    tools: {dwh_query: {response: 1}, dwhx: {response: 1}, slack: {response: 1}}"
    )
    assert list(load([write_file("s.yaml", suite_with_tools)])[0].tools) == ["dwh_query"]
    assert "did you mean 'slack'?" in get_load_error(
        write_file("s.yaml", suite_with_tools.replace("[dwh]", "[slak]"))
    )
    assert "s.yaml:12: " in get_load_error(write_file("s.yaml", SUITE.replace("id: method", "id: figure")))
    assert "did you mean 'requiredPasses'?" in get_load_error(
        write_file("s.yaml", SUITE.replace("Passes", "Pass"))
    )
