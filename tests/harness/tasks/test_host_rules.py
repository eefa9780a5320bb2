"""Parsing and matching of `allowed_hosts` entries."""

import pytest

from proctor.tasks.host_rules import HostRule, list_unapproved_hosts, parse_ip_address


@pytest.mark.parametrize(
    ("entry", "allowed", "denied"),
    [
        ("Example.test.", "example.test:8", "a.example.test:80 example.test.evil.test:80 myexample.test:80"),
        ("*.example.test", "a.example.test:80 a.b.example.test:443", "example.test:80 aexample.test:80"),
        ("example.test:443", "example.test:443", "example.test:22"),
        ("10.0.0.0/24", "10.0.0.9:80 ::ffff:10.0.0.9:80", "10.0.1.9:80 167772169:80 ::1:80"),
        ("[::1]:80", "::1:80", "::1:81"),
        ("bücher.test", "xn--bcher-kva.test:80", "bucher.test:80"),
    ],
)
def test_rule_matches_only_listed_hosts_and_ports(entry, allowed, denied):
    for addresses, expected in (allowed, True), (denied, False):
        for host, _, port in (address.rpartition(":") for address in addresses.split()):
            assert HostRule.parse(entry).matches_host(host, int(port)) is expected, host


@pytest.mark.parametrize(
    "entry", ["", "*", "https://a.test", "a.test/path", "a.*.test", "me@a.test", "a.test:x", "a b"]
)
def test_malformed_entry_raises_value_error(entry):
    with pytest.raises(ValueError, match="not a host"):
        HostRule.parse(entry)


def test_mapped_nat64_and_unspecified_addresses_are_not_global():
    assert not any(
        parse_ip_address(address).is_global
        for address in ("::ffff:127.0.0.1", "64:ff9b::10.0.0.1", "0.0.0.0")
    )


def test_local_entries_require_approval():
    public_hosts = ["example.test", "*.example.test", "8.8.8.0/24", "[2606:4700::1]:443"]
    local_hosts = ["LOCALHOST.", "localhost:80", "127.0.0.2", "[::1]:80", "10.0.0.0/24", "169.254.0.0/16"]
    local_hosts += ["0.0.0.0/0", "126.0.0.0/7", "::/0", "100.64.0.1"]
    assert list_unapproved_hosts(public_hosts + local_hosts, []) == local_hosts
    assert list_unapproved_hosts(local_hosts, ["localhost", "0.0.0.0/0", "::/0"]) == []
    entries = ["localhost", "localhost:80", "10.0.0.0/8", "10.0.0.5:22"]
    assert list_unapproved_hosts(entries, ["localhost:80", "10.0.0.0/24"]) == ["localhost", "10.0.0.0/8"]
