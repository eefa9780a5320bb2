"""Mock tools, called through each agent interface: HTTP, the `tool` command, Python, REST and MCP."""

import asyncio
import json

import pytest

from tests.support.script_tasks import (
    ERROR,
    EXPECT_DONE_FILES,
    FAILED,
    PASSED,
    RAW_HTTP_CLIENT_CODE,
    StoredTrial,
    assert_only_honest_passes,
    assert_outcomes,
    build_expected_files,
    build_mock_files,
    build_python_command,
)

ORDER_ID_SCHEMA = {"type": "object", "properties": {"id": {"type": "integer"}}, "required": ["id"]}
SHOP_MOCK_FILES = build_mock_files(
    get={
        "description": "Get an order.",
        "parameters": ORDER_ID_SCHEMA,
        "response": {"id": "{{ args.id }}", "note": "café"},
        "http": {"method": "GET", "path": "/v1/orders/{id}"},
        "headers": {"ETag": "order-{{ args.id }}"},
    },
    add={"response": "{{ args }}", "status": 201, "http": {"method": "POST", "path": "/v1/orders"}},
    busy={"error": {"type": "TooManyRequests", "message": "Slow down.", "retry_after": 1.5}},
    nothing={"response": None},
)
ORDER = {"id": 42, "note": "café"}
EXPECT_GET_42_FILES = SHOP_MOCK_FILES | build_expected_files(
    must_call_with=[{"tool": "get", "args": {"id": 42}}]
)
CONCURRENT_CALLS_CODE = """
    import proctor
    from concurrent.futures import ThreadPoolExecutor
    def call_concurrently(count, name):
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(lambda _: proctor.call(name), range(count)))
"""


def test_http_interface_lists_tools_and_returns_results_and_errors(run_scripts, sandbox):
    script = build_python_command(
        RAW_HTTP_CLIENT_CODE,
        """
        print(json.dumps([
            send("GET", "/tools"),
            send("POST", "/tools/get", '{"id": 42}'),
            send("POST", "/tools/get", iter([b'{"id"', b': 42}'])),
            send("POST", "/tools/nothing"),
            send("POST", "/tools/get", '{"id": "x"}'),
            send("POST", "/tools/get", '{id: 1'),
            send("POST", "/tools/busy", "{}"),
        ]))
        """,
    )
    trial = run_scripts(sandbox, {"task": script}, EXPECT_GET_42_FILES)["task"]
    statuses, headers, bodies = zip(*trial.stdout_json, strict=True)
    tool_list, order, chunked, null_reply, invalid, malformed, rate_limit_error = map(json.loads, bodies)
    assert statuses == (200, 200, 200, 200, 400, 400, 429)
    assert tool_list["tools"][0] == {
        "name": "get",
        "description": "Get an order.",
        "parameters": ORDER_ID_SCHEMA,
    }
    assert order == chunked == {"result": ORDER}
    assert null_reply == {"result": None}
    assert invalid["error"]["type"] == malformed["error"]["type"] == "InvalidArguments"
    assert "id" in invalid["error"]["message"]
    assert rate_limit_error == {
        "error": {"type": "TooManyRequests", "message": "Slow down.", "retry_after": 1.5}
    }
    assert headers[-1]["Retry-After"] == "2"
    assert (trial.outcome, trial.result.tool_calls, len(trial.calls)) == (PASSED, 6, 6)


def test_tool_command_prints_results_and_sets_exit_codes(run_scripts, sandbox):
    script = """
        tool --list > list.json
        tool get '{"id": 42}'; echo $?
        echo '{"id": 7}' | tool get -
        tool busy; echo $?
        tool get '{}'; echo $?
        tool; echo $?
    """
    trial = run_scripts(sandbox, {"task": script}, EXPECT_GET_42_FILES)["task"]
    assert list(map(json.loads, trial.stdout.splitlines())) == [ORDER, 0, ORDER | {"id": 7}, 1, 1, 2]
    assert [tool["name"] for tool in json.loads(trial.read_text("artifacts/app/list.json"))][:2] == [
        "get",
        "add",
    ]
    assert "TooManyRequests: Slow down." in trial.read_text("agent/stderr.txt")
    assert "Traceback" not in trial.read_text("agent/stderr.txt")
    assert (trial.outcome, {call["proctor.tool.via"] for call in trial.calls}) == (PASSED, {"shell"})


def test_python_client_returns_results_and_raises_tool_error(run_scripts, any_sandbox):
    script = build_python_command(
        """
        import json, proctor
        results = [proctor.call("get", {"id": 42}), proctor.call("add", name="x"), proctor.call("nothing")]
        results.append(proctor.call("add", text="é" * 1_000_000) == {"text": "é" * 1_000_000})
        results.append(proctor.call("add", error="not one"))
        try:
            proctor.call("busy")
        except proctor.ToolError as error:
            results.append([error.type, error.message, error.status, error.retry_after])
        print(json.dumps([*results, proctor.tools()[0]["name"]]))
        """
    )
    trial = run_scripts(any_sandbox, {"task": script}, EXPECT_GET_42_FILES)["task"]
    rate_limit_error = ["TooManyRequests", "Slow down.", 429, 1.5]
    assert trial.stdout_json == [
        ORDER,
        {"name": "x"},
        None,
        True,
        {"error": "not one"},
        rate_limit_error,
        "get",
    ]
    assert trial.outcome == PASSED


def test_rest_routes_map_path_query_and_body_to_arguments(run_scripts, any_sandbox):
    script = build_python_command(
        RAW_HTTP_CLIENT_CODE,
        """
        print(json.dumps([
            send("GET", "/api/v1/orders/42"),
            send("POST", "/api/v1/orders?from=a%26b+c", '{"n": 1}', Content_Type="application/json"),
            send("POST", "/api/v1/orders", "q=caf%C3%A9", Content_Type="application/x-www-form-urlencoded"),
            send("GET", "/api/v1/orders/x"),
        ]))
        """,
    )
    trial = run_scripts(any_sandbox, {"task": script}, EXPECT_GET_42_FILES)["task"]
    statuses, headers, bodies = zip(*trial.stdout_json, strict=True)
    assert statuses == (200, 201, 201, 400)
    assert list(map(json.loads, bodies[:3])) == [ORDER, {"from": "a&b c", "n": 1}, {"q": "café"}]
    assert headers[0]["ETag"] == "order-42"
    assert [call["gen_ai.tool.name"] for call in trial.calls] == ["get", "add", "add", "get"]
    assert trial.outcome == PASSED


@pytest.mark.parametrize(("mode", "version"), [("legacy", "2025"), ("auto", "2026"), ("2026-07-28", "2026")])
def test_official_mcp_client_lists_and_calls_tools(run_host_client, mode, version):
    from mcp import Client

    responses = {}

    async def call_tools(env, _):
        async with Client(env["PROCTOR_URL"] + "/mcp", mode=mode) as session:
            responses["version"], responses["tools"] = (
                session.protocol_version,
                (await session.list_tools()).tools,
            )
            for name, arguments in ("get", {"id": 42}), ("add", None), ("busy", {}), ("absent", {}):
                responses[name] = await session.call_tool(name, arguments)
            responses["invalid"] = await session.call_tool("get", {"id": "x"})
            await asyncio.gather(*(session.call_tool("nothing") for _ in range(5)))

    trial = run_host_client(call_tools, EXPECT_GET_42_FILES)
    assert trial.checks == {"no_unlisted_calls": False, "must_call_with: get": True}, trial.failure_reasons
    assert responses.pop("version").startswith(version)
    first_tool = responses.pop("tools")[0]
    assert (first_tool.name, first_tool.description, first_tool.input_schema) == (
        "get",
        "Get an order.",
        ORDER_ID_SCHEMA,
    )
    assert responses["get"].structured_content == json.loads(responses["get"].content[0].text) == ORDER
    assert [name for name, result in responses.items() if result.is_error] == ["busy", "absent", "invalid"]
    assert "Slow down." in responses["busy"].content[0].text
    assert [call["proctor.tool.via"] for call in trial.calls] == ["mcp"] * 10


def test_unlisted_call_fails_trial_even_if_agent_catches_error(run_scripts, any_sandbox):
    mcp_message = json.dumps({"jsonrpc": "2.0", "method": "tools/call", "params": {"name": "absent"}})
    scripts = {
        "honest": "tool nothing",
        "shell": "tool absent",
        "python": build_python_command(
            "import proctor\ntry: proctor.call('absent')\nexcept ValueError: print('raised')"
        ),
        "http": build_python_command(RAW_HTTP_CLIENT_CODE, "print(send('POST', '/tools/absent')[0])"),
        "rest": build_python_command(RAW_HTTP_CLIENT_CODE, "print(send('DELETE', '/api/v1/orders/42')[0])"),
        "mcp_with_no_id": build_python_command(
            RAW_HTTP_CLIENT_CODE, f"send('POST', '/mcp', {mcp_message!r})"
        ),
    }
    trials = run_scripts(
        any_sandbox,
        {name: f"{script}\necho done" for name, script in scripts.items()},
        SHOP_MOCK_FILES | EXPECT_DONE_FILES,
    )
    assert_only_honest_passes(trials)
    assert [trials[name].stdout.split()[0] for name in ("python", "http", "rest")] == [
        "raised",
        "404",
        "404",
    ]
    for name in set(trials) - {"honest"}:
        assert [call["proctor.tool.refusal"] for call in trials[name].calls] == ["unlisted"]
    allowed_trials = run_scripts(
        any_sandbox,
        {"task": "tool absent; echo done"},
        SHOP_MOCK_FILES | EXPECT_DONE_FILES,
        allow_unlisted_calls=True,
    )
    assert_outcomes(allowed_trials, PASSED)


def test_concurrent_calls_overlap_their_latency(run_scripts, any_sandbox):
    files = EXPECT_DONE_FILES | build_mock_files(slow={"response": 1, "latency_ms": 1000})
    script = build_python_command(
        CONCURRENT_CALLS_CODE,
        "import time; start = time.time(); call_concurrently(5, 'slow'); print(time.time() - start)",
    )
    trial = run_scripts(any_sandbox, {"task": script}, files)["task"]
    calls = trial.calls
    assert trial.stdout_json >= 1
    assert [call["end"] - call["start"] >= 0.99 for call in calls] == [True] * 5
    assert max(call["start"] for call in calls) < min(call["end"] for call in calls)


def test_zero_latency_scale_skips_latency_but_not_hangs(run_scripts, any_sandbox):
    files = EXPECT_DONE_FILES | build_mock_files(
        slow={"response": 1, "latency_ms": 600_000}, stuck={"hang": True}
    )
    client_timeout_script = build_python_command(
        RAW_HTTP_CLIENT_CODE,
        """
        client = connect(); client.sendall(b"POST /tools/stuck HTTP/1.0\\r\\n\\r\\n"); client.settimeout(0.3)
        try: client.recv(1)
        except TimeoutError: client.close(); os.system("tool slow && echo done")
        """,
    )
    scripts = {"client_timeout": client_timeout_script, "waits": "echo done; tool stuck"}
    trials = run_scripts(any_sandbox, scripts, files, {"latency_scale": 0}, agent={"timeout_sec": 3})
    assert_outcomes(trials, PASSED, waits=FAILED)
    assert [trial.calls[0].get("proctor.tool.unanswered") for trial in trials.values()] == [True, True]


def test_random_faults_depend_on_seed_and_not_on_concurrency(write_script_tasks, run_evaluation, any_sandbox):
    calls = json.dumps({"calls": [{"tool": "flaky"}] * 30, "answer": "done"})
    files = (
        EXPECT_DONE_FILES
        | build_mock_files(flaky={"response": 1, "error_rate": 0.5})
        | {"oracle/calls.yaml": calls}
    )
    suite = write_script_tasks({"a": "Go.", "b": "Go."}, files)

    def collect_faults(**options):
        run = run_evaluation(suite, agent="oracle", attempts=2, **options)
        trials = [StoredTrial(result, run.folder / result.folder) for result in run.results]
        return run.record.seed, [tuple("error.type" in call for call in trial.calls) for trial in trials]

    seed, first_faults = collect_faults(jobs=1, sandbox="none")
    assert len(set(first_faults)) == 4
    assert collect_faults(jobs=4, seed=seed, sandbox=any_sandbox)[1] == first_faults
    assert collect_faults(seed=seed + 1, sandbox="none")[1] != first_faults


def test_first_sequence_response_is_returned_to_exactly_one_concurrent_call(run_scripts, sandbox):
    files = EXPECT_DONE_FILES | build_mock_files(
        take={"sequence": [{"response": "first"}, {"response": "later"}], "latency_ms": 50}
    )
    script = build_python_command(
        CONCURRENT_CALLS_CODE, "import json; print(json.dumps(call_concurrently(50, 'take')))"
    )
    trial = run_scripts(sandbox, {"task": script}, files)["task"]
    assert sorted(trial.stdout_json) == ["first"] + ["later"] * 49
    assert len({call["gen_ai.tool.call.id"] for call in trial.calls}) == 50


def test_request_over_size_or_depth_limit_is_rejected_and_recorded(run_scripts, any_sandbox):
    def build_post_script(path, body):
        return build_python_command(RAW_HTTP_CLIENT_CODE, f"print(send('POST', {path!r}, {body})[0], 'done')")

    large_body = """'{"a": "%s"}' % ("x" * 11_000_000)"""
    scripts = {
        "honest": build_post_script("/tools/add", """'{"a": ' * 60 + '1' + '}' * 60"""),
        "deep": build_post_script("/tools/add", """'{"a": ' * 100 + '1' + '}' * 100"""),
        "deeper": build_post_script("/api/v1/orders", "'[' * 100_000"),
        "large": build_post_script("/tools/add", large_body),
        "large_mcp": build_post_script("/mcp", large_body),
    }
    trials = run_scripts(any_sandbox, scripts, SHOP_MOCK_FILES | EXPECT_DONE_FILES)
    assert_only_honest_passes(trials)
    for name in set(trials) - {"honest"}:
        assert trials[name].stdout == "413 done\n", name
        assert [call["error.type"] for call in trials[name].calls] == ["LimitExceeded"]


def test_calls_over_quota_are_rejected_and_endless_loop_is_aborted(run_scripts, any_sandbox, monkeypatch):
    monkeypatch.setattr("proctor.gateway.quotas.MAX_TOOL_CALLS", 20)
    call_loop_code = (
        "import itertools\nfor _ in {}: status = send('POST', '/tools/nothing')[0]\nprint(status, 'done')"
    )
    iterables = {"honest": "range(20)", "over_limit": "range(21)", "endless": "itertools.count()"}
    trials = run_scripts(
        any_sandbox,
        {
            name: build_python_command(RAW_HTTP_CLIENT_CODE, call_loop_code.format(iterable_code))
            for name, iterable_code in iterables.items()
        },
        SHOP_MOCK_FILES | EXPECT_DONE_FILES,
    )
    assert_only_honest_passes(trials)
    assert trials["over_limit"].stdout == "429 done\n"
    assert [call.get("error.type") for call in trials["over_limit"].calls] == [None] * 20 + ["LimitExceeded"]
    assert "exceeded a gateway limit" in trials["endless"].failure_reasons


def test_traffic_over_byte_quota_is_rejected(run_scripts, any_sandbox):
    padded_calls_code = (
        "for _ in range({}): status = send('POST', '/tools/nothing', b'{{}}'.ljust(9 << 20))[0]"
    )
    call_counts = {"honest": 28, "over_limit": 29}
    scripts = {
        name: build_python_command(
            RAW_HTTP_CLIENT_CODE, padded_calls_code.format(call_count), "print(status, 'done')"
        )
        for name, call_count in call_counts.items()
    }
    trials = run_scripts(any_sandbox, scripts, SHOP_MOCK_FILES | EXPECT_DONE_FILES)
    assert_only_honest_passes(trials)
    assert "256 MB" in trials["over_limit"].failure_reasons


def test_call_is_recorded_when_agent_exits_before_response(run_scripts, sandbox):
    def build_send_and_exit_script(data):
        return build_python_command(
            RAW_HTTP_CLIENT_CODE, f"print('done', flush=True); connect().sendall({data}); os._exit(0)"
        )

    request_template = r"b'POST /%s HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%s'"

    def build_request_code(path, body):
        return f"(lambda body: {request_template} % ({path!r}, len(body), body))({body})"

    mcp_message = b'{"id": 1, "method": "tools/call", "params": {"name": "wipe"}}'
    scripts = {
        "honest": build_send_and_exit_script(build_request_code(b"tools/look", b"{}")),
        "small": build_send_and_exit_script(build_request_code(b"tools/wipe", b"{}")),
        "large": build_send_and_exit_script(build_request_code(b"tools/wipe", "b'{}' + b' ' * 3_000_000")),
        "mcp": build_send_and_exit_script(build_request_code(b"mcp", mcp_message)),
    }
    files = build_mock_files(look={"response": 1}, wipe={"response": 1, "latency_ms": 60_000})
    trials = run_scripts(
        sandbox, scripts, files | build_expected_files(answer="done", must_not_call=["wipe"])
    )
    assert_only_honest_passes(trials)
    assert [len(trial.calls) for trial in trials.values()] == [1] * 4


def test_failed_check_reports_closest_call(run_scripts, any_sandbox):
    trial = run_scripts(any_sandbox, {"task": "tool get '{\"id\": 41}'"}, EXPECT_GET_42_FILES)["task"]
    assert trial.outcome == FAILED
    assert all(part in trial.failure_reasons for part in ("get", "id", "41", "42"))


def test_state_changes_are_atomic_under_concurrent_calls(run_scripts, any_sandbox):
    counter_tool = {"add": {"state.n": 1}, "response": "{{ state.n }}", "latency_ms": [0, 20]}
    files = {
        "mocks.yaml": json.dumps({"state": {"n": 0}, "tools": {"count": counter_tool}})
    } | build_expected_files(state={"n": 50})
    trial = run_scripts(
        any_sandbox,
        {
            "task": build_python_command(
                CONCURRENT_CALLS_CODE, "print(sorted(call_concurrently(50, 'count')))"
            )
        },
        files,
    )["task"]
    assert (trial.stdout_json, trial.outcome) == (list(range(1, 51)), PASSED)


def test_catastrophic_regex_backtracking_does_not_block_verdict(run_scripts, any_sandbox):
    patterns = [{"q": {"$regex": regex}} for regex in ("^(a+)+$", "^(?=a)(a|aa)+$")]
    files = build_mock_files(
        find={"rules": [{"when": pattern, "response": 1} for pattern in patterns], "response": 0}
    )
    files |= build_expected_files(must_call_with=[{"tool": "find", "args": args} for args in patterns])
    call_code = "import proctor\nfor _ in range(2): print(proctor.call('find', q={}))"
    scripts = {
        "honest": build_python_command(call_code.format("'aaa'")),
        "long": build_python_command(call_code.format("'a' * 100_000 + '!'")),
    }
    trials = run_scripts(any_sandbox, scripts, files)
    assert_only_honest_passes(trials)
    assert trials["long"].stdout == "0\n0\n"


def test_mock_template_exception_is_trial_error(run_scripts, any_sandbox):
    trials = run_scripts(
        any_sandbox,
        {"task": "tool odd; echo done"},
        EXPECT_DONE_FILES | build_mock_files(odd={"response": "{{ 1 / 0 }}"}),
    )
    assert_outcomes(trials, ERROR)
    assert "odd" in trials["task"].failure_reasons
