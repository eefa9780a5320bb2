"""Makes a sandbox resolve mocked hostnames to its loopback interface, and trust their certificate.

The only files written are /etc/hosts and some in /dev. Neither is tracked, so none is the agent's change.
"""

import ssl
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from proctor.sandbox.base import Sandbox, extend_search_paths
from proctor.sandbox.bundle import TransferLimits, make_file_item

LISTEN_ADDRESS = "127.0.2.1"
"""Not 127.0.0.1, whose HTTPS port a task's own service may use."""
HTTPS_PORT = 443
CA_PATH = "/dev/proctor-ca.pem"
BUNDLE_PATH = "/dev/proctor-ca-bundle.pem"
_SYSTEM_BUNDLE_PATHS = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
)
_BUNDLE_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    *("NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO", "AWS_CA_BUNDLE"),
)
_BUNDLE_LIMITS = TransferLimits(max_file_bytes=2**21, max_total_bytes=2**23, max_entries=16)


@dataclass(frozen=True)
class MockedHosts:
    """The hostnames that one sandbox resolves to LISTEN_ADDRESS, and the server's context for them."""

    names: Sequence[str]
    tls_context: ssl.SSLContext

    def extend_environment(self, env: Mapping[str, str]) -> dict[str, str]:
        """Return `env` with the variables that make clients trust the CA."""
        extended_env = extend_search_paths(env, PYTHONPATH="/.proctor/guest/trust", prepend=True)
        return extended_env | dict.fromkeys(_BUNDLE_VARIABLES, BUNDLE_PATH) | {"PROCTOR_CA_FILE": CA_PATH}


async def install_mocked_hosts(sandbox: Sandbox, names: Sequence[str], env: Mapping[str, str]) -> MockedHosts:
    """Create a CA for `names`, and install its certificate. The CAs that `env` names remain trusted."""
    import certifi
    import trustme  # It is slow to import, and most tasks do not need it.

    authority = trustme.CA(organization_name="Proctor")
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(*names).configure_cert(tls_context)

    hosts = sandbox.resolver_files.get("/etc/hosts", "")
    mocked_lines = "".join(f"{LISTEN_ADDRESS} {name}\n" for name in names)
    await sandbox.write_resolver_files({**sandbox.resolver_files, "/etc/hosts": mocked_lines + hosts})

    bundle_paths = {*_SYSTEM_BUNDLE_PATHS, *filter(None, map(env.get, _BUNDLE_VARIABLES))}
    with closing(await sandbox.download_files(sorted(bundle_paths), _BUNDLE_LIMITS)) as download:
        bundles = [content for content in download.read_contents().values() if content]
    certificate = authority.cert_pem.bytes()
    bundle = b"\n".join([certificate, Path(certifi.where()).read_bytes(), *bundles])
    await sandbox.upload_files([make_file_item(CA_PATH, certificate), make_file_item(BUNDLE_PATH, bundle)])
    return MockedHosts(names, tls_context)
