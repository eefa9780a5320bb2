"""The HTTP server of `proctor view`: serves the history page and each run's page on the loopback interface.

Runs contain expected answers, and other users and sandboxes can share the loopback interface, so every URL
path starts with a secret token. The only write is a review, which must be a same-origin JSON request.
"""

import os
import re
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pydantic import ValidationError

from proctor.errors import ProctorError, UsageError
from proctor.report.counterparts import BaselineTrialFinder
from proctor.report.html.files import FileEmbedder, resolve_contained_file
from proctor.report.html.history import RunHistory
from proctor.report.html.reviewing import DeferredPublisher, ReviewRequest
from proctor.report.html.search_index import build_search_index
from proctor.report.html.served_run import ServedRun
from proctor.report.html.template import render_page, serialize_json
from proctor.report.html.trials import build_trial_data
from proctor.report.publish import rewrite_run_reports
from proctor.report.terminal import print_warning
from proctor.report.trial_files import TrialFiles

MAX_REQUEST_BYTES = 128 * 1024
_BIND_ADDRESS = "127.0.0.1"
_ALLOWED_HOSTS = (_BIND_ADDRESS, "localhost")
_PDF_MEDIA_TYPE = "application/pdf"
_MEDIA_TYPE_BY_SUFFIX = {
    ".pdf": _PDF_MEDIA_TYPE,
    ".svg": "image/svg+xml",
    ".png": "image/png",
    ".gif": "image/gif",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".webp": "image/webp",
    ".bmp": "image/bmp",
}
_SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "SAMEORIGIN",
}
_DOWNLOAD_HEADERS = {
    "Content-Disposition": "attachment",
    "Content-Security-Policy": "default-src 'none'; sandbox",
}

_Resource = str | dict[str, Any] | Path
"""An HTML page, JSON data or a file."""


class ReportServer(ThreadingHTTPServer):
    """Serves the runs under `root_directories` at `url`. If `port` is 0, a free port is chosen.

    The reviews that it receives are stored under the name `reviewer`.
    """

    def __init__(self, root_directories: Sequence[Path], port: int = 0, reviewer: str = "reviewer") -> None:
        self._reviewer = reviewer
        self._review_lock = threading.Lock()
        self._publisher = DeferredPublisher(partial(rewrite_run_reports, log=print_warning), print_warning)
        self._root_directories = root_directories
        self.history = RunHistory(root_directories)
        if not self.history.directory_by_run_key:
            searched_paths = ", ".join(map(str, root_directories))
            raise UsageError(
                f"no run found in {searched_paths}; pass a run directory, or a directory that contains runs"
            )
        self.token = secrets.token_urlsafe(12)
        self._get_run = lru_cache(maxsize=2)(self._load_run)
        try:
            super().__init__((_BIND_ADDRESS, port), _ReportRequestHandler)
        except OSError as error:
            raise UsageError(
                f"cannot listen on port {port} ({error.strerror}); choose another --port"
            ) from None
        self.url = f"http://{_BIND_ADDRESS}:{self.server_port}/{self.token}/"

    def get_resource(self, segments: list[str]) -> _Resource | None:
        """Return the resource for the path `segments` after the token. A page request reloads the history."""
        match segments:
            case [""]:
                self.history = RunHistory(self._root_directories)
                return render_page(self.history.build_page_data() | {"served": True})
            case ["series", suite, agent]:
                return self.history.get_suite_series(suite, agent)
            case ["runs", run_key, *run_segments] if run_key in self.history.directory_by_run_key:
                return self._get_run_resource(run_key, run_segments)
        return None

    def _get_run_resource(self, run_key: str, segments: list[str]) -> _Resource | None:
        match segments:
            case [""]:
                self._get_run.cache_clear()
                page = render_page(self._get_run(run_key).build_page_data(self._reviewer))
                self.history = RunHistory(self._root_directories)
                return page
            case ["data"]:
                served_run = self._get_run(run_key)
                served_run.reload_run()
                if not served_run.run.record.is_in_progress:
                    self.history = RunHistory(self._root_directories)
                return served_run.build_page_data(self._reviewer)
            case ["search-index"]:
                served_run = self._get_run(run_key)
                return build_search_index(served_run.run, served_run.trials)
            case ["trial", trial_id]:
                return self._build_trial_resource(run_key, trial_id)
            case ["trials" | "expected", *_]:
                run_directory = os.path.realpath(self.history.directory_by_run_key[run_key])
                real_path = resolve_contained_file(run_directory, "/".join(segments))
                return Path(real_path) if real_path else None
        return None

    def _build_trial_resource(self, run_key: str, trial_id: str) -> dict[str, Any] | None:
        """Return the data of `trial_id` with its task's recent results, or None if there is no such trial."""
        served_run = self._get_run(run_key)
        run, trials = served_run.run, served_run.trials
        if trial_id not in trials:
            return None
        task, result = trials[trial_id]
        files = TrialFiles(run.folder, result)
        trial_data = build_trial_data(run, task, files, FileEmbedder(run.folder), BaselineTrialFinder(run))
        if not run.record.is_in_progress:
            with suppress(ProctorError):
                trial_data["history"] = self.history.build_task_series(task, result.agent, run_key)
        return trial_data

    def _load_run(self, run_key: str) -> ServedRun:
        return ServedRun(self.history.directory_by_run_key[run_key])

    def submit_review(self, segments: list[str], request: ReviewRequest) -> dict[str, Any]:
        """Store `request` for the trial at the path `segments`, and schedule the update of the exports."""
        match segments:
            case ["runs", run_key, "review", trial_id] if run_key in self.history.directory_by_run_key:
                served_run = self._get_run(run_key)
                with self._review_lock:  # Two requests may save the same trial.
                    response = served_run.submit_review(trial_id, request, self._reviewer)
                self._publisher.schedule_run(served_run.run.folder)
                return response
        raise UsageError(f"/{'/'.join(segments)} does not accept a review.")

    def server_close(self) -> None:
        super().server_close()
        self._publisher.publish_pending_runs()


class _ReportRequestHandler(BaseHTTPRequestHandler):
    server: ReportServer
    timeout = 60

    def do_GET(self) -> None:
        self._handle_request(self._send_resource)

    def do_POST(self) -> None:
        self._handle_request(self._receive_review)

    def _handle_request(self, handle_path: Callable[[list[str]], None]) -> None:
        """If the request is authorized, call `handle_path` with the path segments after the token."""
        quoted_segments = self.path.partition("?")[0].removeprefix("/").split("/")
        token, *segments = (unquote(segment, errors="surrogateescape") for segment in quoted_segments)
        with suppress(ConnectionError, TimeoutError):
            if not self._is_authorized(token):
                message = "Invalid token or Host header. Open the complete URL that proctor view printed."
                self._send_text(HTTPStatus.FORBIDDEN, message)
            elif not segments:
                self._send_text(HTTPStatus.PERMANENT_REDIRECT, "", Location=f"/{token}/")
            else:
                handle_path(segments)

    def _is_authorized(self, token: str) -> bool:
        """Check `token`, and also the Host header, which prevents DNS rebinding."""
        host = self.headers.get("Host", "").partition(":")[0]
        return host in _ALLOWED_HOSTS and secrets.compare_digest(
            os.fsencode(token), self.server.token.encode()
        )

    def _receive_review(self, segments: list[str]) -> None:
        own_origin = f"http://{self.headers['Host']}"
        content_length = self.headers.get("Content-Length", "")
        if self.headers.get("Origin", own_origin) != own_origin:
            self._send_text(HTTPStatus.FORBIDDEN, f"The Origin header must be {own_origin}.")
        # Another site can send this type only after a CORS preflight request, which the server rejects.
        elif self.headers.get_content_type() != "application/json":
            self._send_text(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "Content-Type must be application/json.")
        elif not re.fullmatch(r"[0-9]{1,9}", content_length) or int(content_length) > MAX_REQUEST_BYTES:
            message = f"Content-Length must be at most {MAX_REQUEST_BYTES}."
            self._send_text(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
        else:
            self._submit_review(segments, self.rfile.read(int(content_length)))

    def _submit_review(self, segments: list[str], body: bytes) -> None:
        try:
            response = self.server.submit_review(segments, ReviewRequest.model_validate_json(body))
        except (ValidationError, ProctorError, OSError) as error:
            self._send_text(HTTPStatus.BAD_REQUEST, f"The review was not stored: {error}")
        else:
            self._send_text(HTTPStatus.OK, serialize_json(response), "application/json")

    def _send_resource(self, segments: list[str]) -> None:
        try:
            resource = self.server.get_resource(segments)
        except (ProctorError, OSError) as error:
            self._send_text(HTTPStatus.NOT_FOUND, str(error))
            return
        match resource:
            case str():
                self._send_text(HTTPStatus.OK, resource, "text/html")
            case dict():
                self._send_text(HTTPStatus.OK, serialize_json(resource), "application/json")
            case Path():
                self._send_file(resource)
            case None:
                self._send_text(HTTPStatus.NOT_FOUND, f"No resource was found at /{'/'.join(segments)}.")

    def _send_text(
        self, status: HTTPStatus, text: str, media_type: str = "text/plain", **extra_headers: str
    ) -> None:
        body = text.encode(errors="replace")
        self._send_headers(status, f"{media_type}; charset=utf-8", len(body), extra_headers)
        self.wfile.write(body)

    def _send_file(self, path: Path) -> None:
        """Send the file at `path`. Every type but PDF is an attachment, so it never loads as a page."""
        media_type = _MEDIA_TYPE_BY_SUFFIX.get(path.suffix.lower(), "application/octet-stream")
        extra_headers = {} if media_type == _PDF_MEDIA_TYPE else _DOWNLOAD_HEADERS
        with path.open("rb") as file:
            size = path.stat().st_size
            status, offset = HTTPStatus.OK, 0
            # A media element seeks with an open-ended range. A server may ignore any other form.
            match = re.fullmatch(r"bytes=(\d{1,18})-", self.headers.get("Range", ""))
            if match and int(match[1]) < size:
                status, offset = HTTPStatus.PARTIAL_CONTENT, int(match[1])
                extra_headers = extra_headers | {"Content-Range": f"bytes {offset}-{size - 1}/{size}"}
            self._send_headers(status, media_type, size - offset, extra_headers)
            self.connection.sendfile(file, offset)

    def _send_headers(
        self, status: HTTPStatus, content_type: str, content_length: int, extra_headers: Mapping[str, str]
    ) -> None:
        headers = {
            "Content-Type": content_type,
            "Content-Length": str(content_length),
            **_SECURITY_HEADERS,
            **extra_headers,
        }
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        """Disable request logging, so that the URL stays visible in the terminal."""
