from proctor_mocks.values import Change, compute_diff


def test_compute_diff_reports_innermost_changes_with_escaped_pointers():
    assert compute_diff({"a/b": 1, "l": [1, 2, 3], "x": None}, {"a/b": True, "l": [2, 3], "y": 1}) == [
        Change("/a~1b", "replace", 1, True),
        Change("/l/0", "remove", before=1),
        Change("/x", "remove"),
        Change("/y", "add", after=1),
    ]
