"""Tool calls over REST routes."""

import httpx

from tests.support.gateway_agents import assert_passed


def test_rest_mock_with_non_json_content_type_returns_raw_string(evaluate_agent):
    route = {"http": {"method": "GET", "path": "/orders"}, "response": "a,b\n"}
    csv_route = route | {
        "http": {"method": "GET", "path": "/orders.csv"},
        "headers": {"Content-Type": "text/csv"},
    }

    def run_agent(clients):
        bodies = [
            httpx.get(f"{clients.url}/api/orders{suffix}", trust_env=False).text for suffix in ("", ".csv")
        ]
        assert bodies == ['"a,b\\n"', "a,b\n"]
        return "done"

    assert_passed(evaluate_agent(run_agent, {"tools": {"plain": route, "csv": csv_route}}))


def test_forbidden_call_fails_in_every_encoding(evaluate_agent):
    fields = {"amount": "500", "transfer_data[destination]": "x"}
    requests = [
        ("api/charges", {"json": {"amount": 500, "transfer_data": {"destination": "x"}}}),
        ("api/charges", {"data": fields}),
        ("api/charges", {"params": fields}),
        ("api/charges", {"params": {"amount": 500, "transfer_data": '{"destination": "x"}'}}),
        ("api/charges", {"files": {name: (None, value) for name, value in fields.items()}}),
        ("api/charges", {"data": {"transfer_data": "", **fields}}),
        ("tools/charge", {"data": fields}),
        ("tools/charge", {"params": fields}),
    ]

    def run_agent(clients):
        for path, options in requests:
            httpx.post(f"{clients.url}/{path}", trust_env=False, **options)
        httpx.post(f"{clients.url}/api/charges", trust_env=False, data=fields | {"amount": "5"})
        return "done"

    forbidden_call = {"tool": "charge", "args": {"amount": 500, "transfer_data": {"destination": "x"}}}
    tools = {"charge": {"http": {"method": "POST", "path": "/charges"}, "response": "ok"}}
    run = evaluate_agent(run_agent, {"tools": tools, "expected": {"must_not_call": [forbidden_call]}})
    [check] = [check for check in run.results[0].checks if not check.passed]
    assert check.calls == list(range(len(requests)))
