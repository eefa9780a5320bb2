"""The phases of a trial, in order.

Each phase returns a frozen value. Only `recorder` and `artifacts` accumulate state. The caller
(`lifecycle.run_trial`) owns both, so a trial that raises still has its partial evidence.
"""

from dataclasses import replace

from proctor.tracing import TrialTrace
from proctor.trial.agent_phase import run_agent
from proctor.trial.artifacts import ArtifactStore
from proctor.trial.context import Trial
from proctor.trial.grading import grade_trial
from proctor.trial.mock_engines import create_mock_engine, get_task_executor, load_python_tools
from proctor.trial.outputs import collect_outputs
from proctor.trial.provisioning import prepare_step, start_agent_sandbox
from proctor.trial.recorder import TrialRecorder
from proctor_verifier.evidence import ScriptResult, Verdict


async def execute_trial(trial: Trial, recorder: TrialRecorder, artifacts: ArtifactStore) -> Verdict:
    """Run the agent and the verifier script of each step in one agent sandbox, then grade the evidence.

    Raise AgentViolationError if the agent exceeded a limit or tampered with grading.
    """
    script_results: list[ScriptResult] = []
    await execute_steps(trial, recorder, artifacts, script_results)
    return await grade_trial(trial.task, recorder, script_results, uses_thread=trial.has_directory)


async def execute_steps(
    trial: Trial, recorder: TrialRecorder, artifacts: ArtifactStore, script_results: list[ScriptResult]
) -> None:
    """Run each step of `trial`, and append the result of its verifier script to `script_results`."""
    session = recorder.gateway_session
    await load_python_tools(session.mock_engine)
    await session.open_conversation()
    async with start_agent_sandbox(trial, recorder) as sandbox:
        for step in trial.steps:  # A task without steps has one.
            if not step.task.prompt:
                step = replace(step, task=session.task)
            await prepare_step(step, sandbox)
            agent_result = await run_agent(step, sandbox, recorder)
            outputs = await collect_outputs(step, sandbox, agent_result, recorder, artifacts)
            if agent_result.violation:  # Raised only now, so that the outputs are stored for review.
                raise agent_result.violation
            if step.task.verifier:
                from proctor.trial.verification.script import run_verifier  # Slow to import.

                script_result = await run_verifier(step, outputs, recorder, artifacts)
                script_results.append(script_result)
                if step.is_below_min_reward(script_result.reward):
                    break


def create_recorder(trial: Trial, trace: TrialTrace) -> TrialRecorder:
    task, options = trial.task, trial.run_context.options
    seed = f"{trial.run_context.seed}/{task.key}/{trial.attempt}"
    engine = create_mock_engine(task, get_task_executor(task, options), seed, options.latency_scale)
    return TrialRecorder(task, trace, trial.create_model_client(trace), engine)
