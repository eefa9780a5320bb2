"""The headers and bodies of REST calls."""

import httpx
import pytest

from proctor import load
from proctor.errors import TaskFileError
from tests.support.gateway_agents import assert_passed
from tests.support.mock_tools import build_engine

TOKEN = "tangerine-token-7741"
PAY_TOOL = {
    "http": {"method": "POST", "path": "/pay"},
    "rules": [{"if": "not headers.authorization", "error": "Unauthorized"}],
    "response": "{{ headers['idempotency-key'] }}",
}


def test_headers_reach_rules_and_checks_and_credentials_are_not_stored(evaluate_agent, tmp_path):
    def run_agent(clients):
        url = f"{clients.url}/api/pay"
        assert httpx.post(url, trust_env=False).status_code == 401
        headers = {"Authorization": f"Bearer {TOKEN}", "Idempotency-Key": "7", "X-Api-Key": TOKEN}
        assert httpx.post(url, headers=headers, trust_env=False).json() == "7"
        return "done"

    header_patterns = [
        {"Authorization": f"Bearer {TOKEN}", "Idempotency-Key": 7},
        {"authorization": {"$absent": True}},
        {"x-api-key": {"$any_of": ["other", TOKEN]}},
        {"authorization": "Bearer other"},
    ]
    expected = {
        "must_call": [{"tool": "pay", "headers": header_patterns[0]}],
        "must_not_call": [{"tool": "pay", "headers": pattern} for pattern in header_patterns],
    }
    run = evaluate_agent(run_agent, {"tools": {"pay": PAY_TOOL}, "expected": expected})
    checks = [
        (check.passed, check.calls) for check in run.results[0].checks if check.name.startswith("must_")
    ]
    assert checks == [(True, [1]), (False, [1]), (False, [0]), (False, [1]), (True, [])]
    stored_files = [path for path in (tmp_path / "runs").rglob("*") if path.is_file()]
    assert [path.name for path in stored_files if TOKEN.encode() in path.read_bytes()] == []


def test_oracle_sends_its_headers(write_refund_suite, run_evaluation):
    call = {"tool": "pay", "headers": {"Authorization": f"Bearer {TOKEN}"}}
    case = {"oracle": {"calls": [call]}, "expected": {"must_call": [call | {"succeeded": True}]}}
    assert_passed(run_evaluation(write_refund_suite(case | {"tools": {"pay": PAY_TOOL}}), agent="oracle"))


def test_error_body_link_header_and_file(evaluate_agent, tmp_path):
    content = bytes(range(256))
    (tmp_path / "logo.png").write_bytes(content)
    link = '{% if not args.page %}<{{ base_url }}/items?page=2>; rel="next"{% endif %}'
    tools = {
        "items": {"http": {"path": "/items"}, "response": [], "headers": {"Link": link}},
        "logo": {"http": {"path": "/logo"}, "rules": [{"sequence": [{"file": "logo.png"}]}]},
        "post": {"http": {"path": "/post"}, "error": {"status": 200, "body": {"error": "{{ args.id }}"}}},
    }

    def run_agent(clients):
        with httpx.Client(base_url=clients.url, trust_env=False) as client:
            last_page = client.get(client.get("/api/items").links["next"]["url"])
            assert (last_page.json(), last_page.headers.get("Link")) == ([], None)
            head, logo = client.head("/api/logo"), client.get("/api/logo")
            assert (head.content, head.headers["Content-Length"]) == (b"", "256")
            assert (logo.content, logo.headers["Content-Type"]) == (content, "image/png")
            assert client.get("/tools/logo").json()["result"]["size"] == 256
            error = client.get("/api/post?id=x")
            assert (error.status_code, error.json()) == (200, {"error": "x"})
            assert client.get("/tools/post").status_code == 400
        return "done"

    expected = {"answer": "done", "must_not_call": [{"tool": "post", "succeeded": True}]}
    assert_passed(evaluate_agent(run_agent, {"tools": tools, "expected": expected}))


def test_response_file_is_a_data_file_and_part_of_the_digest(write_refund_suite, tmp_path):
    suite = write_refund_suite({"tools": {"logo": {"file": "logo.png"}}})
    digests, data_files = set(), set()
    for content in b"\xff", b"\xfe":
        (tmp_path / "logo.png").write_bytes(content)
        digests.add(load([suite], data_files=data_files)[0].digest)
    assert len(digests) == 2
    assert data_files == {tmp_path / "logo.png"}


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ({"tools": {"a": {"file": "../logo.png"}}}, "hidden or outside"),
        ({"tools": {"a": {"file": "."}}}, "not a regular file"),
        ({"tools": {"a": {"error": {"status": 200}}}}, "requires `body`"),
        ({"expected": {"must_call": [{"tool": "a", "headers": {"Cookie": {"$regex": "a"}}}]}}, "as a hash"),
    ],
)
def test_invalid_definition_is_a_load_error(write_refund_suite, case, message):
    with pytest.raises(TaskFileError, match=message):
        load([write_refund_suite(case)])


def test_let_variable_takes_precedence_over_a_request_variable():
    engine = build_engine(
        get={"let": {"headers": "1", "base_url": "2"}, "response": "{{ headers + base_url }}"}
    )
    assert engine.call_tool("get", {}).result == 3
