"""Assembles the page from the sources in `page/`. Data is embedded as base64, so it cannot inject markup."""

import hashlib
import json
import zlib
from base64 import b64encode
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_SOURCE_DIRECTORY = Path(__file__).parent / "page"
_SORT_KEY_BY_FILENAME = {"base.js": -1, "page.css": -1, "main.js": 1}
"""Sources of one type are concatenated, so the scripts share one scope. The others are sorted by name."""

serialize_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def compress_to_base64(text: str) -> str:
    """Encode `text` as a payload for `decodePayload` in `page/main.js`."""
    return b64encode(zlib.compress(text.encode(), level=1)).decode()


def render_data_block(element_id: str, payload: str) -> str:
    """Return a non-executable script element that holds `payload`."""
    return f'<script type="application/octet-stream" id="{element_id}">{payload}</script>\n'


def render_page(page_data: dict[str, Any], part_blocks: Iterable[str] = ()) -> str:
    """Return the HTML document that renders `page_data`, with `part_blocks` embedded in it."""
    script = '"use strict";\n' + _concatenate_sources("*.js")
    content_security_policy = (
        f"default-src 'none'; script-src {_compute_csp_hash(script)} 'strict-dynamic'; "
        "style-src 'unsafe-inline'; "
        "img-src 'self' file: data:; frame-src 'self' file: blob:; object-src 'self' file: blob:; "
        "media-src 'self' file: blob:; connect-src 'self'; base-uri 'none'; form-action 'none'"
    )
    main_block = render_data_block("data", compress_to_base64(serialize_json(page_data)))
    return _read_source("page.html").format(
        policy=content_security_policy,
        style=_concatenate_sources("*.css"),
        data="".join([main_block, *part_blocks]),
        script=script,
    )


def _concatenate_sources(pattern: str) -> str:
    filenames = [path.name for path in _SOURCE_DIRECTORY.glob(pattern)]
    filenames.sort(key=lambda filename: (_SORT_KEY_BY_FILENAME.get(filename, 0), filename))
    return "\n".join(map(_read_source, filenames))


def _read_source(filename: str) -> str:
    return (_SOURCE_DIRECTORY / filename).read_text(encoding="utf-8")


def _compute_csp_hash(script: str) -> str:
    """Return the Content-Security-Policy source expression that allows the inline `script`."""
    return f"'sha256-{b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
