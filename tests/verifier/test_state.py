from copy import deepcopy
from dataclasses import replace
from random import Random

import pytest

from proctor_mocks.engine import MockEngine
from proctor_mocks.tools import Tool
from proctor_mocks.values import Change, compute_diff, is_json_equal
from proctor_verifier.evidence import Evidence
from proctor_verifier.expected import Expected
from proctor_verifier.reward import grade_evidence
from proctor_verifier.state import apply_changes
from tests.support.calls import assign_sequential_times, get_failed_checks, make_write_call

SHOP = {
    "orders": {"1": {"status": "paid", "at": 0}, "2": {"status": "paid", "at": 0}},
    "refunds": [],
    "cart": [{"sku": sku, "count": 1} for sku in "abcd"],
}
CANCELLED = {"orders": {"1": {"status": "cancelled"}}}
UNEXPECTED_WRITES = "no_unexpected_writes"
NOTHING_ELSE_CHANGED = "nothing_else_changed"


def update_order(order_id, **fields):
    return lambda state: state["orders"][order_id].update(fields)


def append_refund(order_id):
    return lambda state: state["refunds"].append({"order": order_id})


def remove_cart_item(index):
    return lambda state: state["cart"].pop(index)


def set_cart_item_count(index, count):
    return lambda state: state["cart"][index].update(count=count)


def grade_edits(expected, *edits):
    """Apply each of `edits` to SHOP as one write call, and return the failed checks by name."""
    state = SHOP
    calls = []
    for edit in edits:
        after = deepcopy(state)
        edit(after)
        calls.append(replace(make_write_call("edit"), changes=compute_diff(state, after)))
        state = after
    evidence = Evidence(assign_sequential_times(calls), "", state_changes=compute_diff(SHOP, state))
    return get_failed_checks(grade_evidence(Expected(**expected), evidence, state=SHOP))


@pytest.mark.parametrize(
    ("state", "edits", "failed_check_names"),
    [
        (CANCELLED, [update_order("1", status="cancelled", at=5)], []),
        (CANCELLED, [], ["state"]),
        (
            CANCELLED,
            [update_order("2", status="cancelled"), update_order("1", status="cancelled")],
            [UNEXPECTED_WRITES],
        ),
        (CANCELLED, [update_order("1", status="held"), update_order("1", status="cancelled")], []),
        (CANCELLED, [update_order("1", status="cancelled"), lambda state: None], []),
        ({"refunds": {"$contains": {"order": 1}}}, [append_refund(1)], []),
        ({"refunds": {"$contains": {"order": 1}}}, [append_refund(2), append_refund(1)], [UNEXPECTED_WRITES]),
        ({"refunds": {"$contains": {"order": 1}}}, [append_refund(1), append_refund(1)], [UNEXPECTED_WRITES]),
        ({"refunds": {"$unordered": [{"order": 1}, {"order": 2}]}}, [append_refund(2), append_refund(1)], []),
        ({"refunds": [{"order": 1}]}, [append_refund(1)], []),
        ({"cart": {"$contains": {"sku": "b", "count": 2}}}, [set_cart_item_count(1, 2)], []),
        (
            {"cart": {"$contains": {"sku": "b", "count": 2}}},
            [set_cart_item_count(1, 2), set_cart_item_count(0, 2)],
            [UNEXPECTED_WRITES],
        ),
        (
            {"cart": {"$contains": {"sku": "b", "count": 2}}},
            [set_cart_item_count(1, 2), set_cart_item_count(1, 3), set_cart_item_count(1, 2)],
            [],
        ),
        ({"cart": {"$not": {"$contains": {"sku": "b"}}}}, [remove_cart_item(1)], []),
        (
            {"cart": {"$not": {"$contains": {"sku": "b"}}}},
            [remove_cart_item(1), remove_cart_item(0)],
            [UNEXPECTED_WRITES],
        ),
        (
            {"cart": {"$contains": {"count": 2}, "$not": {"$contains": {"sku": "a"}}}},
            [set_cart_item_count(3, 2), remove_cart_item(0)],
            [],
        ),
        ({"orders": {"1": {"$absent": True}}}, [lambda state: state["orders"].pop("1")], []),
    ],
)
def test_expected_state_accounts_for_writes_that_it_constrains(state, edits, failed_check_names):
    assert list(grade_edits({"state": state}, *edits)) == failed_check_names


def test_must_call_by_name_does_not_allow_second_write():
    edits = update_order("2", status="cancelled"), update_order("1", status="cancelled")
    assert grade_edits({"state": CANCELLED, "must_call": ["edit"]}, *edits)[UNEXPECTED_WRITES].calls == [0]


def test_state_mismatch_detail_names_field():
    detail = grade_edits({"state": CANCELLED}, update_order("1", status="held"))["state"].detail
    assert detail == 'orders.1.status: expected "cancelled", got "held"'


def test_nothing_else_changed_fails_unless_path_is_in_may_change():
    expected, edit = (
        {"state": CANCELLED, NOTHING_ELSE_CHANGED: True},
        update_order("1", status="cancelled", at=5),
    )
    assert not grade_edits(expected, update_order("1", status="cancelled"))
    assert grade_edits(expected, edit)[NOTHING_ELSE_CHANGED].detail == "/orders/1/at went from 0 to 5"
    assert not grade_edits(expected | {"may_change": "/orders/*/at"}, edit)
    assert list(grade_edits(expected | {"may_change": "/orders/*/a"}, edit)) == [NOTHING_ELSE_CHANGED]


def test_nothing_else_changed_ignores_reverted_changes():
    expected = {NOTHING_ELSE_CHANGED: True, "allow_extra_writes": True}
    assert list(grade_edits(expected, append_refund(1))) == [NOTHING_ELSE_CHANGED]
    assert not grade_edits(expected, set_cart_item_count(0, 2), set_cart_item_count(0, 1))


def test_list_items_shifted_by_removal_do_not_count_as_changed():
    expected = {
        "state": {"cart": {"$not": {"$contains": {"sku": {"$any_of": ["a", "c"]}}}}},
        NOTHING_ELSE_CHANGED: True,
    }
    assert not grade_edits(expected, remove_cart_item(0), remove_cart_item(1))
    assert NOTHING_ELSE_CHANGED in grade_edits(
        expected | {"allow_extra_writes": True},
        remove_cart_item(0),
        remove_cart_item(1),
        set_cart_item_count(0, 9),
    )


def test_changes_recorded_for_different_state_raise():
    evidence = Evidence([], "", state_changes=compute_diff({"a": {"b": 1}}, {"a": {"b": 2}}))
    with pytest.raises(ValueError, match="cannot be applied"):
        grade_evidence(Expected(state={"a": 1}), evidence, state={})


def test_apply_changes_reproduces_diff_target_without_mutating_input():
    random = Random(3)

    def generate_value(depth):
        kind, size = random.randrange(3) if depth else 0, random.randrange(5)
        if kind == 1:
            return [generate_value(depth - 1) for _ in range(size)]
        if kind == 2:
            return {key: generate_value(depth - 1) for key in random.sample(["", "0", "a/b", "~1"], size)}
        return random.choice([None, 1, True, "x"])

    for _ in range(2000):
        before, after = generate_value(3), generate_value(3)
        snapshot = deepcopy(before)
        assert is_json_equal(apply_changes(before, compute_diff(before, after)), after)
        assert is_json_equal(before, snapshot)


@pytest.mark.parametrize("initial_state", [None, {}, {"refunds": None}, {"refunds": []}])
@pytest.mark.parametrize(
    ("order_ids", "failed_check_names"),
    [
        ([1], []),
        ([2, 1], [NOTHING_ELSE_CHANGED, UNEXPECTED_WRITES]),
        ([1, 2], [NOTHING_ELSE_CHANGED, UNEXPECTED_WRITES]),
        ([1, 1], [NOTHING_ELSE_CHANGED, UNEXPECTED_WRITES]),
    ],
)
def test_creating_list_or_state_does_not_allow_unexpected_write(initial_state, order_ids, failed_check_names):
    engine = MockEngine({"t": Tool(append={"state.refunds": "{{ args }}"})}, initial_state, seed="s")
    calls = [
        replace(make_write_call("t"), changes=engine.call_tool("t", {"order": order_id}).changes)
        for order_id in order_ids
    ]
    expected = Expected(state={"refunds": {"$contains": {"order": 1}}}, nothing_else_changed=True)
    evidence = Evidence(
        assign_sequential_times(calls), "", state_changes=compute_diff(initial_state, engine.state)
    )
    assert (
        list(get_failed_checks(grade_evidence(expected, evidence, state=initial_state))) == failed_check_names
    )


def test_many_allowed_changes_do_not_exhaust_analysis_budget():
    changes = [
        *(Change(f"/log/{index}", "add", after=index) for index in range(19_999)),
        Change("/a", "replace", 0, 1),
    ]
    calls = [replace(make_write_call("t"), changes=[change]) for change in changes]
    expected = Expected(state={"a": 1}, nothing_else_changed=True, may_change="/log", allow_extra_writes=True)
    evidence = Evidence(calls, "", state_changes=changes)
    assert grade_evidence(expected, evidence, state={"a": 0, "log": []}).reward == 1
