"""The output tokens that a request reserves, and those that an incomplete usage report is charged."""

import asyncio
from types import SimpleNamespace

import pytest
from pydantic_core import to_json

from proctor.models.exchange import ModelExchange
from proctor.models.requests import ModelRequest
from tests.support.scripted_model import build_chat_body


@pytest.mark.parametrize(
    ("body", "expected_tokens"),
    [
        ({"model": "anthropic/claude-haiku-4-5"}, 64_000),
        ({"max_tokens": 10, "n": 3}, 30),
        ({"max_tokens": 10, "n": 2, "best_of": 5}, 50),
        ({"max_tokens": 10, "n": 2, "prompt": ["a", "b"]}, 40),
        ({"max_tokens": 10, "prompt": [1, 2]}, 10),
        ({"max_tokens": 10, "fallbacks": [{"model": "m", "max_tokens": 500}]}, 500),
    ],
    ids=str,
)
def test_reservation_covers_every_generated_sequence(body, expected_tokens):
    assert ModelRequest("chat", body).max_output_tokens == expected_tokens


def test_reservation_uses_the_limit_that_the_provider_receives():
    request = ModelRequest(
        "messages",
        {"max_tokens": 8192},
        provider_overrides={"max_tokens": 128_000},
        uses_model_token_limit=True,
    )
    assert request.max_output_tokens == 128_000


@pytest.mark.parametrize(
    "usage",
    [
        {"prompt_tokens": 10},
        {"prompt_tokens": 10, "completion_tokens": 0, "total_tokens": 10},
        {"prompt_tokens": "10", "completion_tokens": "900"},
        {"promptTokenCount": 10, "candidatesTokenCount": 900},
        {"prompt_tokens": 10, "completion_tokens": None, "total_tokens": 910},
    ],
    ids=str,
)
def test_output_is_charged_if_usage_omits_it(usage):
    exchange = ModelExchange(ModelRequest("chat", {}))
    body = to_json(build_chat_body("x" * 2700) | {"usage": usage}).decode()
    asyncio.run(exchange.replay_recording(SimpleNamespace(status=200, content_type="text/json", reply=body)))
    assert exchange.estimate_usage().counts["output_tokens"] >= 900
