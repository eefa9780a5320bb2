import copy
import json
import pickle
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from proctor_mocks.engine import MockEngine
from proctor_mocks.tools import Tool
from proctor_mocks.values import Change, compute_diff
from tests.support.mock_tools import call_single_tool

SHOP = yaml.safe_load((Path(__file__).parent / "shop.yaml").read_text())
TOOLS = {name: Tool.model_validate(spec) for name, spec in SHOP["tools"].items()}


@pytest.fixture
def shop():
    return MockEngine(TOOLS, SHOP["state"], seed="s", now="2026-10-12")


STRINGS = st.sampled_from(
    ["c1", "c2", "O-009", "O-010", "mug", "pen", "{{ state }}", "__class__", "\ud800", ""]
)
ARBITRARY_VALUES = st.recursive(
    STRINGS | STRINGS | st.sampled_from([None, True, 0, 1, 2, -1, 1.5, 1e308, 10**400]),
    lambda children: st.lists(children, max_size=2) | st.dictionaries(STRINGS, children, max_size=2),
    max_leaves=3,
)
ARGUMENT_NAMES = ["order_id", "customer", "id", "sku", "quantity", "page", "query", "name", "ids", "text"]
VALID_ARGUMENTS = {
    "order_id": "O-009",
    "customer": "c1",
    "id": "c1",
    "sku": "pen",
    "quantity": 1,
    "ids": ["O-010"],
}
CALLS = st.tuples(
    st.sampled_from(list(TOOLS)),
    st.dictionaries(st.sampled_from(ARGUMENT_NAMES), ARBITRARY_VALUES, max_size=3),
    st.booleans(),
)


def test_state_edit_is_visible_to_later_calls_but_not_in_earlier_results(shop):
    earlier_result = shop.call_tool("get_order", {"order_id": "O-009"}).result
    outcome = shop.call_tool("cancel_order", {"order_id": "O-009"})
    assert outcome.result == earlier_result | {"status": "cancelled"} and outcome.writes
    assert outcome.changes == [Change("/orders/1/status", "replace", "pending", "cancelled")]
    assert shop.call_tool("get_order", {"order_id": "O-009"}).result["status"] == "cancelled"
    assert earlier_result["status"] == SHOP["state"]["orders"][1]["status"] == "pending"


@pytest.mark.parametrize(("order_id", "status"), [("O-1", 404), ("O-008", 409), (None, 404), ([], 404)])
def test_error_rule_leaves_state_unchanged(shop, order_id, status):
    assert shop.call_tool("cancel_order", {"order_id": order_id}).status == status
    assert shop.state is SHOP["state"]


def test_where_page_and_containing_filters_select_records(shop):
    def list_order_ids(**args):
        return [order["id"] for order in shop.call_tool("list_orders", args).result["orders"]]

    assert (list_order_ids(), list_order_ids(page=2), list_order_ids(page=3)) == (
        ["O-008", "O-009"],
        ["O-010"],
        [],
    )
    assert list_order_ids(customer="c1", status="pending") == ["O-009"]
    assert shop.call_tool("list_orders", {"page": 0}).refusal == "invalid"
    assert [product["sku"] for product in shop.call_tool("search_products", {"query": "BLUE"}).result] == [
        "pen",
        "mug",
    ]


def test_checkout_uses_decimal_arithmetic_and_generates_next_id(shop):
    result = shop.call_tool("checkout", {"customer": "c1"}).result
    assert (result["order"]["id"], result["order"]["total"], result["balance"]) == ("O-011", 24.5, 75.6)
    assert result["order"]["items"] == SHOP["state"]["carts"]["c1"]
    assert [product["stock"] for product in shop.state["products"]] == [1, 47, 0]
    assert shop.call_tool("checkout", {"customer": "c1"}).status == 409
    assert shop.call_tool("checkout", {"customer": "c2"}).status == 402


def test_set_merge_append_and_delete_update_state(shop):
    created = shop.call_tool("create_customer", {"name": "Cy"})
    assert (created.status, created.headers) == (201, {"Location": "/v1/customers/c3"})
    updated = shop.call_tool("update_customer", {"id": "c3", "email": "c@example.com"})
    assert updated.result == {"name": "Cy", "balance": 0, "email": "c@example.com"}
    cart = shop.call_tool("add_to_cart", {"customer": "c3", "sku": "pen", "quantity": 2}).result
    assert cart == [{"sku": "pen", "quantity": 2, "price": 0.1}]
    assert shop.call_tool("remove_from_cart", {"customer": "c3", "sku": "pen"}).result == []
    assert len(cart) == 1
    shop.call_tool("add_note", {"order_id": "O-008", "text": "hi"})
    assert shop.state["orders"][0]["notes"] == ["2026-10-12: hi"]
    assert shop.call_tool("purge_orders", {"ids": ["O-008", "O-009", "O-008"]}).result == ["O-010"]


def test_call_reports_removals_in_same_order_as_compute_diff(shop):
    changes = shop.call_tool("purge_orders", {"ids": ["O-009", "O-008"]}).changes
    assert changes == compute_diff(SHOP["state"], shop.state) and len(changes) == 2


def test_scalar_variable_keeps_its_value_after_edit(shop):
    assert shop.call_tool("refund_order", {"order_id": "O-009"}).result == {"refunded": 12.3}
    assert shop.state["customers"]["c1"]["balance"] == 112.4


@pytest.mark.parametrize(
    ("tool", "args"),
    [
        ("update_customer", {"id": "c9", "name": "X"}),
        ("remove_from_cart", {"customer": "c1", "sku": "ink"}),
        ("refund_order", {}),
        ("purge_orders", {"ids": ["O-008", "O-404"]}),
    ],
)
def test_edit_of_missing_path_returns_not_found_and_leaves_state_unchanged(shop, tool, args):
    assert shop.call_tool(tool, args).error.type == "NotFound"
    assert shop.state is SHOP["state"]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(CALLS, min_size=3, max_size=8))
def test_arbitrary_arguments_never_raise_or_mutate_returned_values(calls):
    engine, snapshots = MockEngine(TOOLS, SHOP["state"], seed="s"), []
    for name, args, use_valid_defaults in calls:
        before = engine.state
        snapshots.append((before, copy.deepcopy(before)))
        outcome = engine.call_tool(name, VALID_ARGUMENTS | args if use_valid_defaults else args)
        snapshots.append((outcome, copy.deepcopy(outcome)))
        json.dumps([outcome.result, engine.state], allow_nan=False)
        assert bool(outcome.changes) == bool(compute_diff(before, engine.state))
        assert not (outcome.error and outcome.changes)
    assert all(value == snapshot for value, snapshot in snapshots)


def test_reply_can_edit_state_and_return_error():
    outcome = call_single_tool({"add": {"state.charged": 5}, "error": "GatewayTimeout"})
    assert (outcome.status, outcome.changes) == (504, [Change("/charged", "add", after=5)])


def test_tools_round_trip_through_json_and_pickle_after_use(shop):
    shop.call_tool("checkout", {"customer": "c1"})
    for tool in TOOLS.values():
        assert Tool.model_validate_json(tool.model_dump_json()) == tool == pickle.loads(pickle.dumps(tool))


def test_edit_invalidated_by_earlier_edit_returns_not_found():
    tool = Tool(set={"state[args.key]": "{{ args.value }}"}, add={"state.a.n": 1})
    outcome = MockEngine({"t": tool}, {"a": {"n": 1}}, seed="s").call_tool("t", {"key": "a", "value": []})
    assert (outcome.status, outcome.changes) == (404, [])


def test_state_nesting_depth_is_limited():
    engine = MockEngine({"t": Tool(set={"state.a": {"last": "{{ state.a }}"}})}, {}, seed="s")
    rejection_reasons = [engine.call_tool("t", {}).refusal for _ in range(110)]
    assert (rejection_reasons[90], rejection_reasons[-1]) == (None, "invalid")
