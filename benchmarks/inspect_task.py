"""The tasks of `bench_harbor` as an Inspect task, which `bench_inspect` runs with Inspect's own Python."""

from pathlib import Path

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import Score, accuracy, scorer
from inspect_ai.solver import solver
from inspect_ai.util import sandbox


@solver
def run_solution():
    async def solve(state, generate):
        await sandbox().exec(["bash", "-c", state.metadata["solution"]])
        return state

    return solve


@scorer(metrics=[accuracy()])
def run_test():
    async def score(state, target):
        script = f"mkdir -p /logs/verifier\n{state.metadata['test']}\ncat /logs/verifier/reward.txt"
        return Score(value=float((await sandbox().exec(["bash", "-c", script])).stdout))

    return score


@task
def harbor_tasks(directory, compose_file):
    samples = [
        Sample(
            input=(path / "instruction.md").read_text(),
            id=path.name,
            metadata={
                "solution": (path / "solution/solve.sh").read_text(),
                "test": (path / "tests/test.sh").read_text(),
            },
        )
        for path in sorted(Path(directory).iterdir())
    ]
    return Task(dataset=samples, solver=run_solution(), scorer=run_test(), sandbox=("docker", compose_file))
