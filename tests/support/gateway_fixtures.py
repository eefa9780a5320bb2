"""Fixtures for tests that call a scripted model provider, directly or through the gateway."""

import asyncio
import itertools
import json
from contextlib import ExitStack

import pytest

from proctor import Options
from proctor.runner.run import run_tasks
from proctor.tasks import loader
from tests.support.gateway_agents import FunctionAgent
from tests.support.scripted_model import ScriptedModel

DEFAULT_CASE = {
    "prompt": "Do it.",
    "tools": {"search": {"response": "found"}, "refund": {"response": "refunded"}},
    "expected": {"answer": "done"},
}


@pytest.fixture(scope="session")
def preloaded_sdks():
    """Import the providers' SDKs, so that the import does not count towards an agent's timeout."""
    import anthropic.resources  # noqa: F401
    import openai.resources.responses  # noqa: F401


@pytest.fixture
def start_provider(monkeypatch):
    """`start_provider(*script)` starts a ScriptedModel, and points the host's environment at it."""
    with ExitStack() as stack:

        def start_provider(*script):
            model = stack.enter_context(ScriptedModel(*script))
            for name, value in model.env.items():
                monkeypatch.setenv(name, value)
            return model

        yield start_provider


@pytest.fixture
def write_refund_suite(tmp_path):
    """`write_refund_suite(case, case_count)` writes a suite of DEFAULT_CASE, with the overrides in `case`."""

    def write_refund_suite(case=None, case_count=1):
        cases = [{"id": f"c{index}"} | DEFAULT_CASE | (case or {}) for index in range(case_count)]
        path = tmp_path / "suite.json"
        path.write_text(json.dumps({"id": "s", "cases": cases}))
        return path

    return write_refund_suite


@pytest.fixture
def evaluate_agent(write_refund_suite, preloaded_sdks, tmp_path):
    """`evaluate_agent(function, case, **options)` runs a FunctionAgent on that suite, and returns the run."""
    run_numbers = itertools.count(1)

    def evaluate_agent(function, case=None, case_count=1, **options):
        options = {"sandbox": "none", "out": tmp_path / "runs" / str(next(run_numbers))} | options
        tasks = loader.load([write_refund_suite(case, case_count)])
        return asyncio.run(run_tasks(tasks, [FunctionAgent(function)], Options(**options)))

    return evaluate_agent


@pytest.fixture
def write_two_step_task(write_files, base_image):
    """`write_two_step_task(reward_command, first_toml, second_toml)` writes a task, and returns its path."""

    def write_two_step_task(reward_command, first_toml="", second_toml=""):
        toml = f"environment = {{docker_image = '{base_image}', allow_internet = false}}\n"
        files = {"t/tests/test.sh": f"{reward_command} > /logs/verifier/reward.txt"}
        for step_name, step_toml in (("a", first_toml), ("b", second_toml)):
            toml += f"[[steps]]\nname = '{step_name}'\n{step_toml}\n"
            files[f"t/steps/{step_name}/instruction.md"] = "Go."
        return write_files(files | {"t/task.toml": toml}) / "t"

    return write_two_step_task
