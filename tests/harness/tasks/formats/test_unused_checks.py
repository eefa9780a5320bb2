"""Anything written as a check or a task is loaded, or is an error with its location."""

import pytest

from proctor.tasks.loader import load
from tests.support.task_files import HARBOR_FILES, MINIMAL_CASE

TEST_MODULE = "def test_total():\n    assert False\n"
REWARD_SCRIPT = "echo 0 > /logs/verifier/reward.txt"
NATIVE_TASK = {"task.md": "Go.", "verifier/expected.yaml": "answer: x"}
HARBOR_TASK = {"task.toml": "", "instruction.md": "Go.", **HARBOR_FILES}


@pytest.fixture
def write_task(write_file, tmp_path):
    def write_task(files, name="t"):
        for file_name, content in files.items():
            write_file(f"tasks/{name}/{file_name}", content)
        return tmp_path / "tasks"

    return write_task


@pytest.mark.parametrize(
    "checks",
    [
        "answer: #FF0000",
        "answer:",
        "answer: ~",
        "must_not_contain:",
        "rubric: null",
        "max_tool_calls:",
        "state: {color: }",
        "files: [{path: a, text: }]",
        "files: [{path: a, json: null}]",
        "must_not_call: [{tool: a, args: }]",
        "judge: [{id: a, criterion: b, min_score: }]",
    ],
)
def test_check_without_value_is_an_error(write_file, write_task, get_load_error, checks):
    suite = write_file(
        "s.yaml", f"cases:\n- id: a\n  prompt: Go.\n  expected:\n    min_length: 1\n    {checks}\n"
    )
    assert get_load_error(suite).startswith("s.yaml:6: ")
    for index, task in enumerate([NATIVE_TASK, HARBOR_TASK]):
        directory = write_task(task | {"verifier/expected.yaml": f"min_length: 1\n{checks}\n"}, str(index))
        assert get_load_error(directory / str(index)).startswith(f"tasks/{index}/verifier/expected.yaml:2: ")


def test_explicit_null_removes_a_suite_check_and_matches_in_a_pattern(write_file, get_load_error):
    suite = "expected: {answer: x}\ncases:\n- {id: a, prompt: Go., expected: {state: {a: null}, answer: %s}}"
    [task] = load(write_file("s.yaml", suite % "null"))
    assert (task.expected.answer, task.expected.state.raw) == ([], {"a": None})
    assert "has no value" in get_load_error(write_file("s.yaml", suite % ""))
    assert "has no value" in get_load_error(
        write_file("s.yaml", "thresholds: {max_cost_usd: }\n" + suite % "y")
    )


@pytest.mark.parametrize(
    ("task", "name", "content"),
    [
        (NATIVE_TASK, "verifier/output_test.py", TEST_MODULE),
        (NATIVE_TASK | {"verifier/test_a.py": TEST_MODULE}, "verifier/more/tests.py", TEST_MODULE),
        (NATIVE_TASK, "verifier/verify.py", "assert False"),
        (NATIVE_TASK, "verifier/score.sh", REWARD_SCRIPT),
        (NATIVE_TASK | {"verifier/test.sh": REWARD_SCRIPT}, "verifier/test_a.py", TEST_MODULE),
        (NATIVE_TASK | {"verifier/test.sh": "pytest /verifier/test_a.py"}, "verifier/test_b.py", TEST_MODULE),
        (NATIVE_TASK, "tests/test_a.py", TEST_MODULE),
        (NATIVE_TASK, "tests/test.sh", "true"),
        (NATIVE_TASK, "eval/test_a.py", TEST_MODULE),
        (NATIVE_TASK, "verifier/test_a.py.txt", TEST_MODULE),
        (NATIVE_TASK, "verifier/validate_output.py", "assert False"),
        (NATIVE_TASK, "verifier/eval.sh", "false"),
        (NATIVE_TASK, "test_a.py", TEST_MODULE),
        (NATIVE_TASK, "expected.yaml", "anwser: y"),
        (NATIVE_TASK, "tests/expected.yml", "answer: y"),
        (NATIVE_TASK, "verifier/expcted.json", {"answer": "y"}),
        (NATIVE_TASK | {"verifier/test_a.py": TEST_MODULE}, "verifier/checks.yaml", "expected: {answer: y}"),
        (HARBOR_TASK, "checks.yaml", "must_not_call: [a]"),
        (HARBOR_TASK, "steps/one/expected.yaml", "must_not_call: [a]"),
        (
            {
                "task.toml": "",
                "instruction.md": "Go.",
                "environment/Dockerfile": "",
                "expected.yaml": "answer: x",
            },
            "tests/test_a.py",
            TEST_MODULE,
        ),
    ],
)
def test_check_file_that_would_not_run_is_an_error(write_task, get_load_error, task, name, content):
    error = get_load_error(write_task(task | {name: content}))
    assert error.startswith(f"tasks/t/{name}:1: this file has checks that would never run")


@pytest.mark.parametrize(
    "files",
    [
        NATIVE_TASK
        | {"environment/tests/test_a.py": TEST_MODULE, "oracle/a_test.py": TEST_MODULE, "generate.py": ""},
        NATIVE_TASK | {"verifier/test_a.py": "from shared import *", "verifier/shared.py": TEST_MODULE},
        NATIVE_TASK
        | {"verifier/test_a.py": "open('expected.json')", "verifier/expected.json": {"answer": 1}},
        NATIVE_TASK | {"verifier/test_a.py": "load('expected')", "verifier/expected.json": {"answer": 1}},
        NATIVE_TASK | {"verifier/test_a.py": "glob('*.json')", "verifier/expected.json": {"answer": 1}},
        NATIVE_TASK | {"environment/task.md": "Go.", "validate.py": "", "data.json": {"cases": [{"n": 1}]}},
        NATIVE_TASK | {"verifier/test_a.py": "copy('project')", "verifier/project/a_test.py": TEST_MODULE},
        NATIVE_TASK | {"verifier/test.sh": "pytest /verifier", "verifier/a_test.py": TEST_MODULE},
        NATIVE_TASK | {"verifier/test.sh": 'cd "$(dirname "$0")"; pytest', "verifier/test_a.py": TEST_MODULE},
        NATIVE_TASK
        | {
            "task.md": "---\nartifacts: [{source: a, expected: expected.json}]\n---\nGo.",
            "expected.json": {"answer": 1},
        },
        HARBOR_TASK | {"expected.json": {"answer": 1}, "tests/old_test.py": TEST_MODULE, "run-tests.sh": ""},
        HARBOR_TASK | {"run.json": {"started_at": 1}},
    ],
)
def test_helpers_and_data_are_not_errors(write_task, files):
    assert [task.key for task in load(write_task(files))] == ["tasks/t"]


@pytest.mark.parametrize(
    ("files", "remedy"),
    [
        ({"instruction.md": "Go.", "tests/test.sh": ""}, "no task.toml"),
        (HARBOR_FILES, "no task.toml"),
        ({"instruction.md": "Go.", "tests/test_outputs.py": ""}, "no task.toml"),
        ({"prompt.md": "Go.", "expected.yaml": "answer: x"}, "no task.md"),
        ({"steps/a/instruction.md": "Go."}, "no task.toml"),
        ({"task.yaml": "instruction: Go.", "run-tests.sh": ""}, "harbor task migrate"),
        ({"prompt.md": "Go.", "verifier/test_a.py": ""}, "no task.md"),
    ],
)
def test_incomplete_task_is_an_error(write_task, get_load_error, files, remedy):
    write_task(NATIVE_TASK, "good")
    error = get_load_error(write_task(files))
    assert error.startswith("tasks/t: ") and remedy in error


@pytest.mark.parametrize(
    ("name", "content"), [("inner/task.md", "Go."), ("more.json", {"cases": [MINIMAL_CASE]})]
)
def test_task_inside_a_task_is_an_error(write_task, get_load_error, name, content):
    error = get_load_error(write_task(NATIVE_TASK | {name: content}))
    assert error.startswith(f"tasks/t/{name.split('/')[0]}: this is inside the task")


def test_search_skips_project_files_and_finds_suites_among_them(write_task):
    files = {
        "task.yaml": "version: 3",
        "instructions.md": "Install it.",
        "tests/test_a.py": TEST_MODULE,
        "tests/test.sh": "pytest",
        "verifier/__init__.py": "",
        "run.json": {"command": "make"},
        "s.json": {"cases": [MINIMAL_CASE]},
        "qa.jsonl": [{"id": "q", "input": {"query": "Why?"}, "expected": {"ground_truth": "So."}}],
    }
    assert [task.key for task in load(write_task(files))] == ["qa/q", "s/a"]


@pytest.mark.parametrize(
    ("config", "remedy"),
    [
        ("[environment]\nallow_intenet = false", "did you mean 'allow_internet'?"),
        ("[environment]\nnetworkMode = 'no-network'", "did you mean 'network_mode'?"),
        ("# Comment\n[enviroment]\ncpus = 1", "did you mean 'environment'?"),
        ("[agent]\ntimeout_secs = 1", "did you mean 'timeout_sec'?"),
        ("[agent]\ntimeout = 1", "did you mean 'timeout_sec'?"),
        ("[environment]\nnetwork = 'none'", "the network would be public"),
        ("[environment]\ninternet = false", "the network would be public"),
        ("[agent]\nallow_internet = false", "the network would be public"),
        ("# Comment\n[sandbox]\nnetwork_mode = 'no-network'", "the network would be public"),
        ("# Comment\n[expected]\nanswer = 'x'", "write checks in expected.yaml"),
    ],
)
def test_mistaken_key_in_task_toml_is_an_error(write_task, get_load_error, config, remedy):
    error = get_load_error(write_task(HARBOR_TASK | {"task.toml": config}))
    assert error.startswith("tasks/t/task.toml:2: unknown key") and remedy in error


def test_unrelated_keys_in_task_toml_are_ignored(write_task):
    config = "tags = []\n[task]\nauthor = 'a'\n[agent]\nsetup_timeout_sec = 1\nallow_internet = true"
    assert load(write_task(HARBOR_TASK | {"task.toml": config}))


def test_state_list_is_overlaid_in_order(write_file, get_load_error):
    write_file("db.json", {"users": {"a": {"age": 1, "name": "A"}}, "orders": {"1": {}}})

    def write_suite(state):
        return write_file("s.json", {"state": state, "cases": [MINIMAL_CASE]})

    [task] = load(write_suite(["db.json", {"orders": {}}, {"users": {"a": {"age": 2}}}]))
    assert task.state == {"users": {"a": {"age": 2, "name": "A"}}, "orders": {}}
    assert load(write_suite([{"id": 1}, "two"]))[0].state == [{"id": 1}, "two"]
    assert "does not exist" in get_load_error(write_suite(["bd.json", {}]))


def test_threshold_of_one_task_directory_applies_to_its_suite(write_task, get_load_error):
    write_task(NATIVE_TASK | {"task.md": "---\nthresholds: {max_cost_usd: 1}\n---\nGo."}, "a")
    assert [task.thresholds.max_cost_usd for task in load(write_task(NATIVE_TASK, "b"))] == [1, 1]
    tasks = write_task(NATIVE_TASK | {"task.md": "---\nthresholds: {max_cost_usd: 2}\n---\nGo."}, "c")
    assert get_load_error(tasks).startswith("tasks/c: the threshold `max_cost_usd` is 2.0, but 1.0")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("state_matches_oracle", "true"),
        ("nothing_else_changed", "true"),
        ("must_call", "[ping]"),
        ("files", "[a]"),
    ],
)
def test_null_removes_a_suite_check_of_any_type(write_file, key, value):
    case = f"{{id: a, prompt: Go., expected: {{answer: x, {key}: null}}}}"
    [task] = load(
        write_file(
            "s.yaml", f"tools: {{ping: {{response: 1}}}}\nexpected: {{{key}: {value}}}\ncases: [{case}]"
        )
    )
    assert not getattr(task.expected, key)
