from proctor_mocks.tools import Tool
from proctor_verifier.expected import CallPattern, Expected


def test_copy_with_updated_fields_recomputes_cached_values():
    expected = Expected(rubric="It is polite.", files=["a.txt"])
    pattern, tool = CallPattern(tool="refund"), Tool(set={"state.count": 1})
    assert expected.has_judge_checks and expected.list_file_paths() == ["a.txt"]
    assert str(pattern) == "refund" and tool.has_side_effect

    copied = expected.model_copy(update={"rubric": None, "files": []})

    assert not copied.has_judge_checks and copied.list_file_paths() == []
    assert str(pattern.model_copy(update={"succeeded": True})) == "refund that succeeds"
    assert not tool.model_copy(update={"set": {}}).has_side_effect
    assert expected.has_judge_checks
