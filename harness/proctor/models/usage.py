"""Normalizes the `usage` object of a reply in any protocol."""

from collections import Counter
from typing import Any

from proctor.models.json_values import as_dict, as_dict_list

MAX_TOKEN_COUNT = 10**9


def count_tokens(usage: dict[str, Any]) -> dict[str, int]:
    """Return `usage` with the keys of genai-prices, whose input count includes the cached tokens."""
    counts = _count_top_level_tokens(usage)
    if iterations := as_dict_list(usage.get("iterations")):
        # Anthropic's top-level counts omit some iterations, such as a compaction.
        totals: Counter[str] = Counter()
        for iteration in iterations:
            totals.update(_count_top_level_tokens(iteration))
        counts = {name: max(count, totals[name]) for name, count in counts.items()}
    return counts


def list_iteration_counts(usage: dict[str, Any]) -> list[tuple[str, dict[str, int]]]:
    """Return the model and token counts of each iteration of `usage` that names its own model."""
    return [
        (iteration["model"], _count_top_level_tokens(iteration))
        for iteration in as_dict_list(usage.get("iterations"))
        if isinstance(iteration.get("model"), str)
    ]


def _count_top_level_tokens(usage: dict[str, Any]) -> dict[str, int]:
    cache_read = _get_count(usage, "cache_read_input_tokens")
    cache_write = _get_count(usage, "cache_creation_input_tokens")
    input_tokens = _get_count(usage, "prompt_tokens")
    if not input_tokens:
        input_tokens = _get_count(usage, "input_tokens") + cache_read + cache_write
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    cache_read = min(input_tokens, cache_read or _get_count(details, "cached_tokens"))
    cache_write = min(input_tokens - cache_read, cache_write or _get_count(details, "cache_write_tokens"))
    cache_write_1h = _get_count(usage.get("cache_creation"), "ephemeral_1h_input_tokens")
    # Some providers report reasoning tokens only in the total, or only in the details.
    output_details = usage.get("completion_tokens_details") or usage.get("output_tokens_details")
    output_tokens = max(
        _get_count(usage, "completion_tokens", "output_tokens"),
        _get_count(usage, "total_tokens") - input_tokens,
        _get_count(output_details, "reasoning_tokens"),
    )
    return {
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "cache_read_tokens": cache_read,
        "cache_write_tokens": cache_write,
        "cache_write_1h_tokens": min(cache_write, cache_write_1h),
        "web_searches": _get_count(usage.get("server_tool_use"), "web_search_requests"),
    }


def _get_count(source: Any, *field_names: str) -> int:
    """Return the first non-zero one of `field_names` in `source`, clamped to 0..MAX_TOKEN_COUNT."""
    fields = as_dict(source)
    for name in field_names:
        if count := fields.get(name):
            return int(min(MAX_TOKEN_COUNT, max(0, count))) if isinstance(count, int | float) else 0
    return 0
