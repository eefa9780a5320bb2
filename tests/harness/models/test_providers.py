"""Provider configuration and model names."""

import select
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from proctor import UsageError
from proctor.models.providers import Provider, split_model_name
from proctor.models.requests import select_protocol
from tests.support.gateway_agents import assert_passed, get_outcome
from tests.support.scripted_model import ScriptedReply, build_chat_body


@pytest.mark.parametrize(
    ("name", "value"), [("OPENAI_API_KEY", "sk-secret\nmore"), ("OPENAI_BASE_URL", "secret.test:11434")]
)
def test_invalid_environment_variable_error_names_variable_and_omits_value(
    start_provider, evaluate_agent, monkeypatch, name, value
):
    start_provider()
    monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=name) as raised:
        evaluate_agent(lambda clients: clients.request_text(), model=["gpt-4o"])
    assert "secret" not in str(raised.value)


def test_split_model_name_selects_provider():
    assert split_model_name("anthropic/x") == ("anthropic", "x")
    assert split_model_name("claude-haiku-4-5") == ("anthropic", "claude-haiku-4-5")
    assert split_model_name("openai/anthropic/claude-x") == ("openai", "anthropic/claude-x")
    assert split_model_name("meta/llama:8b") == ("openai", "meta/llama:8b")


@pytest.mark.parametrize(
    ("url", "expected_protocol"),
    [
        (None, "responses"),
        ("https://eu.api.openai.com/v1", "responses"),
        ("http://localhost:8000/v1", "chat"),
    ],
)
def test_only_openai_hosts_select_responses(monkeypatch, url, expected_protocol):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    assert select_protocol(Provider("openai", base_url=url), None) == expected_protocol


@pytest.mark.parametrize(("no_proxy", "expected_proxy_requests"), [("", 1), ("127.0.0.1", 0)])
def test_proxy_variables_apply(
    start_provider, evaluate_agent, monkeypatch, no_proxy, expected_proxy_requests
):
    proxy = start_provider(ScriptedReply(body=build_chat_body("done")))
    start_provider("done")
    monkeypatch.setattr("proctor.utils.http_client._is_loopback", lambda host: False)
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", no_proxy)
    monkeypatch.delenv("NO_PROXY", raising=False)
    assert_passed(evaluate_agent(lambda clients: clients.request_text()))
    assert len(proxy.requests) == expected_proxy_requests


def serve_tunnel(listener, provider_port):
    """Relay one CONNECT tunnel from `listener` to `provider_port` on loopback. Return its request line."""
    listener.settimeout(30)
    with listener.accept()[0] as client, socket.create_connection(("127.0.0.1", provider_port)) as provider:
        request_line = client.recv(65536).splitlines()[0]
        client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        peers = {client: provider, provider: client}
        while (ready := select.select(list(peers), [], [], 30)[0]) and (data := ready[0].recv(65536)):
            peers[ready[0]].sendall(data)
    return request_line.decode()


def test_ssl_cert_file_is_trusted_directly_and_through_a_proxy(
    start_provider, evaluate_agent, monkeypatch, tmp_path
):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    model = start_provider("done")
    model.enable_tls(context)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{model.url.replace('http', 'https')}/v1")
    assert (
        "CERTIFICATE_VERIFY_FAILED" in get_outcome(evaluate_agent(lambda clients: clients.request_text()))[1]
    )
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert_passed(evaluate_agent(lambda clients: clients.request_text()))

    provider_port = int(model.url.rpartition(":")[2])
    monkeypatch.setattr("proctor.utils.http_client._is_loopback", lambda host: False)
    for name in "no_proxy", "NO_PROXY", "https_proxy":
        monkeypatch.delenv(name, raising=False)
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        monkeypatch.setenv("HTTPS_PROXY", f"127.0.0.1:{listener.getsockname()[1]}")
        tunnel = pool.submit(serve_tunnel, listener, provider_port)
        assert_passed(evaluate_agent(lambda clients: clients.request_text()))
        assert tunnel.result() == f"CONNECT 127.0.0.1:{provider_port} HTTP/1.1"
