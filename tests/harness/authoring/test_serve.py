import asyncio
import json

import httpx
import pytest
from mcp import Client, StdioServerParameters

from tests.support.authoring_fixtures import PROCTOR_COMMAND, run_mcp_command


async def cancel_and_get_order(server):
    async with Client(server) as client:
        assert [tool.name for tool in (await client.list_tools()).tools] == ["get_order", "cancel", "stuck"]
        assert (await client.call_tool("get_order", {})).is_error
        await client.call_tool("cancel", {"id": "A"})
        return (await client.call_tool("get_order", {"id": "A"})).structured_content


def test_stdio_server_works_with_official_mcp_client(orders_suite):
    server = StdioServerParameters(
        command=PROCTOR_COMMAND[0],
        args=[*PROCTOR_COMMAND[1:], "serve", str(orders_suite), "cancel", "--stdio"],
    )
    assert asyncio.run(cancel_and_get_order(server)) == {"status": "cancelled"}


def test_stdio_server_survives_invalid_line_and_answers_unterminated_line(orders_suite, run_cli):
    call = {
        "jsonrpc": "2.0",
        "id": 7,
        "method": "tools/call",
        "params": {"name": "cancel", "arguments": {"id": "A"}},
    }
    process = run_cli("serve", orders_suite, "cancel", "--stdio", input=f"nonsense\n\n{json.dumps(call)}")
    assert [json.loads(line)["id"] for line in process.stdout.splitlines()] == [None, 7]
    assert 'cancel {"id": "A"} -> null' in process.stderr


def test_http_server_serves_tools_and_rejects_browser_requests(orders_suite, run_cli):
    with (
        run_mcp_command("serve", orders_suite, "cancel") as url,
        httpx.Client(base_url=url.removesuffix("/mcp")) as http,
    ):
        for headers in {"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}, {"Host": "rebound.test"}:
            assert http.post("/tools/cancel", json={"id": "A"}, headers=headers).status_code == 403
        assert http.get("/api/orders/A").json() == {"status": "open"}
        assert http.post("/openai/v1/chat/completions", json={}).status_code == 404
        assert asyncio.run(cancel_and_get_order(url)) == {"status": "cancelled"}
        assert (
            "choose another --port"
            in run_cli("serve", orders_suite, "cancel", "--port", http.base_url.port).stderr
        )
        with pytest.raises(httpx.ReadTimeout):
            http.post("/tools/stuck", timeout=0.2)
