"""The manual's task examples load, its commands and links exist, and its tutorial runs."""

import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import typer

from proctor import load
from proctor.cli.app import create_app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def iter_code_blocks(page, *languages):
    text = page.read_text()
    for match in re.finditer(r"(?ms)^( *)(`{3,})(\w*)\n(.*?)^\1\2$", text):
        if match[3] in languages:
            yield text.count("\n", 0, match.start()) + 1, match[3], textwrap.dedent(match[4])


def build_task_files(language, text):
    """Return the files of a task built around the code block `text`, or None if it is not task syntax."""
    keys = set(re.findall(r"(?m)^(\w+):", text))
    if language == "markdown" and text.startswith("---\n") and "schema_version" not in keys:
        expected_paths = re.findall(r"expected: ([\w/.]+)", text)
        return {"task.md": text, "verifier/test.sh": ""} | dict.fromkeys(expected_paths, "")
    if language == "json" and re.match(r'\s*(\[\s*\{[^\n]*"prompt"|\{.*"cases": *\[)', text, re.DOTALL):
        return {"suite.json": text}
    if language != "yaml":
        return None
    if "cases" in keys and re.search(r"\b(prompt|messages):", text):
        return {"suite.yaml": text}
    if keys == {"expected"}:
        return {"suite.yaml": "cases:\n- id: a\n  prompt: b\n" + textwrap.indent(text, "  ")}
    if keys and keys <= {"tools", "state"} and ".json" not in text:
        files = dict.fromkeys(re.findall(r"\bfile: ([\w/.]+)", text), "")
        for name, function in re.findall(r"python: .([\w.]+):(\w+)", text):
            files[name] = f"def {function}(state): pass"
        for name in re.findall(r"openapi: ([\w.]+)", text):
            files[name] = (ROOT / "tests/support" / name).read_text()
        return files | {"suite.yaml": text + "cases: [{id: a, prompt: b, expected: {answer: c}}]"}
    return None


EXAMPLES = {
    f"{page.name}:{line}": files
    for page in PAGES
    for line, language, text in iter_code_blocks(page, "yaml", "json", "markdown")
    if (files := build_task_files(language, text))
}


def test_examples_include_yaml_json_and_markdown_tasks():
    assert {name for files in EXAMPLES.values() for name in files} >= {"suite.yaml", "suite.json", "task.md"}


@pytest.mark.parametrize("location", EXAMPLES)
def test_example_task_loads(write_files, location):
    assert load([write_files(EXAMPLES[location])])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_commands_and_flags_exist(page):
    for _, _, text in iter_code_blocks(page, "sh", "bash", "console", ""):
        for line in re.findall(r"(?m)^(?:\$ )?proctor ([a-z].*)", text.replace("\\\n", " ")):
            arguments = shlex.split(re.split(r" -- | \| | && ", line)[0], True)
            command = typer.main.get_command(create_app())
            while hasattr(command, "commands"):
                command = command.commands[arguments.pop(0)]
            declared_flags = {
                name for option in command.params for name in (*option.opts, *option.secondary_opts)
            }
            used_flags = {argument.split("=")[0] for argument in arguments if re.match(r"--\w", argument)}
            assert used_flags <= declared_flags | {"--help"}, line
            if command.name == "run" and re.search(r"--agent (model|claude-code|codex)\b", line):
                assert "--model" in used_flags, line


def test_readme_task_passes_check_and_example_agent(write_files, run_cli, any_sandbox):
    write_files({"buckets.yaml": next(iter_code_blocks(ROOT / "README.md", "yaml"))[2]})
    agent = "--agent-cmd", "python3 /agent/agent.py", "--agent-dir", ROOT / "examples/rules-agent"
    for command, *options in ["check", "--strict"], ["run", *agent]:
        process = run_cli(command, "buckets.yaml", "--sandbox", any_sandbox, *options)
        assert process.returncode == 0, process.stdout + process.stderr


def test_tutorial_commands_succeed(tmp_path, any_sandbox):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    if any_sandbox == "bubblewrap":  # As on a machine with no Docker, which is ten times faster.
        env["DOCKER_HOST"] = f"unix://{tmp_path}/no-engine"
    outputs = []
    for line, _, text in iter_code_blocks(ROOT / "docs/first-task.md", "sh"):
        script = re.sub(r"(?m)^(.*)  # exits (\d+)$", r"(set +e; \1; test $? = \2)", text)
        process = subprocess.run(
            ["bash", "-ec", script], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert process.returncode == 0, f"first-task.md:{line}\n{process.stdout}{process.stderr}"
        outputs.append(process.stdout)
    assert "0\n" in outputs
    assert (tmp_path / "runs/guess/report.html").is_file()


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"
