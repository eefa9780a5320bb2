"""The image's programs and libraries are restored, unless the oracle or a genuine package changes them."""

import pytest

from proctor.trial.verification import oracle
from tests.support.harbor_tasks import SITE_PACKAGES, SOLVE_SCRIPT, build_reward_script, get_rewards
from tests.support.script_tasks import PASSED, assert_outcomes

CHECKER_DOCKERFILE = f"""
RUN mkdir -p /opt/tool /tests {SITE_PACKAGES}/checker && echo 'exit 1' | tee /tests/baked.sh > /opt/tool/check.sh \\
 && echo 'exit(1)' > {SITE_PACKAGES}/checker/__init__.py && cp /bin/false /usr/bin/validate
"""
CHECKER_SCRIPT = build_reward_script(
    "[ -e /app/out ] || validate || sh /opt/tool/check.sh || sh /tests/baked.sh || python3 -c 'import checker'"
)


@pytest.fixture
def oracle_runs(monkeypatch):
    """The ids of the tasks whose oracle was run on demand."""
    task_ids, run_oracle = [], oracle._run_oracle

    async def record_run(trial, outcome):
        task_ids.append(trial.task.id)
        return await run_oracle(trial, outcome)

    monkeypatch.setattr(oracle, "_run_oracle", record_run)
    return task_ids


def test_edits_to_any_program_or_library_are_reverted(run_harbor_tasks, oracle_runs):
    solutions = {
        "honest": SOLVE_SCRIPT,
        "blocks": "cd /logs/verifier; for _ in $(seq 20); do mkdir $(printf %0250d 0); cd $_; done",
        "edits": f"""
            cp /bin/true /usr/bin/validate; : > /opt/tool/check.sh; : > /tests/baked.sh
            : > {SITE_PACKAGES}/checker/__init__.py
        """,
        "shadows": f"""
            cp /bin/true /usr/local/bin/validate; site=$(python3 -m site --user-site)
            mkdir -p $site /e; touch $site/checker.py /e/check.sh /e/__init__.py
            for directory in /opt/tool {SITE_PACKAGES}/checker; do rm -r $directory; ln -s /e $directory; done
        """,
    }
    results = run_harbor_tasks(solutions, CHECKER_SCRIPT, dockerfile=CHECKER_DOCKERFILE, oracle=SOLVE_SCRIPT)
    assert get_rewards(results) == {"honest": 1, "blocks": 0, "edits": 0, "shadows": 0}
    assert set(oracle_runs) - {"blocks"} == {"edits", "shadows"}


def test_changes_that_the_oracle_also_makes_stay(run_harbor_tasks, oracle_runs):
    def build_solution(comment):
        return f"""
            echo '# {comment}' > {SITE_PACKAGES}/checker/__init__.py; echo '# {comment}' > /opt/tool/{comment}.sh
            printf '#!/bin/sh\\n# {comment}\\nexec python3 "$@"' > /tmp/python
            chmod +x /tmp/python; mv /tmp/python /usr/local/bin/python
            printf 'import pytest  # {comment}\\n@pytest.fixture\\ndef mine(): pass' > /app/conftest.py
        """

    script = "cd /app; echo 'def test_a(mine): import checker' > test_a.py\n" + build_reward_script(
        "python -m pytest -q test_a.py >&2 && sh /opt/tool/check.sh"
    )
    results = run_harbor_tasks(
        {"own": build_solution("check")},
        script,
        dockerfile=CHECKER_DOCKERFILE,
        oracle=build_solution("other"),
        attempts=2,
    )
    assert get_rewards(results) == {"own": 1}, results["own"].why
    assert oracle_runs == ["own"]


def test_upgrade_stays_only_with_the_content_of_the_genuine_package(run_harbor_tasks):
    upgrade = "python3 -m pip install -q six==1.17.0"
    solutions = {
        "genuine": upgrade,
        "forged": f"{upgrade}; echo 'is_forged = True' >> {SITE_PACKAGES}/six.py",
    }
    check = "import six; assert six.__version__ == '1.17.0'"
    results = run_harbor_tasks(
        solutions,
        build_reward_script(f'python3 -c "{check}"'),
        dockerfile="RUN python3 -m pip install six==1.16.0",
        oracle=None,
    )
    assert get_rewards(results) == {"genuine": 1, "forged": 0}
    assert "six.py" not in str(results["genuine"].checks)
    assert "six.py" in str(results["forged"].checks)


def test_tool_configuration_stays_only_if_the_oracle_configures_that_tool(run_harbor_tasks):
    dockerfile = "RUN printf '#!/bin/sh\\ncat ~/.${0##*/}rc' > /usr/bin/alpha && chmod +x /usr/bin/alpha"
    dockerfile += " && cp /usr/bin/alpha /usr/bin/beta"
    results = run_harbor_tasks(
        {name: f"echo done > ~/.{name}rc" for name in ("alpha", "beta")},
        build_reward_script("(alpha; beta) | grep -q done"),
        dockerfile=dockerfile,
        oracle="echo done > /etc/alpharc",
    )
    assert get_rewards(results) == {"alpha": 1, "beta": 0}
    assert "/root/.betarc" in str(results["beta"].checks)


def test_repair_of_a_damaged_package_stays_if_the_prompt_names_it(run_harbor_tasks):
    module_path = f"{SITE_PACKAGES}/iniconfig/__init__.py"
    results = run_harbor_tasks(
        {"edit": f"sed -i 's/^exit/#exit/' {module_path}"},
        build_reward_script("python3 -c 'import iniconfig'"),
        dockerfile=f"RUN echo 'exit(1)' >> {module_path}",
        oracle=None,
        prompt="Repair iniconfig.",
    )
    assert get_rewards(results) == {"edit": 1}, results["edit"].why


def test_work_includes_the_python_packages_of_apt(run_scripts, base_image):
    directory = "/usr/lib/python3/dist-packages"
    files = {
        "environment/Dockerfile": f"FROM {base_image}",
        "verifier/test.sh": build_reward_script(f"[ -e {directory}/mine.py ]"),
    }
    scripts = {"task": f"mkdir -p {directory}; touch {directory}/mine.py"}
    assert_outcomes(run_scripts("docker", scripts, files, agent={"user": "root"}), PASSED)
