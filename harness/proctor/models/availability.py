"""Determines whether a model can be called with the host's configuration and the run's cost limits."""

from proctor.errors import UsageError
from proctor.models.budget import Budget
from proctor.models.prices import PriceTable
from proctor.models.providers import CallerRole, ProviderName, ProviderRegistry


def get_unavailable_reason(
    provider_name: ProviderName,
    model: str,
    role: CallerRole,
    providers: ProviderRegistry,
    prices: PriceTable,
    budget: Budget,
    *,
    is_billed: bool = True,
) -> str | None:
    """Return why `model` cannot be called at `provider_name`, with the remedy, or None if it can."""
    if providers.is_offline:
        return None
    try:
        provider = providers.get_provider(provider_name, role)
    except UsageError as error:
        return str(error)
    if not provider.is_configured:
        return (
            f"no provider is set for {model}; set {provider.key_variable}, "
            f"or {provider.url_variable} for a server of your own"
        )
    sample_usage = {"input_tokens": 1, "output_tokens": 1}
    if is_billed and budget.has_limit and prices.compute_cost(provider, model, sample_usage) is None:
        return (
            f"the price of {model} is unknown, so the cost limit cannot be enforced; add it to a --prices "
            f"file, as `{model}: {{input: 0.5, output: 1.5}}` (US dollars per million tokens)"
        )
    return None
