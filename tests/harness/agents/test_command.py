"""`--agent-cmd`, agent files and `module:Class`."""

import json
from pathlib import Path

import pytest

from proctor import Options, UsageError
from proctor.agents.registry import resolve_agents
from tests.support.agent_runs import read_agent_stdout

REPOSITORY_ROOT = Path(__file__).parents[3]


def test_example_rules_agent_passes_rule_based_tasks(run_evaluation, any_sandbox):
    agent = {"agent_cmd": "python3 /agent/agent.py", "agent_dir": REPOSITORY_ROOT / "examples/rules-agent"}
    run = run_evaluation(REPOSITORY_ROOT / "tasks/support.yaml", sandbox=any_sandbox, **agent)
    rewards = {result.task: result.reward for result in run.results}
    solvable_tasks = "bucket-region", "denied-delete", "paging", "rest-invoice", "retry-after-429"
    assert [rewards[task] for task in solvable_tasks] == [1] * 5
    assert rewards["book-call"] == 0


def test_install_is_cached_until_the_agent_files_change(
    run_evaluation, write_files, write_lookup_suite, sandbox, monkeypatch
):
    monkeypatch.setenv("FORWARDED", "passed")
    monkeypatch.setenv("UNLISTED", "leaked")
    directory = write_files({
        "bot/agent.yaml": """
            files: [lib, ../shared.txt]
            install: [head -c 16 /dev/urandom | od -An -tx1 > stamp]
            env: {LEVEL: 1.10}
            pass_env: FORWARDED
            command: cat /agent/stamp /agent/lib/a.txt /agent/shared.txt; echo $LEVEL $FORWARDED $UNLISTED
        """,
        "bot/lib/a.txt": "one\n",
        "shared.txt": "two\n",
    })  # fmt: skip
    options = {"agent": str(directory / "bot"), "sandbox": sandbox}
    first_run = run_evaluation(write_lookup_suite(), attempts=2, **options)
    stamp, *other_lines = read_agent_stdout(first_run).splitlines()
    assert other_lines == ["one", "two", "1.10 passed"] and first_run.results[0].agent == "bot"
    assert (
        read_agent_stdout(first_run, 1)
        == read_agent_stdout(first_run)
        == read_agent_stdout(run_evaluation(write_lookup_suite(), **options))
    )
    write_files({"bot/lib/a.txt": "changed\n"})
    changed_run = run_evaluation(write_lookup_suite(), **options)
    assert stamp not in read_agent_stdout(changed_run)
    assert changed_run.record.agents[0].digest != first_run.record.agents[0].digest


def test_failed_install_is_an_error_that_includes_its_output(
    run_evaluation, write_files, write_lookup_suite, any_sandbox
):
    path = (
        write_files({"bot.yaml": "{install: 'echo no such $((1+1)); exit 3', command: 'true'}"}) / "bot.yaml"
    )
    [result] = run_evaluation(write_lookup_suite(), agent=str(path), sandbox=any_sandbox).results
    assert (result.status, result.reward) == ("error", None)
    assert "exited with 3" in result.reason and "no such 2" in result.reason


def test_agent_directory_containing_the_suite_file_skips_the_trial(
    run_evaluation, write_lookup_suite, any_sandbox
):
    path = write_lookup_suite(expected={"answer": "us-west-2"})
    run = run_evaluation(path, agent_cmd="cat /agent/suite.json", agent_dir=path.parent, sandbox=any_sandbox)
    assert (run.results[0].status, run.exit_code) == ("skipped", 3)
    assert "contain this task and its expected answers" in run.results[0].reason


AGENT_CLASSES_CODE = """
    from supereval.agent.models import Step, StepType, Trajectory
    from supereval.agent.runner import ToolExecutor

    from .words import QUERY

    class Honest:
        def run(self, *, task: str, tool_executor: ToolExecutor) -> Trajectory:
            assert task == "Where is my bucket?"
            tool = tool_executor.available_tools()[0]
            search_result = tool_executor.execute(tool_name=tool.name, arguments={"query": QUERY})
            try:
                tool_executor.execute("delete_bucket", {})
            except RuntimeError as error:
                print("not the answer")
                return Trajectory(steps=[Step(type=StepType.answer)], final_answer=f"{search_result} {error}")

    class Async:
        async def run(self, task, tool_executor):
            return str(tool_executor.execute("search_kb", {"query": QUERY})) + " AccessDenied"

    class FabricatesSteps:
        def run(self, task, tool_executor):
            step = Step(type=StepType.tool_call, tool_call={"name": "search_kb"})
            return Trajectory(steps=[step], final_answer="us-west-2 AccessDenied")

    class ReturnsError:
        def run(self, task, tool_executor):
            return Trajectory(error="out of ideas")

    class ReturnsNone:
        def run(self, task, tool_executor):
            pass
"""


@pytest.mark.parametrize(
    ("name", "expected_reason"),
    [
        ("Honest", None),
        ("Async", None),
        ("FabricatesSteps", "never called"),
        ("ReturnsError", "out of ideas"),
        ("ReturnsNone", "returned NoneType"),
        ("Missing", "no attribute 'Missing'"),
    ],
)
def test_agent_class_runs_in_the_sandbox(
    run_evaluation, write_files, write_lookup_suite, any_sandbox, monkeypatch, name, expected_reason
):
    monkeypatch.chdir(write_files({"app/agents.py": AGENT_CLASSES_CODE, "app/words.py": "QUERY = 'bucket'"}))
    path = write_lookup_suite(expected={"answer": ["us-west-2", "AccessDenied"], "must_call": ["search_kb"]})
    [result] = run_evaluation(path, agent=f"app.agents:{name}", sandbox=any_sandbox).results
    assert (result.agent, result.reward) == (name, 0 if expected_reason else 1)
    assert not expected_reason or expected_reason in " ".join(result.why)


def test_each_model_has_separate_trials(run_evaluation, write_lookup_suite, start_provider, any_sandbox):
    start_provider()
    run = run_evaluation(
        write_lookup_suite(),
        agent_cmd="echo $PROCTOR_MODEL",
        model=["a:1", "anthropic/b"],
        sandbox=any_sandbox,
    )
    assert [result.agent for result in run.results] == ["command@a-1", "command@anthropic-b"]
    assert [read_agent_stdout(run, 0), read_agent_stdout(run, 1)] == ["a:1\n", "b\n"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("name: x\ncomand: y", r"bot.yaml:2: .*command"),
        ("name: x", r"bot.yaml:1: .*`command` or `entry_point`"),
        ("entry_point: agent.py", r"bot.yaml:1: .*module:Class"),
        ("command: x\nfiles:\n  - bot.yaml\n  - gone", r"bot.yaml:4: .*gone does not exist"),
        ("command: x\npass_env: [NOT_SET_HERE]", r"bot.yaml:2: NOT_SET_HERE is not set"),
        ("command: x\npass_env: OPENAI_API_KEY", r"bot.yaml:2: the gateway sets"),
        ("command: x\nenv:\n  ANTHROPIC_API_KEY: k", r"bot.yaml:3: the gateway sets"),
        ("command: x\npass_env: [ALIAS]", r"bot.yaml:2: ALIAS contains the provider's key"),
        ("command: x\nprovider: openai", "requires a model"),
        ("command: x\nenv: {A=1: b}", "bot.yaml:2: .A=1. is not a valid variable"),
        ("- x", "bot.yaml:1: "),
        ("", "bot.yaml:1: "),
    ],
)
def test_invalid_agent_file_error_includes_the_location(write_files, monkeypatch, content, message):
    for name in "OPENAI_API_KEY", "ALIAS":
        monkeypatch.setenv(name, "sk-the-real-one")
    with pytest.raises(UsageError, match=message) as raised:
        resolve_agents(Options(agent=str(write_files({"bot.yaml": content}) / "bot.yaml")))
    assert "sk-the-real-one" not in str(raised.value)


def test_agent_file_can_be_json(write_files):
    path = write_files({"bot.json": json.dumps({"name": "my bot", "command": "true"})}) / "bot.json"
    assert resolve_agents(Options(agent=str(path)))[0].name == "my-bot"
