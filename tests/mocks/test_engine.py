import asyncio
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from proctor_mocks.engine import MockEngine, MockError
from proctor_mocks.tools import Tool
from tests.support.mock_tools import build_engine, call_single_tool

SCHEMA = {"type": "object", "properties": {"q": {"type": "string"}}, "required": ["q"]}
LONG_QUERY = " ".join(f"w{index}" for index in range(200_000))


def test_first_matching_rule_replies_and_each_rule_has_its_own_sequence():
    rules = [
        {"when": {"n": {"$gt": 5}}, "sequence": [{"error": "Busy"}, {"response": "big"}]},
        {"when": {"n": {"$gt": 1}}, "response": "some"},
    ]
    engine = build_engine(t={"rules": rules, "response": None}, bare={"rules": rules})
    assert [engine.call_tool("t", {"n": number}).result for number in (2, 9, 2, 9, 9)] == [
        "some",
        None,
        "some",
        "big",
        "big",
    ]
    assert engine.call_tool("t", {"n": "9"}).error is None
    assert engine.call_tool("bare", {}).error.type == "NoRuleMatched"


def test_only_one_concurrent_call_receives_first_sequence_entry():
    engine = build_engine(t={"latency_ms": 5, "sequence": [{"response": 1}, {"response": 2}]})

    async def call_and_wait():
        outcome = engine.call_tool("t", {})
        await asyncio.sleep(outcome.delay_sec)
        return outcome.result

    async def call_concurrently():
        return await asyncio.gather(*(call_and_wait() for _ in range(50)))

    assert sorted(asyncio.run(call_concurrently())) == [1] + [2] * 49


def test_rejected_calls_do_not_advance_sequence():
    engine = build_engine(t={"parameters": SCHEMA, "sequence": [{"response": 1}, {"response": 2}]})
    unlisted = engine.call_tool("other", {})
    assert (unlisted.refusal, unlisted.status, unlisted.error.type) == ("unlisted", 404, "UnknownTool")
    for args, message_fragment in [({}, "'q'"), ({"q": ["x" * 10**6]}, "q: "), ([], "object")]:
        outcome = engine.call_tool("t", args)
        assert (outcome.refusal, outcome.status) == ("invalid", 400)
        assert message_fragment in outcome.error.message and len(outcome.error.message) < 500
    assert engine.call_tool("t", {"q": ""}).result == 1


def test_latency_scale_applies_to_delay_but_not_to_hang():
    specs = {"t": {"latency_ms": 80, "rules": [{"response": 1}]}, "h": {"hang": True}}
    assert build_engine(**specs).call_tool("t", {}).delay_sec == 0.08
    assert build_engine(latency_scale=0, **specs).call_tool("t", {}).delay_sec == 0
    assert build_engine(latency_scale=0, **specs).call_tool("h", {}).delay_sec == math.inf


def test_random_outcomes_depend_on_seed_and_not_on_other_tools():
    def collect_outcomes(seed, interleave_other_tool):
        spec = {"response": "{{ uuid }}", "error_rate": 0.3, "latency_ms": [10, 20]}
        engine = build_engine(seed, t=spec, other=spec)
        outcomes = []
        for _ in range(200):
            if interleave_other_tool:
                engine.call_tool("other", {})
            outcomes.append(engine.call_tool("t", {}))
        return outcomes

    outcomes = collect_outcomes("a", False)
    assert outcomes == collect_outcomes("a", True) != collect_outcomes("b", False)
    assert 40 < sum(outcome.status == 503 for outcome in outcomes) < 80
    assert len({outcome.delay_sec for outcome in outcomes if 0.01 <= outcome.delay_sec <= 0.02}) == 200


def test_header_values_are_percent_encoded():
    engine = build_engine(t={"response": 1, "headers": {"X-Echo": "{{ args.x }}", "X-Count": 3}})
    assert engine.call_tool("t", {"x": "a\r\nB: é"}).headers == {"X-Echo": "a%0D%0AB: %C3%A9", "X-Count": "3"}


def test_tool_without_templates_does_not_import_slow_libraries():
    code = (
        "import sys; from proctor_mocks.engine import MockEngine; from proctor_mocks.tools import Tool;"
        "MockEngine({'t': Tool(response=1)}, seed='').call_tool('t', {});"
        "print({'jinja2', 'jsonschema', 'regex', 're2'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_documentation_examples_load_and_execute():
    manual = (Path(__file__).parents[2] / "docs" / "mocks.md").read_text()
    examples = [yaml.safe_load(block) for block in re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL)]
    # An example with a list of sources needs the task loader, and its files.
    examples = [example for example in examples if isinstance(example["tools"], dict)]
    tools = {
        name: Tool.model_validate(spec) for example in examples for name, spec in example["tools"].items()
    }
    state = next(example["state"] for example in examples if "state" in example)
    assert (
        MockEngine(tools, state, seed="s").call_tool("cancel_order", {"order_id": "O-1"}).result["status"]
        == "cancelled"
    )


@pytest.mark.parametrize(
    ("spec", "args"),
    [
        ({"response": "{{ [args.q] | containing(args.q) }}"}, {"q": LONG_QUERY}),
        ({"response": "{{ args.a | select('in', args.b) }}"}, {"a": [0] * 10**5, "b": [1] * 10**5}),
        ({"response": "{{ args.a | unique }}"}, {"a": [index * (2**61 - 1) for index in range(10**5)]}),
        (
            {"response": "{% for a in args.q %}{% for b in args.q %}{{ b }}{% endfor %}{% endfor %}"},
            {"q": LONG_QUERY},
        ),
        ({"rules": [{"when": {"q": {"$regex": "[xy].z"}}, "response": 1}] * 5000}, {"q": LONG_QUERY}),
    ],
)
def test_exceeding_call_cpu_limit_rejects_call_and_all_later_calls(spec, args, monkeypatch):
    monkeypatch.setattr("proctor_mocks.engine.MAX_CALL_CPU_SEC", 0.05)
    engine = build_engine(t=spec, quick={"response": 1})
    assert [engine.call_tool(*call).refusal for call in (("t", args), ("quick", {}))] == ["limit", "limit"]


def test_calls_of_one_trial_share_cpu_limit(monkeypatch):
    monkeypatch.setattr("proctor_mocks.engine.MAX_TRIAL_CPU_SEC", 0.05)
    engine = build_engine(t={"response": "{{ args.a | sum }}"})
    rejection_reasons = [engine.call_tool("t", {"a": [1.5] * 1000}).refusal for _ in range(1000)]
    assert (rejection_reasons[0], rejection_reasons[-1]) == (None, "limit")


def test_template_error_on_agent_controlled_state_rejects_call():
    tools = {"put": Tool(set={"state.n": "{{ args.n }}"}), "next": Tool(response="{{ state.n + 1 }}")}
    engine = MockEngine(tools, {"n": 1}, seed="s")
    engine.call_tool("put", {"n": "x"})
    assert engine.call_tool("next", {}).refusal == "invalid"
    uninitialized_engine = MockEngine(tools, {}, seed="s")
    assert uninitialized_engine.call_tool("next", {}).refusal == "invalid"


@pytest.mark.parametrize(
    "spec", [{"response": "{{ state.cuont + 1 }}"}, {"set": {"state.a.b": 1}}, {"append": {"state.count": 1}}]
)
def test_template_error_independent_of_agent_raises_mock_error(spec):
    with pytest.raises(MockError, match="state"):
        call_single_tool(spec, {"x": 1}, {"count": 1})
