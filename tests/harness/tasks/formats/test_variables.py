"""Substituting host variables."""


def test_host_variables_require_allow_env_and_do_not_affect_digest(load_harbor_task, monkeypatch):
    monkeypatch.setenv("KEY", "secret")
    toml = "verifier.env = {A = '${KEY:-none}', B = 'x${KEY}'}\nsolution.env.C = '${KEY}'"
    denied, allowed = load_harbor_task(toml), load_harbor_task(toml, allow_env=["KEY"])
    assert (denied.verifier.env, denied.refusal) == ({"A": "none", "B": "x${KEY}"}, None)
    assert "pass --allow-env KEY" in denied.oracle.refusal and "secret" not in repr(denied)
    assert (allowed.verifier.env["A"], allowed.oracle.env["C"]) == ("secret", "secret")
    assert (allowed.oracle.refusal, allowed.digest) == (None, denied.digest)
    assert "pass --allow-env KEY" in load_harbor_task("environment.env.A = '${KEY}'").refusal
