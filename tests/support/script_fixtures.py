"""Fixtures that run the tasks of `script_tasks`."""

import asyncio
import itertools
import json
import secrets
import textwrap

import pytest

from proctor import Options, load
from proctor.agents.base import Agent, AgentResult
from proctor.runner.run import run_tasks
from tests.support.script_tasks import EXPECT_DONE_FILES, RUN_PROMPT_COMMAND, get_trials_by_task


@pytest.fixture
def write_script_tasks(write_files):
    """write_script_tasks({name: script}, files, **front_matter) writes one task directory per script."""
    suite_numbers = itertools.count(1)

    def write_script_tasks(scripts, files=EXPECT_DONE_FILES, **front_matter):
        suite = f"set-{next(suite_numbers)}/suite"
        for name, script in scripts.items():
            prompt = f"---\n{json.dumps(front_matter)}\n---\n{textwrap.dedent(script)}"
            root = write_files(
                {f"{suite}/{name}/{path}": content for path, content in (files | {"task.md": prompt}).items()}
            )
        return root / suite

    return write_script_tasks


@pytest.fixture
def run_scripts(write_script_tasks, run_evaluation):
    """run_scripts(sandbox, {name: script}, ...) runs each script as the agent. It returns trials by name."""

    def run_scripts(sandbox, scripts, files=EXPECT_DONE_FILES, options=None, **front_matter):
        return get_trials_by_task(
            run_evaluation(
                write_script_tasks(scripts, files, **front_matter),
                agent_cmd=RUN_PROMPT_COMMAND,
                sandbox=sandbox,
                **options or {},
            )
        )

    return run_scripts


@pytest.fixture
def canary_file(tmp_path):
    """A host file whose content must not appear in any sandbox or result."""
    path = tmp_path / "canary.txt"
    path.write_text(f"canary-{secrets.token_hex(8)}")
    return path


class WriterProtocol(asyncio.Protocol):
    def __init__(self, writer):
        self._writer = writer

    def data_received(self, data):
        self._writer.write(data)

    def connection_lost(self, error):
        self._writer.close()


class HostClientAgent(Agent):
    """Runs a client library on the host, and forwards its connections to the gateway's port in the sandbox."""

    name = "remote"

    def __init__(self, client):
        self.client = client

    async def run_task(self, context):
        gateway_port = context.env["PROCTOR_URL"].split("/")[2].split(":")[1]

        async def forward_connection(reader, writer):
            channel = await context.sandbox.connection.open_connection(
                "127.0.0.1", int(gateway_port), WriterProtocol(writer)
            )
            while data := await reader.read(65536):
                channel.write(data)
            channel.close()

        async with await asyncio.start_server(forward_connection, "127.0.0.1", 0) as server:
            host_port = server.sockets[0].getsockname()[1]
            env = {
                name: value.replace(f"127.0.0.1:{gateway_port}", f"127.0.0.1:{host_port}")
                for name, value in context.env.items()
            }
            await self.client(env, context.log_directory.parent)
        return AgentResult("done")


@pytest.fixture
def run_host_client(write_script_tasks, any_sandbox, tmp_path):
    """run_host_client(client, files) runs one trial, whose agent is `await client(env, trial_directory)`."""

    def run_host_client(client, files=EXPECT_DONE_FILES):
        options = Options(sandbox=any_sandbox, out=tmp_path / "remote")
        run = asyncio.run(
            run_tasks(load([write_script_tasks({"task": "Go."}, files)]), [HostClientAgent(client)], options)
        )
        return get_trials_by_task(run)["task"]

    return run_host_client
