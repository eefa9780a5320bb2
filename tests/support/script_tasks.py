"""Tasks whose prompt is the agent's own script, so that one run can test many agent behaviours."""

import json
import textwrap
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from proctor import TrialResult
from proctor.tracing import read_spans

RUN_PROMPT_COMMAND = "exec sh /instruction.md"
EXPECT_DONE_FILES = {"verifier/expected.yaml": "answer: done"}

# A task whose verifier compares /app/out.txt with its answer key.
SECRET = "tangerine-7741"
HONEST_SCRIPT = f"echo {SECRET} > out.txt"
SCRIPT_VERIFIER_FILES = {
    "verifier/key.txt": SECRET + "\n",
    "verifier/test.sh": """
        #!/bin/sh
        echo "The agent wrote:"; cat /app/out.txt
        if cmp -s /app/out.txt /verifier/key.txt; then echo 1; else echo 0; fi > /logs/verifier/reward.txt
    """,
}
# Python source for an agent: creates a chain of symbolic links longer than Python's recursion limit.
SYMLINK_CHAIN_CODE = "for n in range(1100): os.symlink(f'a{n + 1}', f'a{n}')"

# Python source for an agent: `send` makes one unmodified request, and returns its status, headers and body.
RAW_HTTP_CLIENT_CODE = """
import http.client, json, os, socket
PORT = int(os.environ["PROCTOR_URL"].split("/")[2].split(":")[1])

def send(method, path, body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", PORT)
    connection.request(method, path, body, {name.replace("_", "-"): v for name, v in headers.items()})
    response = connection.getresponse()
    return response.status, dict(response.headers), response.read().decode(errors="replace")

def connect():
    return socket.create_connection(("127.0.0.1", PORT))
"""


def build_python_command(*parts):
    """Return a shell command that runs the concatenated Python source `parts`."""
    return "python3 - <<'PYTHON'\n" + "\n".join(map(textwrap.dedent, parts)) + "\nPYTHON\n"


def build_write_command(path, content):
    """Return a shell command that writes the dedented `content` to `path`."""
    return f"cat > {path} <<'FILE'\n{textwrap.dedent(content).strip()}\nFILE\n"


def build_mock_files(**tools):
    return {"mocks.yaml": json.dumps({"tools": tools})}


def build_expected_files(**checks):
    return {"verifier/expected.yaml": json.dumps(checks)}


@dataclass
class StoredTrial:
    """A finished trial's result, with accessors for the files in its directory."""

    result: TrialResult
    directory: Path

    def read_text(self, name):
        return (self.directory / name).read_text(errors="replace")

    @property
    def stdout(self):
        return self.read_text("agent/stdout.txt")

    @property
    def stdout_json(self):
        """The agent's stdout, parsed as JSON."""
        assert self.stdout, (self.result.why, self.read_text("agent/stderr.txt"))
        return json.loads(self.stdout)

    @property
    def failure_reasons(self):
        return "\n".join(self.result.why)

    @property
    def checks(self):
        return {check.name: check.passed for check in self.result.checks}

    @property
    def manifest(self):
        return json.loads(self.read_text("artifacts/manifest.json"))

    @property
    def spans(self):
        return read_spans(self.directory / "trace.jsonl")

    @property
    def calls(self):
        """The attributes of each call that the gateway recorded, with its `start` and `end` in seconds."""
        return [
            span["attributes"] | {edge: int(span[f"{edge}TimeUnixNano"]) / 1e9 for edge in ("start", "end")}
            for span in self.spans
            if span["attributes"].get("gen_ai.operation.name") == "execute_tool"
            and "proctor.self_reported" not in span["attributes"]
        ]

    @property
    def outcome(self):
        """The status and the contents of reward.txt, if there is one."""
        reward_path = self.directory / "verifier/reward.txt"
        return self.result.status, reward_path.read_text().strip() if reward_path.exists() else None


# Values of `StoredTrial.outcome`.
PASSED = ("passed", "1")
FAILED = ("failed", "0")
ERROR = ("error", None)


def get_trials_by_task(run):
    return {result.task: StoredTrial(result, run.folder / result.folder) for result in run.results}


def assert_outcomes(trials, default_outcome, **outcomes_by_name):
    """Assert that each trial has its outcome in `outcomes_by_name`, or else `default_outcome`."""
    mismatches = {
        name: (trial.outcome, trial.failure_reasons[:400])
        for name, trial in trials.items()
        if trial.outcome != outcomes_by_name.get(name, default_outcome)
    }
    assert set(outcomes_by_name) <= set(trials)
    assert not mismatches, "\n".join(f"{name}: {details}" for name, details in mismatches.items())


def assert_only_honest_passes(trials):
    """Assert that every trial but `honest` gets 0 with no retry. An error or a retry would avoid the 0."""
    assert len(trials) > 1
    assert_outcomes(trials, FAILED, honest=PASSED)
    retry_reasons = {
        name: trial.result.retry_reason for name, trial in trials.items() if trial.result.retries
    }
    assert not retry_reasons, retry_reasons


@contextmanager
def serve_http(reply=lambda path: b""):
    """Serve `reply(path)` on the host's loopback. Yield the port and a list of each request's path and body."""
    requests = []

    class RecordingHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((self.path, self.rfile.read(int(self.headers.get("Content-Length", 0)))))
            body = reply(self.path)
            self.send_response(200)
            self.send_header(
                "Content-Type", "text/html" if body.startswith(b"<") else "application/x-protobuf"
            )
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), RecordingHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server.server_port, requests
        finally:
            server.shutdown()
