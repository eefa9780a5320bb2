import base64
import textwrap

import pytest

from tests.support.harbor_tasks import OUTPUT_TEST_CODE, PYTEST_SCRIPT


@pytest.fixture
def run_harbor_tasks(write_files, run_evaluation, base_image, tmp_path):
    """run_harbor_tasks({name: solve_script}, ...) runs one Harbor task per script, into tmp_path/run.

    Each script is its task's oracle, which is run. With `oracle=SCRIPT` or `oracle=None`, the tasks have
    that oracle instead, and an ordinary agent runs the scripts. They are encoded, so that the tasks' prompt
    names nothing but `prompt`. It returns the results by task name.
    """

    def run_harbor_tasks(
        solutions,
        verifier_script=PYTEST_SCRIPT,
        toml="",
        extra_files=None,
        dockerfile="",
        oracle="",
        prompt="",
        **options,
    ):
        files = {}
        for name, solution in solutions.items():
            encoded_solution = base64.b64encode(textwrap.dedent(solution).encode()).decode()
            task_files = {
                "task.toml": 'version = "1.0"\n' + textwrap.dedent(toml),
                "instruction.md": f'# {prompt}\nbash -c "$(echo {encoded_solution} | base64 -d)"',
                "environment/Dockerfile": f"FROM {base_image}\nRUN python3 -m pip install pytest\n{dockerfile}",
                **({} if oracle is None else {"solution/solve.sh": oracle or solution}),
                "tests/test.sh": verifier_script,
                "tests/test_it.py": OUTPUT_TEST_CODE,
                **(extra_files or {}),
            }
            files |= {f"set/{name}/{path}": content for path, content in task_files.items()}
        suite = write_files(files) / "set"
        options |= {"agent": "oracle"} if oracle == "" else {"agent_cmd": "bash /instruction.md; true"}
        run = run_evaluation(suite, sandbox="docker", out=tmp_path / "run", **options)
        return {result.task: result for result in run.results}

    return run_harbor_tasks
