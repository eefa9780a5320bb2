"""Makes the engine's host and link-local addresses unreachable from a network namespace, over rtnetlink.

The rules live in the namespace, so the host's firewall is untouched. Changing them needs CAP_NET_ADMIN,
which no agent has.
"""

from __future__ import annotations

import os
import re
import socket
import struct
from ipaddress import IPv4Address, IPv4Network

LINK_LOCAL_NETWORK = IPv4Network("169.254.0.0/16")
DEFAULT_NETWORK = IPv4Network("0.0.0.0/0")
DUMMY_ADDRESS = IPv4Address("192.0.0.8")
"""No machine has this address (RFC 7600), so none answers an ARP request for it."""
DNS_PORT = 53
RESOLVER_CONFIG_PATH = "/etc/resolv.conf"

# From linux/netlink.h, linux/rtnetlink.h and linux/fib_rules.h.
NLM_F_REQUEST, NLM_F_ACK, NLM_F_CREATE = 0x1, 0x4, 0x400
RTM_NEWROUTE, RTM_NEWRULE = 24, 32
RTN_UNICAST, RTN_LOCAL, RTN_UNREACHABLE = 1, 2, 7
RTA_DST, RTA_OIF, RTA_GATEWAY = 1, 4, 5
RT_SCOPE_HOST, RT_TABLE_MAIN = 254, 254
RTNH_F_ONLINK = 0x4
FR_ACT_TO_TBL, FR_ACT_PROHIBIT = 1, 8
FRA_PRIORITY, FRA_OIFNAME, FRA_IP_PROTO, FRA_DPORT_RANGE = 6, 17, 22, 24

GATEWAY_TABLE = 100
"""Has only the default route, for the exceptions to the main table's link-local route."""
LOOPBACK_TABLE = 101
"""Delivers every packet to the namespace itself."""
DISCARD_TABLE = 102
"""Routes every packet through DUMMY_ADDRESS, so that it is never sent."""


def list_local_addresses() -> list[str]:
    """Return the IPv4 addresses of this namespace's interfaces, except loopback ones."""
    with open("/proc/net/fib_trie") as file:
        addresses = re.findall(r"([\d.]+)\n(?: +/.*\n)*? +/32 host LOCAL", file.read())
    return sorted({address for address in addresses if not IPv4Address(address).is_loopback})


def list_nameservers() -> list[str]:
    """Return the IPv4 addresses of the DNS servers in /etc/resolv.conf, if that exists."""
    if not os.path.exists(RESOLVER_CONFIG_PATH):
        return []
    with open(RESOLVER_CONFIG_PATH) as file:
        return re.findall(r"(?m)^nameserver\s+(\d+\.\d+\.\d+\.\d+)", file.read())


def block_destinations(
    host_addresses: list[str], nameservers: list[str], exceptions: list[tuple[str, int | None]]
) -> None:
    """Block link-local addresses, `host_addresses` and the gateway, except for DNS and `exceptions`.

    Each exception is a network, with a port or None. DNS is allowed to `nameservers`, to this container's
    own, and to link-local addresses, where a cloud's DNS server may be behind the engine's resolver.
    """
    dns_networks = sorted({str(LINK_LOCAL_NETWORK), *nameservers, *list_nameservers()})
    gateways = _list_gateways()
    interfaces = [(index, name) for index, name in socket.if_nameindex() if name != "lo"]
    _add_route(RT_TABLE_MAIN, RTN_UNREACHABLE, LINK_LOCAL_NETWORK, {})
    for gateway, index in gateways.items():
        _add_route(GATEWAY_TABLE, RTN_UNICAST, DEFAULT_NETWORK, {RTA_GATEWAY: IPv4Address(gateway).packed})
        next_hop = {RTA_GATEWAY: DUMMY_ADDRESS.packed, RTA_OIF: struct.pack("I", index)}
        _add_route(DISCARD_TABLE, RTN_UNICAST, DEFAULT_NETWORK, next_hop, RTNH_F_ONLINK)
    for index, _ in interfaces:
        _add_route(LOOPBACK_TABLE, RTN_LOCAL, DEFAULT_NETWORK, {RTA_OIF: struct.pack("I", index)})

    for address, port in [*((server, DNS_PORT) for server in dns_networks), *exceptions]:
        network = IPv4Network(address)
        selector = {FRA_DPORT_RANGE: struct.pack("HH", port, port)} if port else {}
        if network.overlaps(LINK_LOCAL_NETWORK):
            overlap = network if network.subnet_of(LINK_LOCAL_NETWORK) else LINK_LOCAL_NETWORK
            _add_rule(1, overlap, GATEWAY_TABLE, selector)
        _add_rule(2, network, RT_TABLE_MAIN, selector)

    for network in LINK_LOCAL_NETWORK, *map(IPv4Network, {*host_addresses, *gateways}):
        # For a socket that is bound to an interface, Linux treats a refused destination as on-link.
        for _, name in interfaces:
            _add_rule(3, network, LOOPBACK_TABLE, {FRA_OIFNAME: name.encode() + b"\0"})
        # Refusing every protocol would make reverse-path filtering drop the gateway's ARP requests.
        for protocol in socket.IPPROTO_TCP, socket.IPPROTO_UDP:
            _add_rule(4, network, None, {FRA_IP_PROTO: bytes([protocol])})
        # Refusing ICMP would make it drop the gateway's "fragmentation needed" messages too.
        _add_rule(4, network, DISCARD_TABLE, {FRA_IP_PROTO: bytes([socket.IPPROTO_ICMP])})


def _list_gateways() -> dict[str, int]:
    """Return the index of each gateway's interface, by the gateway's address."""
    with open("/proc/net/route") as file:
        rows = [line.split() for line in list(file)[1:]]
    return {
        socket.inet_ntoa(struct.pack("I", int(row[2], 16))): socket.if_nametoindex(row[0])
        for row in rows
        if int(row[2], 16)
    }


def _add_route(
    table: int, route_type: int, network: IPv4Network, attributes: dict[int, bytes], flags: int = 0
) -> None:
    scope = RT_SCOPE_HOST if route_type == RTN_LOCAL else 0
    _send_request(RTM_NEWROUTE, network, table, scope, route_type, flags, attributes)


def _add_rule(priority: int, network: IPv4Network, table: int | None, selector: dict[int, bytes]) -> None:
    """Look up packets for `network` that match `selector` in `table`, or refuse them if that is None."""
    action = FR_ACT_TO_TBL if table else FR_ACT_PROHIBIT
    attributes = selector | {FRA_PRIORITY: struct.pack("I", priority)}
    _send_request(RTM_NEWRULE, network, table or 0, 0, action, 0, attributes)


def _send_request(
    message_type: int,
    network: IPv4Network,
    table: int,
    scope: int,
    action: int,
    flags: int,
    attributes: dict[int, bytes],
) -> None:
    """Send a `struct rtmsg`, or a `struct fib_rule_hdr`, which has the same layout. Raise any OSError."""
    body = struct.pack("8BI", socket.AF_INET, network.prefixlen, 0, 0, table, 0, scope, action, flags)
    for attribute_type, value in (attributes | {RTA_DST: network.network_address.packed}).items():
        body += struct.pack("HH", 4 + len(value), attribute_type) + value + bytes(-len(value) % 4)
    header = struct.pack(
        "IHHII", 16 + len(body), message_type, NLM_F_REQUEST | NLM_F_ACK | NLM_F_CREATE, 0, 0
    )
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as netlink:
        netlink.send(header + body)
        error_number = -struct.unpack_from("i", netlink.recv(4096), 16)[0]
    if error_number:
        raise OSError(error_number, f"cannot restrict the sandbox's routes: {os.strerror(error_number)}")
