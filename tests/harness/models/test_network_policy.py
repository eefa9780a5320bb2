"""Which features of a model request reach the provider when the task has no network."""

from copy import deepcopy

import pytest

from proctor.models.network_policy import restrict_to_offline_features
from proctor.models.requests import ModelRequest

URL = "http://media.test/a"
DATA_URL = "data:image/png;base64,AA"
CLIENT_TOOL = {"type": "function", "function": {"name": "web_search"}}

SAMPLING_FIELDS = """
    use_beam_search spaces_between_special_tokens truncate_prompt_tokens allowed_token_ids bad_words
    add_special_tokens chat_template mm_processor_kwargs priority request_id return_tokens_as_token_ids
    guided_decoding_backend guided_whitespace_pattern structural_tag thinking_token_budget documents regex ebnf
    separate_reasoning stream_reasoning no_stop_trim mirostat mirostat_tau dry_multiplier xtc_probability
    n_predict n_probs samplers top_a transforms route session_id safe_prompt prompt_mode do_sample tool_stream
    reasoning_split disable_reasoning access_programs storage_routing billing_policy personality top_k min_p
    provider chat_template_kwargs structured_outputs return_token_ids repetition_penalty enable_thinking
"""


def build_message_body(block, **message_fields):
    return {"messages": [{"role": "user", "content": [block], **message_fields}]}


def build_provider_body(body):
    request = ModelRequest("chat", {"model": "m"} | deepcopy(body))
    restrict_to_offline_features(request)
    return request.build_provider_body()


@pytest.mark.parametrize(
    "body",
    [
        *({name: 1} for name in SAMPLING_FIELDS.split()),
        {"models": ["a/b", "c/d"]},
        {"fallbacks": [{"model": "claude-haiku-4-5", "max_tokens": 9}]},
        {"fallbacks": "default"},
        {"plugins": [{"id": "response-healing"}, {"id": "web", "enabled": False}]},
        {"search_parameters": {"mode": "off"}},
        {"model": "microsoft-research/phi"},
        {"functions": [{"name": "f", "parameters": {}}]},
        {"tools": [CLIENT_TOOL, {"name": "f", "input_schema": {}, "cache_control": {"type": "ephemeral"}}]},
        {"tools": [{"type": "custom", "custom": {"name": "f"}}, {"type": "memory_20250818"}]},
        {"tools": [{"type": "computer_use", "environment": "browser"}]},
        {"tools": [{"type": "browser_toolset_20260801", "configs": {"navigate": {"enabled": True}}}]},
        build_message_body({"type": "text", "text": URL}),
        build_message_body({"type": "video", "video": [DATA_URL]}),
        build_message_body({"type": "image_embeds", "image_embeds": "AA"}),
        build_message_body({"type": "search_result", "source": URL, "content": []}),
        build_message_body({"type": "document", "source": {"type": "text", "data": URL}}),
        build_message_body({"type": "tool_use", "input": {"image_url": URL}}),
        build_message_body({"type": "server_tool_use", "input": {"type": "url"}}),
        build_message_body({"type": "browser_state", "tabs": [{"url": URL}]}),
        {"messages": [{"tool_calls": [{"function": {"name": "f", "arguments": {"image_url": URL}}}]}]},
        {"input": [[1, 2], [3]]},
    ],
    ids=str,
)
def test_offline_feature_is_forwarded_unchanged(body):
    assert build_provider_body(body) == {"model": "m"} | body


@pytest.mark.parametrize(
    "beta", ["max-tokens-3-5-sonnet-2024-07-15", "message-batches-2024-09-24", "search-results-2025-06-09"]
)
def test_offline_beta_is_forwarded(beta):
    request = ModelRequest("messages", {"model": "m"}, headers={"anthropic-beta": beta})
    restrict_to_offline_features(request)
    assert request.headers == {"anthropic-beta": beta}


@pytest.mark.parametrize(
    "tool",
    [
        {"googleSearch": {}},
        {"urlContext": {}},
        {"code_execution": {}},
        {"type": "function", "enterpriseWebSearch": {}},
        {"type": "bash", "googleSearch": {}},
        {"type": "custom", "googleMaps": True},
        CLIENT_TOOL | {"google_search": {}},
        "web_search",
        {"type": "builtin_function", "function": {"name": "$web_search"}},
        {"type": "openrouter:web_search"},
        {"type": "browser_search"},
        {"type": "x_search"},
        {"type": "advisor_20260301", "name": "advisor"},
        {"type": "mcp_toolset"},
        {"type": "shell", "environment": {"type": "container_reference"}},
    ],
    ids=str,
)
def test_hosted_tool_is_removed(tool):
    assert build_provider_body({"tools": [tool, CLIENT_TOOL]})["tools"] == [CLIENT_TOOL]


@pytest.mark.parametrize(
    "body",
    [
        {"functions": [{"googleSearch": {}}]},
        {"fallbacks": ["perplexity/sonar"]},
        {"fallbacks": [{"model": "gpt-4o-search-preview"}]},
        {"fallbacks": [{"model": "m", "web_search_options": {}}]},
        {"fallbacks": [{"model": "m", "api_base": URL}]},
        {"models": ["a/b:online"]},
        {"model": "@preset/mine"},
        {"model": "pplx-70b-online"},
        {"model": "gemini-2.5-flash:search"},
        {"model": "groq/compound-mini"},
        {"plugins": [{"id": "web"}]},
        {"search_parameters": {}},
        {"image": URL},
        {"input": [{"image": URL}]},
        {"messages": [{"role": "user", "content": "x", "images": [URL]}]},
        build_message_body({"type": "image", "image": URL}),
        build_message_body({"type": "image", "url": URL}),
        build_message_body({"type": "video", "video": [URL]}),
        build_message_body({"type": "input_audio", "input_audio": {"url": URL}}),
        build_message_body({"type": "input_audio", "input_audio": {"data": URL}}),
        build_message_body({"type": "file", "file": {"file_data": " " * 30 + URL}}),
        build_message_body({"type": "file", "file": {"file_id": "gs://bucket/a"}}),
        build_message_body({"type": "document_url", "document_url": URL}),
        build_message_body({"fileData": {"fileUri": URL}}),
        build_message_body({"type": "image_url", "image_url": {"url": URL}}, type="tool_use"),
        build_message_body(
            {"type": "image_url", "image_url": {"url": URL}}, type="tool_addition", tool=CLIENT_TOOL
        ),
        {"input": [{"type": "computer_call_output", "output": {"image_url": URL}}]},
    ],
    ids=str,
)
def test_online_feature_is_rejected(body):
    with pytest.raises(ValueError, match="could access the network"):
        build_provider_body(body)
