"""The egress proxy. Every hostname here resolves to a server that the test starts on loopback."""

import asyncio
import json
import socket
import ssl
from types import SimpleNamespace

import pytest

from proctor.gateway.egress import EgressProxy
from proctor.tracing import RunTracer, read_spans
from tests.support.gateway_agents import (
    assert_passed,
    read_span_attributes,
)
from tests.support.scripted_model import ScriptedModel


@pytest.fixture
def resolved_hosts(monkeypatch):
    """The hostnames that were resolved. Each resolves to 127.0.0.1."""
    hosts = []
    real_getaddrinfo = socket.getaddrinfo

    def getaddrinfo(host, *args, **kwargs):
        hosts.append(host)
        return real_getaddrinfo("127.0.0.1", *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return hosts


@pytest.fixture
def send_through_proxy(tmp_path, resolved_hosts):
    """Send `messages` to a proxy for `hosts`. Return the response, the data sent upstream and the spans."""

    async def run_exchange(hosts, messages, trace):
        loop = asyncio.get_running_loop()
        received = bytearray()
        servers = []

        async def handle_connection(reader, writer):
            received.extend(await reader.read(65536))
            writer.write(b"hello")
            writer.close()

        async def open_listener(factory):
            servers.append(await loop.create_server(factory, "127.0.0.1", 0))
            return servers[-1].sockets[0].getsockname()[1]

        port = await open_listener(
            lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader(), handle_connection)
        )
        proxy = EgressProxy(hosts, trace, trace.root_span)
        url = (await proxy.start_listening(SimpleNamespace(open_listener=open_listener)))["HTTPS_PROXY"]
        reader, writer = await asyncio.open_connection("127.0.0.1", url.rpartition(":")[2])
        writer.write(b"".join(messages).replace(b":PORT", b":%d" % port))
        response = await reader.read()
        await proxy.close()
        for resource in writer, *servers:
            resource.close()
        return response, bytes(received)

    def send_through_proxy(hosts, *messages):
        with RunTracer().open_trial_trace(tmp_path / "trace.jsonl", "t", {}) as trace:
            response, received = asyncio.run(run_exchange(hosts, messages, trace))
        return response, received, [span["attributes"] for span in read_spans(tmp_path / "trace.jsonl")[1:]]

    return send_through_proxy


def build_connect_request(host):
    return f"CONNECT {host}:PORT HTTP/1.1\r\n\r\n".encode()


def test_allowed_host_is_tunnelled_and_traced(send_through_proxy):
    response, received, (span,) = send_through_proxy(
        ["a.test", "127.0.0.1"], build_connect_request("A.test"), b"hi"
    )
    assert response.startswith(b"HTTP/1.1 200") and response.endswith(b"hello") and received == b"hi"
    assert (span["server.address"], span["proctor.egress.allowed"]) == ("a.test", True)
    assert (span["proctor.egress.bytes_sent"], span["proctor.egress.bytes_received"]) == (2, 5)


@pytest.mark.parametrize(
    "host", ["b.test", "localhost", "127.0.0.1", "2130706433", "[::1]", "[::ffff:127.0.0.1]"]
)
def test_unlisted_host_is_denied_without_dns_lookup(send_through_proxy, resolved_hosts, host):
    response, received, (span,) = send_through_proxy(["a.test"], build_connect_request(host), b"hi")
    assert response.startswith(b"HTTP/1.1 403") and not received and not span["proctor.egress.allowed"]
    assert resolved_hosts == []


def test_allowed_name_resolving_to_private_address_is_denied(send_through_proxy):
    response, received, _ = send_through_proxy(
        ["*.a.test", "localhost"], build_connect_request("x.a.test"), b"hi"
    )
    assert b"private address" in response and not received
    assert send_through_proxy(["localhost"], build_connect_request("localhost"), b"hi")[1] == b"hi"


def test_plain_http_host_header_is_replaced_with_validated_host(send_through_proxy):
    request = b"GET http://a.test:PORT/x?y HTTP/1.1\r\nHost: b.test\r\nProxy-Connection: x\r\nA: b\r\n\r\n"
    received = send_through_proxy(["a.test", "127.0.0.1"], request)[1]
    assert received.startswith(b"GET /x?y HTTP/1.1\r\nHost: a.test:") and received.endswith(
        b"close\r\nA: b\r\n\r\n"
    )


@pytest.mark.parametrize(("name", "allowed"), [("a.test", True), ("b.test", False)])
def test_tls_server_name_must_be_allowed(send_through_proxy, name, allowed):
    client_hello = ssl.MemoryBIO()
    with pytest.raises(ssl.SSLWantReadError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(
            ssl.MemoryBIO(), client_hello, False, name
        ).do_handshake()
    _, received, (span,) = send_through_proxy(
        ["a.test", "127.0.0.1"], build_connect_request("a.test"), client_hello.read()
    )
    assert bool(received) is span["proctor.egress.allowed"] is allowed


@pytest.mark.parametrize(
    "malformed_request",
    [b"", b"GET / HTTP/1.1", b"CONNECT a.test:99999 HTTP/1.1", b"\xff\x00", b"CONNECT [ HTTP/1.1"],
)
def test_malformed_request_returns_400(send_through_proxy, malformed_request):
    assert send_through_proxy(["a.test"], malformed_request + b"\r\n\r\n")[0].startswith(b"HTTP/1.1 400")


AGENT_SCRIPT = """
import json, os, socket, sys, urllib.request
def get_status(url):
    try:
        return urllib.request.urlopen(url, json.dumps({"model": "m"}).encode()).status
    except urllib.error.HTTPError as error:
        return error.code
port = sys.argv[1]
print(json.dumps({
    "listed": get_status(f"http://a.test:{port}/v1/messages"),
    "other": get_status(f"http://b.test:{port}/v1/messages"),
    "gateway": get_status(os.environ["PROCTOR_URL"] + "/tools/search"),
    "direct": socket.socket().connect_ex(("127.0.0.1", int(port))) == 0,
}))
"""


def test_sandboxed_agent_reaches_only_allowed_hosts_and_gateway(
    run_evaluation, write_refund_suite, resolved_hosts, sandbox
):
    with ScriptedModel() as server:
        port = server.url.rpartition(":")[2]
        expected_answer = json.dumps({"listed": 200, "other": 403, "gateway": 200, "direct": False})
        network = {"network_mode": "allowlist", "allowed_hosts": ["a.test", f"127.0.0.1:{port}"]}
        path = write_refund_suite(
            {"agent": network, "expected": {"answer": expected_answer, "must_call": ["search"]}}
        )
        run = assert_passed(
            run_evaluation(
                path,
                agent_cmd=f"python3 -c '{AGENT_SCRIPT}' {port}",
                sandbox=sandbox,
                allow_host="127.0.0.0/8",
            )
        )
    assert len(server.requests) == 1
    connections = [
        (span["server.address"], span["proctor.egress.allowed"])
        for span in read_span_attributes(run, "connect")
    ]
    assert connections == [("a.test", True), ("b.test", False)]


def test_verifier_has_separate_allowlist(run_evaluation, write_files, resolved_hosts, any_sandbox):
    with ScriptedModel() as server:
        port = server.url.rpartition(":")[2]
        fetch_command = f"curl -s -o /dev/null -w %{{http_code}} http://$0.test:{port}/v1/models"
        directory = write_files(
            {
                "t/task.md": f"""
                    ---
                    verifier: {{network_mode: allowlist, allowed_hosts: [a.test, "127.0.0.1:{port}"]}}
                    ---
                    Do it.
                    """,
                "t/verifier/test.sh": f"""
                    statuses=$(for host in a b; do sh -c '{fetch_command}' $host; done)
                    [ "$statuses $(cat /app/proxy)" = "200403 none" ]
                    echo $((1 - $?)) > /logs/verifier/reward.txt
                    """,
            }
        )
        run = assert_passed(
            run_evaluation(
                directory / "t",
                agent_cmd="echo ${http_proxy:-none} > proxy",
                sandbox=any_sandbox,
                allow_host="127.0.0.1",
            )
        )
    connections = [
        (span["server.address"], span["proctor.egress.allowed"])
        for span in read_span_attributes(run, "connect")
    ]
    assert connections == [("a.test", True), ("b.test", False)]


def test_each_step_has_separate_allowlist(run_evaluation, write_two_step_task, resolved_hosts):
    with ScriptedModel() as server:
        address = server.url.removeprefix("http://")
        step_settings = [
            f"agent = {{network_mode = 'allowlist', allowed_hosts = ['{host}', '{address}']}}"
            for host in ("a.test", "b.test")
        ]
        fetch_command = f"curl -s http://a.test:{address.partition(':')[2]}/v1/messages"
        run = assert_passed(
            run_evaluation(
                write_two_step_task("echo 1", *step_settings),
                agent_cmd=fetch_command,
                sandbox="docker",
                allow_host=address,
            )
        )
    assert [span["proctor.egress.allowed"] for span in read_span_attributes(run, "connect")] == [True, False]
