"""The `proctor view` command: access control and start-up errors."""

import signal
import subprocess
import sys

import httpx


def test_server_requires_token_and_loopback_host_header(run_quiz, tmp_path):
    run_quiz("oracle")
    command = [sys.executable, "-m", "proctor", "view"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = httpx.URL(process.stdout.readline().split()[2])
            with httpx.Client(trust_env=False) as client:
                assert (url.host, client.get(url).status_code) == ("127.0.0.1", 200)
                assert client.get(url, headers={"Host": "example.com"}).status_code == 403
                status_codes = [client.get(url.join(path)).status_code for path in ("/", "/é/", "x")]
                assert status_codes == [403, 403, 404]
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


def test_missing_runs_and_port_in_use_are_usage_errors(run_cli, run_quiz, start_server):
    process = run_cli("view")
    assert process.returncode == 2
    assert "no run found in runs" in process.stderr
    server = start_server(run_quiz("oracle").folder)
    assert server.server_address[0] == "127.0.0.1"
    process = run_cli("view", "--port", server.server_port)
    assert process.returncode == 2
    assert "choose another --port" in process.stderr
