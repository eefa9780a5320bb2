"""Published prices and the `--prices` file."""

import pytest

from proctor import Options, UsageError
from proctor.models.pool import ProviderPool
from proctor.models.replies import ModelReply
from tests.support.scripted_model import ScriptedReply


def test_cost_reflects_cached_tokens_service_tier_and_replying_model(start_provider):
    start_provider()
    pool = ProviderPool(Options())
    reply = ModelReply("messages")
    usage = {"input_tokens": 1000, "cache_read_input_tokens": 10_000, "cache_creation_input_tokens": 2000}
    reply.read_event({"content": [], "usage": usage | {"output_tokens": 100}})
    cost = pool.prices.compute_cost(
        pool.providers.get_provider("anthropic"), "claude-haiku-4-5", reply.count_tokens()
    )
    assert cost == pytest.approx((1000 + 10_000 * 0.1 + 2000 * 1.25 + 100 * 5) / 1e6)

    def compute_price(**metadata):
        return pool.prices.compute_cost(
            pool.providers.get_provider("openai"), "gpt-5-mini", reply.count_tokens(), metadata
        )

    assert compute_price(service_tier="priority") > compute_price() < compute_price(model="gpt-5")


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("m: {input: 1, ouput: 2}", "output"),
        ("m: {input: -1, output: 2}", "input"),
        ("[1]", "each model's price"),
    ],
)
def test_invalid_price_file_error_names_line_and_field(write_files, content, expected_message):
    with pytest.raises(UsageError, match=rf"(?s)prices.yaml:1.*{expected_message}"):
        ProviderPool(Options(prices=write_files({"prices.yaml": content}) / "prices.yaml"))


def test_advisor_iteration_is_charged_at_its_own_models_price(start_provider, evaluate_agent, write_files):
    counts = {"input_tokens": 1000, "output_tokens": 0}
    iterations = [{"type": "message", **counts}, {"type": "advisor_message", "model": "large", **counts}]
    start_provider(ScriptedReply(body={"content": [], "usage": {**counts, "iterations": iterations}}))
    prices = write_files({"prices.yaml": "{small: {input: 1, output: 1}, large: {input: 10, output: 10}}"})
    run = evaluate_agent(
        lambda clients: clients.request_text("messages", model="small"), prices=prices / "prices.yaml"
    )
    assert run.results[0].cost_usd == pytest.approx(0.011)
