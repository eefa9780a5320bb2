"""Which processes outlive the agent."""

from tests.support.harbor_tasks import build_reward_script


def test_agent_timeout_kills_agent_processes_but_not_task_services(run_harbor_tasks):
    dockerfile = """ENTRYPOINT ["sh", "-c", "python3 -m http.server 9000 & exec \\"$@\\"", "sh"]\n"""
    toml = """
        [agent]
        timeout_sec = 3
        [environment.healthcheck]
        command = "curl -s localhost:9000"
        interval_sec = 0.5
        retries = 60
    """
    solution = "setsid python3 -m http.server 8000 & sleep 600"
    verifier_script = build_reward_script(
        "curl -s localhost:9000 >/dev/null && ! curl -s localhost:8000 >/dev/null"
    )
    result = run_harbor_tasks({"slow": solution}, verifier_script, toml, dockerfile=dockerfile)["slow"]
    assert result.reward == 1, result.why
    assert "timed out after 3 s" in result.reason
