"""HTTP clients on the host, configured by the proxy variables and SSL_CERT_FILE."""

import ipaddress
import os
import ssl
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import certifi

KEEPALIVE_TIMEOUT_SEC = 4
"""Shorter than uvicorn's 5 s, so that a request does not race with the server's closing of a connection."""


def create_client_session(url: str, timeout: aiohttp.ClientTimeout) -> aiohttp.ClientSession:
    """Return a client for the host of `url`, with no cookies and no limit on its connection count."""
    url_parts = urlsplit(url)
    # Loading the CA certificates takes longer than a local call, so plain HTTP skips it.
    ssl_context = _create_ssl_context() if url_parts.scheme == "https" else True
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_TIMEOUT_SEC, ssl=ssl_context),
        timeout=timeout,
        cookie_jar=aiohttp.DummyCookieJar(),
        # `trust_env` would look the proxy up in a thread for each request, and send credentials from .netrc.
        proxy=_find_proxy(url_parts.scheme, str(url_parts.hostname)),
        skip_auto_headers=("Content-Type",),
    )


def _create_ssl_context() -> ssl.SSLContext:
    context = ssl.create_default_context()  # OpenSSL reads SSL_CERT_FILE and SSL_CERT_DIR.
    if not (os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")):
        context.load_verify_locations(certifi.where())  # Some Python builds have no system certificates.
    return context


def _find_proxy(scheme: str, host: str) -> str | None:
    if _is_loopback(host) or proxy_bypass(host):
        return None
    proxy = getproxies().get(scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
