"""Loading BenchFlow tasks."""


def test_benchflow_task_uses_benchflow_defaults(load_benchflow_task):
    front_matter = "agent: {prompt_prefix: Careful.}\nsandbox: {setup_commands: [{command: make, cwd: /a b}]}"
    body = "Notes.\n## Prompt\nDo it.\n\\## role:x\n## role:reviewer\nSecret."
    task = load_benchflow_task(front_matter, body, {"verifier/test.sh": "pytest --ctrf out.json"})
    assert task.prompt == "Careful.\n\nDo it.\n## role:x"
    environment, verifier = task.environment, task.verifier
    assert (environment.cpus, environment.memory_mb, environment.spare_workdir) == (1, 2048, "/root")
    assert environment.setup[0].command == "cd '/a b' || exit\nmake"
    assert (task.agent.user, task.oracle.as_image_user, verifier.user) == ("agent", True, "root")
    assert (verifier.path, verifier.pytest_plugins, verifier.autoload_plugins) == (
        "/verifier",
        ["ctrf"],
        False,
    )
    assert (
        load_benchflow_task(
            "image: ready", files={"verifier/test.sh": "pytest # --ctrf"}
        ).verifier.pytest_plugins
        == []
    )


def test_scenes_and_non_script_verifiers_are_unsupported(load_benchflow_task):
    assert "`scenes`" in load_benchflow_task("scenes: [{name: a}]").refusal
    assert "`verifier.type = llm-judge`" in load_benchflow_task("verifier: {type: llm-judge}").refusal
    format_strategy = "---\nverifier: {{strategies: {{a: {{type: {}, command: ./test.sh}}}}}}\n---\n".format
    assert (
        "agent-judge"
        in load_benchflow_task(files={"verifier/verifier.md": format_strategy("agent-judge")}).refusal
    )
    task = load_benchflow_task(files={"verifier/verifier.md": format_strategy("script")})
    assert (task.refusal, task.verifier.workdir) == (None, "/verifier")
