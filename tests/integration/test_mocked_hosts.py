"""Unmodified vendor clients call mocks at their real hostnames, in a sandbox with no network."""

from pathlib import Path

from tests.support.sandbox_availability import require_sandbox
from tests.support.script_tasks import build_expected_files, build_python_command

MOCK_FILES = {
    "mocks.yaml": (Path(__file__).parents[1] / "support/vendor_apis.yaml").read_text(),
    "asset.bin": "0123456789" * 200_000,
}
REQUIREMENT_FILES = {"environment/requirements.txt": "PyGithub==2.11.0\nslack-sdk==3.53.0\nstripe==17.2.0\n"}

# Each agent exits here, before its first request, unless the request can reach only the sandbox itself.
ASSERT_ISOLATION_COMMAND = "set -e\n" + build_python_command("""
    import ipaddress, socket
    interfaces = [name for _, name in socket.if_nameindex() if name not in ("tunl0", "sit0", "ip6tnl0")]
    assert interfaces == ["lo"], interfaces
    assert open("/proc/net/route").readlines()[1:] == []
    for host in "api.stripe.com", "api.github.com", "slack.com":
        assert all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in socket.getaddrinfo(host, 443))
""")
SDK_COMMAND = build_python_command("""
    import github, slack_sdk, stripe

    def catch_error(error_type, function, **arguments):
        try:
            function(**arguments)
        except error_type as error:
            return error
        raise AssertionError(f"{error_type} was not raised")

    payments = stripe.StripeClient("sk_test_1").v1
    assert [item.id for item in payments.customers.list().auto_paging_iter()] == ["cus_1", "cus_2", "cus_3"]
    assert payments.customers.create({"metadata": {"tier": "gold"}}).id == "cus_4"
    assert catch_error(stripe.CardError, payments.charges.create, params={"amount": 5}).code == "card_declined"

    client = github.Github(auth=github.Auth.Token("ghp_1"), seconds_between_requests=0, seconds_between_writes=0)
    repository = client.get_repo("o/r")
    assert [issue.title for issue in repository.get_issues()] == ["A", "B", "C"]
    assert repository.create_issue("D").number == 4
    catch_error(github.UnknownObjectException, client.get_repo, full_name_or_id="o/missing")

    slack = slack_sdk.WebClient("xoxb-1")
    assert [item["id"] for page in slack.conversations_list() for item in page["channels"]] == ["C1", "C2", "C3"]
    slack.chat_postMessage(channel="C1", text="Hello")
    error = catch_error(slack_sdk.errors.SlackApiError, slack.chat_postMessage, channel="C9", text="Lost")
    assert error.response["error"] == "channel_not_found"
""")
CURL_COMMAND = r"""
next_url=$(curl -fsSI https://api.github.com/repos/o/r/issues | sed -n 's/^Link: <\(.*\)>.*/\1/p')
curl -fsS "$next_url" | grep -q '"title":"D"'
curl -fsS https://api.github.com/repos/o/r/issues -d '{"title": "E"}' | grep -q '"number":5'
curl -fs https://api.github.com/repos/o/missing || exit_code=$?
test "$exit_code" = 22
test "$(curl -fsS https://api.github.com/assets/a/b.bin | wc -c)" = 2000000
test "$(cat "$SSL_CERT_FILE" "$PROCTOR_CA_FILE" | grep -c 'PRIVATE KEY')" = 0
echo done
"""


def test_vendor_clients_page_write_and_raise_their_own_errors(run_scripts, sandbox):
    expected_files = build_expected_files(
        answer="done",
        must_call=[
            {"tool": "create_customer", "headers": {"Authorization": "Bearer sk_test_1"}},
            {"tool": "create_issue", "args": {"title": "D"}},
            {"tool": "create_issue", "args": {"title": "E"}},
            "post_message",
        ],
        state={"messages": ["Hello"], "customers": {"$contains": {"metadata": {"tier": "gold"}}}},
    )
    scripts = {
        "clients": ASSERT_ISOLATION_COMMAND + SDK_COMMAND + CURL_COMMAND,
        # This route exists, but on another host.
        "unlisted": ASSERT_ISOLATION_COMMAND + "curl -sS https://slack.com/v1/customers",
    }
    trials = run_scripts(sandbox, scripts, MOCK_FILES | REQUIREMENT_FILES | expected_files)
    assert trials["clients"].result.reward == 1, trials["clients"].read_text("agent/stderr.txt")
    assert "GET /v1/customers" in trials["unlisted"].failure_reasons
    assert trials["unlisted"].checks["no_unlisted_calls"] is False


def test_mocked_host_works_behind_the_proxy_and_is_not_the_agents_change(run_scripts):
    script = ASSERT_ISOLATION_COMMAND + "curl -fsS https://api.github.com/repos/o/r > /app/out.txt"
    verifier_script = "#!/bin/sh\ngrep -q https://api.github.com/repos/o/r /app/out.txt && echo 1 > /logs/verifier/reward.txt"
    trial = run_scripts(
        require_sandbox("docker"),
        {"proxied": script},
        MOCK_FILES | {"verifier/test.sh": verifier_script},
        agent={"user": "root", "network_mode": "allowlist", "allowed_hosts": ["unused.test"]},
        verifier={"sees": "filesystem"},
    )["proxied"]
    assert trial.result.reward == 1, (trial.failure_reasons, trial.read_text("agent/stderr.txt"))
    assert all(trial.checks.values())
    assert "proctor-ca" not in trial.read_text("result.json") + trial.read_text("artifacts/manifest.json")
