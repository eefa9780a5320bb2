"""Token prices, from the user's `--prices` file or else from the data that genai-prices ships."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from proctor.models.providers import Provider, split_model_name
from proctor.tasks.model import FrozenModel
from proctor.tasks.parsing.document import read_document

Dollars = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Price(FrozenModel):
    """US dollars per million tokens."""

    input: Dollars
    output: Dollars
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None

    def compute_cost(self, token_counts: Mapping[str, int]) -> float:
        """Return the cost in US dollars of `token_counts`, whose input count includes the cached tokens."""
        cost = token_counts["input_tokens"] * self.input + token_counts["output_tokens"] * self.output
        for name, rate in (("cache_read_tokens", self.cache_read), ("cache_write_tokens", self.cache_write)):
            if rate is not None:
                cost += token_counts.get(name, 0) * (rate - self.input)
        return cost / 1e6


class PriceTable:
    """Prices by model. Those in the file at `path` take precedence over the published ones."""

    def __init__(self, path: Path | None) -> None:
        self._custom_prices = _load_price_file(path) if path else {}

    def compute_cost(
        self,
        provider: Provider,
        model: str,
        token_counts: Mapping[str, int],
        reply_metadata: Mapping[str, Any] = {},
    ) -> float | None:
        """Return the cost in US dollars, or None if the price of `model` is unknown.

        If `reply_metadata` shows that a different model replied, the higher of the two costs is returned.
        """
        if model in self._custom_prices:
            return self._custom_prices[model].compute_cost(token_counts)
        model_names = dict.fromkeys((model, reply_metadata.get("model", model)))
        entries = [
            entry
            for name in model_names
            if (entry := _find_published_price(provider.url, provider.name, name))
        ]
        if not entries:
            return None
        from genai_prices import Usage

        usage = Usage(**{name: count for name, count in token_counts.items() if count})
        context = {name: reply_metadata[name] for name in ("service_tier", "speed") if name in reply_metadata}
        costs_by_model_id = {}
        for provider_info, model_info in entries:
            price = model_info.calc_price(usage, provider_info, price_context=context)
            costs_by_model_id[model_info.id] = float(price.total_price)
        return max(costs_by_model_id.values())


def _load_price_file(path: Path) -> dict[str, Price]:
    """Return the prices in `path`, each under its model name with and without the provider prefix."""
    document = read_document(path)
    if not isinstance(document.value, dict):
        raise document.build_error(
            "expected a mapping with each model's price, as in `my-model: {input: 0.5, output: 1.5}`; "
            f"got {type(document.value).__name__}"
        )
    prices = {}
    for name in document.value:
        _, unprefixed_name = split_model_name(str(name))
        prices[str(name)] = prices[unprefixed_name] = document[name].validate(Price)
    return prices


@lru_cache(256)
def _find_published_price(provider_url: str, provider_name: str, model: str) -> Any:
    """Look up `model` by `provider_url`, or by `provider_name` if the URL is unknown, as a proxy's is."""
    from genai_prices.data_snapshot import get_snapshot

    for provider_id, url in ((None, provider_url), (provider_name, None)):
        with suppress(LookupError):
            return get_snapshot().find_provider_model(model, None, provider_id, url)
    return None
