import json
import re

from proctor.authoring.check.report import print_reports


def test_one_cause_in_many_cases_is_printed_once(write_json_suite, run_check, capsys):
    tools = {name: {"writes": True, "response": "ok"} for name in ("refund", "close")}
    cases = [
        {
            "expected": {"must_call": [tool]},
            "oracle": {"calls": [{"tool": tool, "args": {"order": index}}]},
            "prompt": f"Handle order {index}.",
            "metadata": {"proctor_ignore": ["dump-passes", "extra-write"]},
        }
        for index, tool in enumerate(["refund"] * 8 + ["close"] * 2)
    ]
    reports = run_check(write_json_suite(*cases, tools=tools))
    capsys.readouterr()

    print_reports(reports, validated=True, as_json=False)
    output = capsys.readouterr().out
    assert re.findall(r"error \[argument-changed\] (\S+)", output) == ["s/c0", "s/c8", "s/c9"]
    assert "same cause in 7 other tasks: s/c1, s/c2, s/c3, s/c4, s/c5 and 2 more" in output
    assert "errors: 10; 2 causes" in output

    print_reports(reports, validated=True, as_json=True)
    document = json.loads(capsys.readouterr().out)
    assert [(cause["cause"], len(cause["tasks"])) for cause in document["causes"]] == [
        ("refund", 8),
        ("close", 2),
    ]
    assert [finding["cause"] for task in document["tasks"] for finding in task["findings"]] == [
        "refund"
    ] * 8 + ["close"] * 2
