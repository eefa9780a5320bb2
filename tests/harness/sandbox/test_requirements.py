"""Layers that install a requirements.txt."""

import io
import secrets
import zipfile

import pytest

from tests.support.script_tasks import ERROR, EXPECT_DONE_FILES, PASSED, assert_outcomes, serve_http


def build_wheel(name, source):
    """Return a wheel of one module, which is both a pytest plugin and a console script."""
    dist_info = f"{name}-1.dist-info"
    files = {
        f"{name}.py": source,
        f"{dist_info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n",
        f"{dist_info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{dist_info}/entry_points.txt": f"[pytest11]\n{name} = {name}\n[console_scripts]\n{name} = {name}:main",
        f"{dist_info}/RECORD": "",
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, content in files.items():
            # A ZipInfo has a fixed timestamp, so the layers stay cached between test runs.
            archive.writestr(zipfile.ZipInfo(path), content)
    return buffer.getvalue()


GREETER_WHEEL = "greeter-1-py3-none-any.whl"
ENABLED_PLUGIN_WHEEL = "enabled-1-py3-none-any.whl"
WHEELS = {
    GREETER_WHEEL: build_wheel("greeter", "def main(): print('done')"),
    ENABLED_PLUGIN_WHEEL: build_wheel("enabled", "import pytest\n@pytest.fixture\ndef word(): return 'done'"),
    "disabled-1-py3-none-any.whl": build_wheel("disabled", "raise RuntimeError('this plugin was loaded')"),
}


@pytest.fixture
def run_scripts_with_wheels(run_scripts, monkeypatch):
    """Like `run_scripts`, but pip has no index and can find WHEELS.

    Bubblewrap installs on the host's network, so it gets them over loopback. Docker finds them in /app.
    """
    index_page = "".join(f'<a href="/{name}">{name}</a>' for name in WHEELS).encode()

    def run_scripts_with_wheels(sandbox, scripts, files, **front_matter):
        monkeypatch.setenv("PIP_NO_INDEX", "1")
        monkeypatch.setenv("PIP_FIND_LINKS", "/app" if sandbox == "docker" else f"http://127.0.0.1:{port}/")
        wheel_files = {f"environment/{name}": data for name, data in WHEELS.items()}
        options = {"allow_env": ["PIP_NO_INDEX", "PIP_FIND_LINKS"]}
        return run_scripts(sandbox, scripts, files | wheel_files, options, **front_matter)

    with serve_http(lambda path: WHEELS.get(path.removeprefix("/"), index_page)) as (port, _):
        yield run_scripts_with_wheels


def test_requirements_are_installed_once_across_trials_and_runs(
    run_scripts_with_wheels, sandbox, schedule_image_removal
):
    files = EXPECT_DONE_FILES | {"environment/requirements.txt": f"greeter  # {secrets.token_hex(8)}"}
    script = "greeter; python3 -c 'import greeter, os; print(os.stat(greeter.__file__).st_ctime_ns)'"
    installations = set()
    for _ in range(2):
        trials = run_scripts_with_wheels(sandbox, {"a": script, "b": script}, files)
        schedule_image_removal(trials["a"])
        assert_outcomes(trials, PASSED)
        installations |= {(trial.result.image, trial.stdout) for trial in trials.values()}
    assert len(installations) == 1


def test_verifier_has_separate_requirements_and_loads_only_listed_plugins(run_scripts_with_wheels, sandbox):
    files = {
        "verifier/requirements.txt": "enabled\ndisabled",
        "verifier/test_word.py": "def test_word(word, answer): assert answer.strip() == word",
    }
    script = "python3 -c 'import enabled' 2>&1 | grep -q \"named 'enabled'\" && echo done"
    trials = run_scripts_with_wheels(
        sandbox, {"task": script}, files, verifier={"pytest_plugins": ["enabled"]}
    )
    assert_outcomes(trials, PASSED)


def test_requirements_can_reference_local_files_and_only_packages_remain(run_scripts, sandbox):
    files = {
        "environment/requirements.txt": "--no-index\n-r more.txt\n-c pins.txt",
        "environment/more.txt": f"wheels/{GREETER_WHEEL}",
        "environment/pins.txt": "greeter==1",
        "environment/optparse.py": "raise RuntimeError('pip imported this')",
        f"environment/wheels/{GREETER_WHEEL}": WHEELS[GREETER_WHEEL],
        "verifier/requirements.txt": ENABLED_PLUGIN_WHEEL,
        f"verifier/{ENABLED_PLUGIN_WHEEL}": WHEELS[ENABLED_PLUGIN_WHEEL],
        "verifier/site/secret": "",
        "verifier/.secret": "",
        "verifier/test_layer.py": "import os, enabled\ndef test_layer(answer):\n"
        "    assert answer.split() == ['done', 'environment']\n"
        "    assert os.listdir('/opt/proctor/verifier') == ['site']\n"
        "    assert 'secret' not in os.listdir('/opt/proctor/verifier/site')",
    }
    assert_outcomes(run_scripts(sandbox, {"task": "greeter; ls /opt/proctor"}, files), PASSED)


LOCAL_PROJECT_FILES = {
    "site/pyproject.toml": "[build-system]\nrequires = ['greeter']\nbuild-backend = 'b'\nbackend-path = ['.']",
    "site/b.py": f"import greeter, shutil\nNAME = {ENABLED_PLUGIN_WHEEL!r}\n"
    "def build_wheel(to, *_, **__): shutil.copy(NAME, to); return NAME\nbuild_editable = build_wheel",
    f"site/{ENABLED_PLUGIN_WHEEL}": WHEELS[ENABLED_PLUGIN_WHEEL],
    GREETER_WHEEL: WHEELS[GREETER_WHEEL],
}


@pytest.mark.parametrize(
    ("requirement", "encoding"), [("./site", "utf-8-sig"), ("./site", "utf-16"), ("-e ./site", "utf-8")]
)
def test_local_project_is_installed_with_build_dependencies_unless_editable(
    run_scripts, any_sandbox, requirement, encoding
):
    environment_files = LOCAL_PROJECT_FILES | {
        "requirements.txt": "-r more.txt\r\n".encode(encoding),
        "more.txt": f"--no-index\n-f .\n{requirement}",
    }
    files = EXPECT_DONE_FILES | {f"environment/{name}": data for name, data in environment_files.items()}
    script = "test -f /opt/proctor/environment/site/enabled.py && echo done"
    [trial] = run_scripts(any_sandbox, {"task": script}, files).values()
    is_editable = requirement.startswith("-e")
    assert trial.outcome == (ERROR if is_editable else PASSED), trial.failure_reasons
    assert ("without -e" in trial.failure_reasons) == is_editable


def test_environment_requirements_cannot_reference_verifier_files(run_scripts, any_sandbox):
    files = {"environment/requirements.txt": "-r ../verifier/more.txt", "verifier/more.txt": ""}
    [trial] = run_scripts(any_sandbox, {"task": "echo done"}, EXPECT_DONE_FILES | files).values()
    assert trial.outcome == ERROR
    assert "../verifier/more.txt" in trial.failure_reasons


def test_unsatisfiable_requirement_is_a_trial_error(run_scripts_with_wheels, any_sandbox):
    files = EXPECT_DONE_FILES | {"environment/requirements.txt": "greeter==2"}
    [trial] = run_scripts_with_wheels(any_sandbox, {"task": "echo done"}, files).values()
    assert trial.outcome == ERROR
    assert "environment/requirements.txt" in trial.failure_reasons
    assert "greeter==2" in trial.failure_reasons
