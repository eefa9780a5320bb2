"""Whether a failed expression is the task's defect or the agent's mistake."""

import pytest

from proctor_mocks.engine import MockEngine, MockError
from proctor_mocks.tools import Tool
from tests.support.mock_tools import call_single_tool

STATE = {
    "price": "9.99",
    "rate": 2,
    "zero": 0,
    "items": {"pen": {"name": "Pen", "price": "0.10", "stock": 3}},
}
PARAMETERS = {"properties": {"qty": {"type": "integer"}, "sku": {"type": "string"}, "extra": {}}}
WRITER = Tool(set={"state.rate": "{{ args.rate }}", "state.cart": "{{ args.cart }}"})


def build_shop(spec):
    return MockEngine({"t": Tool(parameters=PARAMETERS, **spec), "write": WRITER}, STATE, seed="s")


@pytest.mark.parametrize(
    "spec",
    [
        {"response": "{{ args.qty * state.price }}"},
        {"response": "Total: {{ (args.qty * state.items[args.sku].price) | round(2) }}"},
        {"response": "{% if args.qty %}{{ args.qty + state.price }}{% endif %}"},
        {
            "let": {"item": "state.items[args.sku]", "total": "item.price * args.qty"},
            "response": "{{ total }}",
        },
        {"rules": [{"if": "args.qty > state.price", "response": 1}]},
        {"response": "{{ args.qty * state.prcie }}"},
        {"response": "{{ args.qtty * state.rate }}"},
        {"response": "{{ args.sku * state.rate }}"},
        {"response": "{{ args.qty / state.zero }}"},
        {"response": "{{ args.qty * (state.items | sum('price')) }}"},
        {"response": "{% for item in state.items | values %}{{ item.price * args.qty }}{% endfor %}"},
        {"response": "{% for sku, item in state.items | items %}{{ item.stok * args.qty }}{% endfor %}"},
        {"response": "{% for item in state.items | values if item.price > args.qty %}x{% endfor %}"},
        {"response": "{% for letter in args.sku %}{{ loop.index }}{% endfor %}{{ args.qty * state.price }}"},
        {"response": "{% for item in state.rate %}{{ args.qty }}{% endfor %}"},
        {"response": "{% set price = state.price %}{{ price * args.qty }}"},
        {"response": "{% if args.qty > 5 %}{% elif args.qty %}{{ args.qty * state.price }}{% endif %}"},
        {"add": {"state.items[args.sku].price": "{{ args.qty }}"}},
        {"append": {"state.items": "{{ args.sku }}"}},
    ],
    ids=str,
)
def test_failure_on_a_value_of_the_task_is_a_mock_error(spec):
    with pytest.raises(MockError, match=r"is defective: .+ failed: ."):
        build_shop(spec).call_tool("t", {"qty": 2, "sku": "pen"})


@pytest.mark.parametrize(
    ("template", "arguments"),
    [
        ("{{ args.qty * state.items[args.sku].stock }}", {"qty": 1, "sku": "unknown"}),
        ("{{ args.qty * state.items.pen[args.sku] }}", {"qty": 1, "sku": "name"}),
        ("{{ state.items.pen.stock / args.qty }}", {"qty": 0}),
        ("{{ args.extra * state.items.pen.stock }}", {"extra": "2"}),
        ("{{ args.extra + state.items.pen.name }}", {"extra": 2}),
        ("{{ args.qty * state.items.pen.stock }}", {}),
        ("{{ args.qty * state.cart }}", {"qty": 1}),
        ("{{ args.qty * state.rate }}", {"qty": 1}),
        ("{% for n in args.extra %}{{ 1 / n }}{% endfor %}", {"extra": [1, 0]}),
        ("{% for n in args.extra %}{{ n }}{% endfor %}", {"extra": 1}),
        ("{% for a, b in args.extra %}{{ a * b }}{% endfor %}", {"extra": [1]}),
        ("{% for item in state.items | values %}{{ item[args.sku] * 2 }}{% endfor %}", {"sku": "name"}),
        ("{% set field = state.items.pen[args.sku] %}{{ field * 2 }}", {"sku": "name"}),
        (
            "{% set n = 1 %}{% if args.sku %}{% set n = args.qty %}{% endif %}{{ 1 / n }}",
            {"sku": "a", "qty": 0},
        ),
        ("{{ state.price * 2 if args.qty else 1 / args.qty }}", {"qty": 0}),
    ],
)
def test_failure_that_the_agent_caused_rejects_the_call(template, arguments):
    engine = build_shop({"response": template})
    if "rate" in template:
        engine.call_tool("write", {"rate": "2"})
    assert engine.call_tool("t", arguments).refusal == "invalid"


def test_let_variables_may_be_defined_in_any_order():
    spec = {
        "let": {"total": "order.total", "order": "state.order"},
        "set": {"total": 2},
        "response": "{{ order }}",
    }
    assert call_single_tool(spec, state={"order": {"total": 1}}).result == {"total": 2}
