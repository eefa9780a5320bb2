"""Parses and matches the entries of a task's `allowed_hosts`."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from urllib.parse import urlsplit

HOSTNAME_PATTERN = re.compile(r"([a-z0-9_-]{1,63}\.){0,126}[a-z0-9_-]{1,63}")
_NAT64_NETWORK = IPv6Network("64:ff9b::/96")
_LOCAL_NETWORKS = [
    ip_network(network)
    for network in (
        "0.0.0.0/8",
        "10.0.0.0/8",
        "100.64.0.0/10",
        "127.0.0.0/8",
        "169.254.0.0/16",
        "172.16.0.0/12",
        "192.0.0.0/22",
        "192.168.0.0/16",
        "198.18.0.0/15",
        "224.0.0.0/3",
        "::/8",
        "fc00::/6",
    )
]


@dataclass(frozen=True)
class HostRule:
    """One entry of `allowed_hosts`: a hostname, a `*.domain` wildcard or an IP network."""

    host: str | IPv4Network | IPv6Network
    port: int | None = None
    """None allows every port."""

    @classmethod
    def parse(cls, entry: str) -> "HostRule":
        """Parse `entry`. Raise ValueError, listing the valid forms, if it is malformed."""
        normalized_entry = entry.strip().lower()
        with suppress(ValueError):
            return cls(ip_network(normalized_entry))
        with suppress(ValueError):
            url = urlsplit(f"//{normalized_entry}")
            if url.netloc == normalized_entry and url.hostname and "@" not in normalized_entry:
                with suppress(ValueError):
                    return cls(ip_network(url.hostname), url.port)
                hostname = url.hostname.rstrip(".").encode("idna").decode()
                if HOSTNAME_PATTERN.fullmatch(hostname.removeprefix("*.")):
                    return cls(hostname, url.port)
        raise ValueError(
            f"{entry!r} is not a host; write example.com, *.example.com, example.com:443 or 10.0.0.0/24"
        )

    def matches_host(self, host: str, port: int) -> bool:
        """Return True if the rule allows a connection to `port` on `host`, a hostname or an IP address."""
        if self.port not in (None, port):
            return False
        if isinstance(self.host, str):
            return host == self.host or (self.host.startswith("*.") and host.endswith(self.host[1:]))
        address = parse_ip_address(host)
        return address is not None and address in self.host

    @property
    def is_local(self) -> bool:
        """Whether the rule can allow an address of this machine or of its private network."""
        if isinstance(self.host, str):
            return self.host == "localhost"
        return not self.host.is_global or any(self.host.overlaps(network) for network in _LOCAL_NETWORKS)

    def covers_rule(self, other: "HostRule") -> bool:
        """Return True if this rule allows every connection that `other` allows."""
        if self.port not in (None, other.port):
            return False
        if isinstance(self.host, str) or isinstance(other.host, str):
            return self.host == other.host
        return other.host[0] in self.host and other.host[-1] in self.host


def list_unapproved_hosts(allowed_hosts: Iterable[str], approved_hosts: Sequence[str]) -> list[str]:
    """Return the local entries of a task's `allowed_hosts` that no entry of `approved_hosts` covers."""
    approved_rules = [HostRule.parse(entry) for entry in approved_hosts]
    rule_by_entry = {entry: HostRule.parse(entry) for entry in allowed_hosts}
    return [
        entry
        for entry, rule in rule_by_entry.items()
        if rule.is_local and not any(approved_rule.covers_rule(rule) for approved_rule in approved_rules)
    ]


def parse_ip_address(host: str) -> IPv4Address | IPv6Address | None:
    """Return `host` as an IP address, or None if it is not one.

    An IPv4-mapped or NAT64 address is returned as the IPv4 address that it embeds.
    """
    try:
        address = ip_address(host)
    except ValueError:
        return None
    if isinstance(address, IPv6Address) and (address.ipv4_mapped or address in _NAT64_NETWORK):
        return IPv4Address(address.packed[-4:])
    return address
