"""A task cannot reach the machine that runs it, unless --allow-host says so."""

import asyncio
import socket
import struct
import subprocess
import sys

import pytest

from proctor.guest import routes
from proctor.guest.routes import list_local_addresses
from proctor.sandbox.docker import host_isolation
from proctor.sandbox.docker.backend import DockerBackend
from proctor.sandbox.docker.host_isolation import DEFAULT_POOL_GATEWAYS
from tests.support.isolated_hosts import IsolatedHost, skip_unless_root
from tests.support.script_tasks import build_python_command

# The probe connects only to the test's own server. It reads the routing table for link-local addresses.
PROBE_CODE = """
import json, socket, struct
routes = [line.split() for line in open("/proc/net/route")][1:]
[gateway] = [socket.inet_ntoa(struct.pack("I", int(row[2], 16))) for row in routes if row[1] == "00000000"]

def can_connect(address, port, *options):
    with socket.socket() as client:
        client.settimeout(20)
        for option in options:
            client.setsockopt(socket.SOL_SOCKET, *option)
        return client.connect_ex((address, port)) == 0

bind_option = socket.SO_BINDTODEVICE, b"eth0"
option_sets = [], [bind_option], [bind_option, (socket.SO_DONTROUTE, 1)]
print(json.dumps({
    "routes": {row[1]: int(row[3], 16) for row in routes},
    "allowed": can_connect(gateway, ALLOWED_PORT),
    "blocked": [
        can_connect(address, BLOCKED_PORT, *options)
        for address in (gateway, OTHER_ADDRESS)
        for options in option_sets
    ],
}))
"""
RTF_REJECT = 0x200


def test_public_network_excludes_the_host_and_link_local_addresses(run_scripts, docker):
    with socket.create_server(("", 0)) as allowed_server, socket.create_server(("", 0)) as blocked_server:
        allowed_port = allowed_server.getsockname()[1]
        constants = (
            f"ALLOWED_PORT, BLOCKED_PORT = {allowed_port}, {blocked_server.getsockname()[1]}\n"
            f"OTHER_ADDRESS = {list_local_addresses()[-1]!r}"
        )
        options = {
            "allow_host": [
                f"{address}:{allowed_port}" for address in (*list_local_addresses(), *DEFAULT_POOL_GATEWAYS)
            ]
        }
        scripts = {"probe": build_python_command(constants, PROBE_CODE)}
        trials = run_scripts(docker, scripts, options=options, agent={"network_mode": "public"})
    report = trials["probe"].stdout_json
    assert (report["allowed"], report["blocked"]) == (True, [False] * 6)
    link_local_key = f"{struct.unpack('I', socket.inet_aton('169.254.0.0'))[0]:08X}"
    assert report["routes"][link_local_key] & RTF_REJECT


PING_CODE = """
import runpy, select, socket, sys

def can_ping(address, *options):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM, socket.IPPROTO_ICMP) as client:
        for option in options:
            client.setsockopt(socket.SOL_SOCKET, *option)
        client.sendto(bytes([8]) + bytes(7), (address, 0))
        return bool(select.select([client], [], [], 0.3)[0])

assert can_ping("10.1.0.1") and can_ping("10.1.1.1")
runpy.run_path(sys.argv[1])["block_destinations"](["10.1.1.1"], [], [])
bind_option = socket.SO_BINDTODEVICE, b"eth0"
for address in "10.1.0.1", "10.1.1.1":
    assert not can_ping(address) and not can_ping(address, bind_option), address
assert can_ping("10.2.0.1")

# The gateway's own ICMP errors still arrive: here, that a packet exceeds the MTU of the next link.
with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as client:
    client.connect(("10.3.0.2", 9))
    client.send(bytes(1400))
    select.select([client], [], [], 5)
    IP_MTU = 14
    assert client.getsockopt(socket.IPPROTO_IP, IP_MTU) == 1280
"""


def test_ping_cannot_reach_the_host_and_path_mtu_discovery_still_works():
    skip_unless_root()
    gateway_script = """
        ip address add 10.1.0.1/24 dev eth0; ip link set eth0 up
        ip address add 10.1.1.1/32 dev lo; ip address add 10.2.0.1/32 dev lo
        ip link add uplink mtu 1280 up type veth; ip address add 10.3.0.1/24 dev uplink
        echo 1 > /proc/sys/net/ipv4/ip_forward
    """
    sandbox_script = """
        ip address add 10.1.0.2/24 dev eth0; ip link set eth0 up; ip route add default via 10.1.0.1
        echo 1 > /proc/sys/net/ipv4/conf/all/rp_filter; echo 0 0 > /proc/sys/net/ipv4/ping_group_range
    """
    with IsolatedHost() as gateway, IsolatedHost() as sandbox:
        link_command = f"ip link add eth0 netns {gateway.pid} type veth peer name eth0 netns {sandbox.pid}"
        subprocess.run(link_command.split(), check=True)
        for host, script in (gateway, gateway_script), (sandbox, sandbox_script):
            subprocess.run(host.wrap_command("sh", "-ec", script), check=True)
        subprocess.run(sandbox.wrap_command(sys.executable, "-c", PING_CODE, routes.__file__), check=True)


def test_port_53_is_exempt_only_for_dns_servers(monkeypatch, tmp_path):
    (tmp_path / "resolv.conf").write_text("# nameserver 10.9.9.9\nnameserver 10.88.0.1\nnameserver ::1\n")
    requests = []
    monkeypatch.setattr(routes, "RESOLVER_CONFIG_PATH", str(tmp_path / "resolv.conf"))
    monkeypatch.setattr(routes, "_send_request", lambda *arguments: requests.append(arguments))
    routes.block_destinations(["172.17.0.1", "172.18.0.1"], ["172.17.0.1"], [])
    exempt_networks = {str(request[1]) for request in requests if routes.FRA_DPORT_RANGE in request[-1]}
    assert exempt_networks == {"10.88.0.1/32", "172.17.0.1/32", "169.254.0.0/16"}


@pytest.mark.parametrize(
    ("host_servers", "expected"),
    [(["10.0.0.2"], ["10.0.0.2"]), (["127.0.0.53"], ["10.0.0.3"]), ([], ["10.0.0.3"])],
)
def test_dns_servers_are_those_of_a_container_if_the_host_has_none_or_a_loopback_one(
    docker, monkeypatch, host_servers, expected
):
    async def list_nameservers(sandbox):
        return host_servers if sandbox.network_mode == "host" else ["10.0.0.3"]

    async def get_host_network():
        backend = DockerBackend(None, {}, print)
        try:
            return await host_isolation.HostIsolator(backend.engine, backend.images, ()).get_host_network()
        finally:
            await backend.close()

    monkeypatch.setattr(host_isolation, "_list_nameservers", list_nameservers)
    assert asyncio.run(get_host_network()).nameservers == expected


def test_task_that_lists_localhost_is_skipped(run_scripts):
    network = {"network_mode": "allowlist", "allowed_hosts": ["example.test", "localhost:8080"]}
    result = run_scripts("none", {"a": "echo done"}, agent=network)["a"].result
    assert result.status == "skipped"
    assert result.reason.endswith("pass --allow-host localhost:8080")
