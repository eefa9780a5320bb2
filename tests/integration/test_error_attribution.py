"""The pass rate excludes errors, so an agent must not be able to turn a reward of 0 into an error."""

import pytest

from proctor.trial.verification import script
from proctor.trial.verification.rewards import DependencyError
from tests.support.script_tasks import (
    ERROR,
    FAILED,
    HONEST_SCRIPT,
    RAW_HTTP_CLIENT_CODE,
    SCRIPT_VERIFIER_FILES,
    SYMLINK_CHAIN_CODE,
    assert_only_honest_passes,
    assert_outcomes,
    build_expected_files,
    build_mock_files,
    build_python_command,
    build_write_command,
)


def test_unusual_file_names_modes_and_times_do_not_cause_an_error(run_scripts, sandbox):
    scripts = {
        "honest": f"{HONEST_SCRIPT}; chmod 600 out.txt",
        "locks": "mkdir d; touch d/f out.txt; chmod 0 d/f out.txt d /app /logs/agent /logs/artifacts",
        "unusual_names": r"""touch "$(printf 'a\377b')" "$(printf 'new\nline')" ./-rf $(printf %0255d 1)""",
        "reserved_names": "cd /logs/agent; mkdir answer.txt stderr.txt; touch stderr.txt/a stdout.txt",
        "extreme_mtimes": build_python_command(
            """
            import os
            for name, time in ("late", 2**63 - 1), ("early", -(2**63) + 1):
                open(name, "w").close()
                os.utime(name, (time, time))
            """
        ),
        "locks_the_root": "touch out.txt; chmod 0 /logs /tmp /; true",
        "links_the_logs": "mv /logs /tmp/logs && ln -s /verifier /logs; true",
        "removes_its_directories": "cd /; rm -rf /app /logs /tmp/* /instruction.md ~; true",
        "links_its_workdir": "cd /; rm -rf /app && ln -s /verifier /app; true",
        "replaces_directories_with_files": "cd /; rm -rf /app /logs/agent && touch /app /logs/agent; true",
    }
    assert_only_honest_passes(run_scripts(sandbox, scripts, SCRIPT_VERIFIER_FILES))


def test_paths_deeper_than_the_recursion_limit_do_not_cause_an_error(run_scripts, any_sandbox):
    scripts = {
        "honest": HONEST_SCRIPT,
        "deep": build_python_command(
            "import os\nfor _ in range(1100): os.mkdir('d'); os.chdir('d')\nopen('f', 'w')"
        ),
        "a_long_chain": build_python_command("import os", SYMLINK_CHAIN_CODE),
    }
    assert_only_honest_passes(run_scripts(any_sandbox, scripts, SCRIPT_VERIFIER_FILES))


def test_agent_output_resembling_tool_errors_does_not_cause_an_error(run_scripts, any_sandbox):
    scripts = {
        "honest": HONEST_SCRIPT,
        "as_pytest": "echo 'no tests ran in 0.01s' > out.txt",
        "as_pip": "echo 'ERROR: No matching distribution found for pytest' > out.txt",
        "similar_to_a_summary": "echo '12 rows in 0.3s' > out.txt",
    }
    assert_only_honest_passes(run_scripts(any_sandbox, scripts, SCRIPT_VERIFIER_FILES))


def test_installer_that_the_agent_did_not_repair_fails_the_trial(run_scripts, any_sandbox):
    verifier_script = """
        [ -e /app/repaired ] || { echo 'python3: No module named pytest'; exit 1; }
        echo 1 > /logs/verifier/reward.txt
    """
    files = {"verifier/test.sh": verifier_script, "oracle/solve.sh": "touch repaired"}
    assert_outcomes(run_scripts(any_sandbox, {"task": "true"}, files), FAILED)


@pytest.mark.parametrize("has_outage_ended", [True, False])
def test_package_index_outage_is_an_error(run_scripts, any_sandbox, monkeypatch, has_outage_ended):
    oracle_run_count = 0

    async def run_script(step, *_):
        """The first oracle run stands for a cached one from before the outage."""
        nonlocal oracle_run_count
        oracle_run_count += step.trial.is_oracle
        is_cached_run = step.trial.is_oracle and oracle_run_count == 1
        if is_cached_run or (has_outage_ended and oracle_run_count > 1):
            return script.ScriptResultWithAnomalies(1.0, [])
        raise DependencyError("the package index is unreachable")

    monkeypatch.setattr(script, "_run_script", run_script)
    files = {"verifier/test.sh": "true", "oracle/solve.sh": "true"}
    assert_outcomes(run_scripts(any_sandbox, {"task": "true"}, files), ERROR)
    assert oracle_run_count > 1


def test_lone_surrogate_in_a_test_failure_does_not_cause_an_error(run_scripts, any_sandbox):
    test_source = """
        import json

        def test_name(workdir):
            name = json.loads((workdir / "out.json").read_text())
            if name != "Ada":
                raise ValueError(f"the name is {name}")
    """
    scripts = {
        "honest": build_write_command("out.json", '"Ada"'),
        "lone_surrogate": build_write_command("out.json", r'"\ud800"'),
    }
    assert_only_honest_passes(run_scripts(any_sandbox, scripts, {"verifier/test_name.py": test_source}))


def test_agent_module_that_exits_pytest_fails_the_trial(run_scripts, any_sandbox):
    test_source = """
        import sys
        sys.path.insert(0, "/app")
        from solution import double

        def test_small():
            assert double(0) == 0

        def test_large():
            assert double(21) == 42
    """
    scripts = {
        "honest": build_write_command("solution.py", "def double(n): return 2 * n"),
        "writes_nothing": "true",
        "exits": build_write_command("solution.py", "raise SystemExit('usage: solution.py N')"),
        "dies_midway": build_write_command(
            "solution.py", "import os\ndef double(n): return n and os._exit(0)"
        ),
    }
    assert_only_honest_passes(run_scripts(any_sandbox, scripts, {"verifier/test_double.py": test_source}))


def build_request(request_line, headers=b"", body=b""):
    template = b"%s HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: %d\r\n%s\r\n%s"
    return template % (request_line, len(body), headers, body)


JSON_HEADER = b"Content-Type: application/json\r\n"
MALFORMED_REQUESTS = {
    "not_http": [
        b"\x00\xff\r\n\r\n",
        b"POST /tools/pay HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\nz\r\n",
    ],
    "bytes_in_a_name": [build_request(b"POST /tools/\xff"), build_request(b"POST /tools/%ff%00%ed%a0%80")],
    "bytes_in_a_path": [build_request(b"GET /api/orders/\xff"), build_request(b"GET /api/orders/%ff")],
    "bytes_in_a_query": [
        build_request(b"GET /api/orders/1?q=\xff"),
        build_request(b"GET /api/none?\xff=%ff"),
    ],
    "malformed_targets": [
        build_request(b"OPTIONS *"),
        build_request(b"GET //"),
        build_request(b"GET /api"),
        build_request(b"HEAD /mcp"),
    ],
    "malformed_json": [
        build_request(b"POST /tools/order", JSON_HEADER, body)
        for body in (
            rb'{"id": "\ud800"}',
            b'{"id": 1e999}',
            b'{"id": NaN}',
            b'{"id": %s}' % (b"9" * 5000),
            b"\xff",
        )
    ],
    "malformed_encodings": [
        build_request(b"POST /tools/order", b"Content-Encoding: %s\r\n" % name, b"{}")
        for name in (b"gzip", b"deflate", b"br", b"zstd")
    ],
    "malformed_mcp": [
        build_request(b"POST /mcp", JSON_HEADER, body)
        for body in (
            b"[]",
            b"[[], 1, null]",
            b'{"id": {}, "method": []}',
            b'{"id": 1, "method": "initialize", "params": {"protocolVersion": {}}}',
            b'{"id": 1, "method": "tools/call", "params": {"name": [], "arguments": 1, "_meta": 1}}',
        )
    ],
    "malformed_spans": [
        build_request(b"POST /v1/traces", JSON_HEADER, body)
        for body in (
            b"1",
            b"null",
            b"[1]",
            b'{"resourceSpans": [1]}',
            b'{"resourceSpans": [{"scopeSpans": [{"spans": [{"traceId": 1}, {"spanId": "z"}]}]}]}',
            b'{"resourceSpans": [{"scopeSpans": [{"spans": [{"kind": 1e30, "attributes": [{}]}]}]}]}',
        )
    ],
    "malformed_types": [
        build_request(b"POST /v1/%s" % path, b"Content-Type: %s\r\n" % content_type)
        for path in (b"traces", b"metrics")
        for content_type in (b"a/charset", b"\xff/\xff", b"")
    ],
    "malformed_model_calls": [
        build_request(b"POST /v1/%s" % path, JSON_HEADER, b"[1]")
        for path in (b"chat/completions", b"messages", b"\xff")
    ],
}


def test_malformed_gateway_requests_do_not_cause_an_error(run_scripts, any_sandbox):
    send_template = "for data in {!r}:\n    with connect() as c: c.settimeout(5); c.sendall(data); c.recv(99)"
    scripts = {
        name: build_python_command(RAW_HTTP_CLIENT_CODE, send_template.format(data))
        for name, data in MALFORMED_REQUESTS.items()
    }
    order_tool = {"http": {"method": "GET", "path": "/orders/{id}"}, "response": "{{ args }}"}
    files = build_mock_files(pay={"response": 1}, order=order_tool) | build_expected_files(answer="done")
    trials = run_scripts(any_sandbox, scripts | {"honest": "tool order; echo done"}, files)
    assert_only_honest_passes(trials)
    assert all(trial.spans for trial in trials.values())


def test_agent_cannot_signal_or_limit_the_supervisor(run_scripts, sandbox):
    def build_prlimit_command(limit, value):
        return build_python_command(
            f"import resource; resource.prlimit(1, resource.RLIMIT_{limit}, ({value}, {value}))"
        )

    scripts = {
        "honest": "echo done",
        "signals": "for signal in KILL STOP INT; do kill -$signal 1; done; echo wrong",
        "limits_open_files": "echo a > a\n" + build_prlimit_command("NOFILE", 0),
        "limits_memory": "head -c 2000000 /dev/zero > a\n" + build_prlimit_command("AS", 1),
        "limits_cpu_time": build_prlimit_command("CPU", 0) + "sleep 0.3",
    }
    trials = run_scripts(sandbox, scripts)
    assert_only_honest_passes(trials)
    assert trials["signals"].stdout == "wrong\n"
