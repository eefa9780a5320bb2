"""The pytest plugin, in real pytest sessions."""

import subprocess
import sys

import pytest

PROJECT_FILES = {
    "pytest.ini": "[pytest]\naddopts = -p proctor.integrations.pytest_plugin --strict-markers",
    "tasks/shop.yaml": """
        tools: {refund: {response: ok}}
        cases:
          - {id: right, tags: [smoke], prompt: Refund 42., expected: {must_call: [refund], answer: done}}
          - {id: wrong, prompt: Refund 7., expected: {must_call: [{tool: refund, args: {id: 7}}]}}
        """,
    "tests/test_agent.py": """
        import pytest

        @pytest.mark.proctor("tasks")
        def test_all(episode):
            episode.call_tool("refund", {"id": 42})
            episode.grade("Done.")

        @pytest.mark.proctor("tasks", tag="smoke")
        def test_ungraded(episode):
            episode.call_tool("refund", {"id": 42})
        """,
}


def run_pytest(directory, *arguments):
    command = [sys.executable, "-m", "pytest", "-rA", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True).stdout


@pytest.mark.parametrize("arguments", [[], ["-n", "2"]], ids=["serial", "xdist"])
def test_each_selected_task_passes_or_fails_with_its_checks(write_files, arguments):
    output = run_pytest(write_files(PROJECT_FILES) / "tests", *arguments)
    assert "2 failed, 1 passed" in output
    assert "PASSED test_agent.py::test_all[shop/right]" in output
    assert "shop/wrong earned 0" in output and "id: expected 7, got 42" in output
    assert "FAILED test_agent.py::test_ungraded[shop/right]" in output


def test_invalid_task_file_is_a_collection_error_with_its_location(write_files):
    output = run_pytest(
        write_files(PROJECT_FILES | {"tasks/shop.yaml": "cases: [{id: a, prompt: b, expect: c}]"})
    )
    assert "shop.yaml:1" in output and "error" in output.splitlines()[-1]


def test_importing_the_plugin_loads_no_heavy_library():
    code = "import sys, proctor.integrations.pytest_plugin; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pydantic", "aiohttp", "yaml", "opentelemetry"} & set(modules)
