"""mocks.yaml and expected.yaml in a Harbor task."""


def test_mocks_and_checks_are_loaded_but_test_data_is_ignored(load_harbor_task):
    task = load_harbor_task(
        "", {"mocks.yaml": "tools: {look: {response: 1}}", "tests/expected.yaml": "answer: 42"}
    )
    assert list(task.tools) == ["look"] and task.expected and task.verifier
    assert load_harbor_task("", {"tests/test.sh": "diff /tests/expected.yaml /app/out.yaml"}).expected is None
    assert load_harbor_task("", {"tests/expected.yaml": "must_call: [look]"}).expected
