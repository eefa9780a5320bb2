"""Error reporting across several paths."""


def test_errors_from_all_files_are_reported_together_up_to_limit(write_file, get_load_error, tmp_path):
    write_file("a.yaml", "cases: [")
    write_file("b.json", {"cases": [{"id": number, "prompt": "Hi"} for number in range(100)]})
    lines = get_load_error(tmp_path / "absent", tmp_path).split("\n")
    assert [line.split(":")[0] for line in lines[:3]] == ["absent", "a.yaml", "b.json"]
    assert len(lines) == 26 and "and more" in lines[-1]
