"""Restricts an agent's model request to features that are known not to give it network access."""

import re
from typing import Any

from proctor.models.json_values import as_dict, as_dict_list
from proctor.models.requests import ModelRequest


def _parse_names(names: str) -> frozenset[str]:
    return frozenset(names.split())


_OFFLINE_TOOL_TYPES = _parse_names("""
    function custom namespace local_shell shell apply_patch computer computer_use_preview tool_search clock
    video_read bash text_editor memory wait computer_toolset browser_toolset computer_use
    tool_search_tool_bm25 tool_search_tool_regex
""")
_TOOL_OBJECT_FIELDS = _parse_names("""
    function custom parameters input_schema output_schema format cache_control environment configs
""")
"""The fields of an offline tool whose values are objects. Gemini declares a hosted tool as another one."""
_OFFLINE_CALL_TYPES = _parse_names("""
    function_call custom_tool_call computer_call local_shell_call shell_call apply_patch_call tool_search_call
    clock_call video_read_call video_metadata_call
""")
_OFFLINE_CONTENT_TYPES = (
    _OFFLINE_CALL_TYPES
    | {f"{call_type}_output" for call_type in _OFFLINE_CALL_TYPES}
    | _parse_names("""
    message agent_message reasoning reasoning_deadline current_time_reminder item_reference compaction
    compaction_trigger additional_tools tool_search_output configuration_update encrypted_content
    text input_text output_text summary_text reasoning_text refusal thinking redacted_thinking fallback
    image image_url input_image audio_url input_audio video_url input_video file input_file document
    audio video image_embeds
    search_result computer_screenshot browser_state tool_use tool_result tool_reference tool_addition
    tool_removal server_tool_use tool_search_tool_result
""")
)
_OFFLINE_FIELDS = _parse_names("""
    model messages input system instructions tools tool_choice functions function_call parallel_tool_calls
    stream stream_options max_tokens max_completion_tokens max_output_tokens max_tool_calls n stop
    stop_sequences temperature top_p top_k min_p seed frequency_penalty presence_penalty logit_bias logprobs
    top_logprobs response_format text verbosity reasoning reasoning_effort thinking output_config
    output_format prediction modalities audio image include truncation store metadata client_metadata user
    safety_identifier moderation service_tier speed inference_geo cache_control prompt_cache_key
    prompt_cache_options prompt_cache_retention previous_response_id conversation thread resumption
    context_management compaction diagnostics fallbacks fallback_credit_token server_timeout_minutes
    background dimensions encoding_format input_type prompt suffix echo best_of
    repetition_penalty repeat_penalty length_penalty typical_p min_tokens ignore_eos stop_token_ids
    skip_special_tokens include_stop_str_in_output add_generation_prompt continue_final_message
    chat_template_kwargs enable_thinking thinking_budget include_reasoning reasoning_format random_seed
    guided_json guided_regex guided_choice guided_grammar structured_outputs grammar json_schema
    return_token_ids prompt_logprobs cache_prompt cache_salt keep_alive options think provider usage
    access_programs storage_routing billing_policy personality plugins search_parameters models route
    transforms session_id top_a use_beam_search spaces_between_special_tokens truncate_prompt_tokens
    allowed_token_ids bad_words add_special_tokens chat_template mm_processor_kwargs priority request_id
    return_tokens_as_token_ids guided_decoding_backend guided_whitespace_pattern structural_tag documents
    thinking_token_budget regex ebnf separate_reasoning stream_reasoning no_stop_trim stop_regex samplers
    mirostat mirostat_tau mirostat_eta dry_multiplier dry_base dry_allowed_length dry_penalty_last_n
    xtc_probability xtc_threshold repeat_last_n top_n_sigma n_predict n_probs n_keep safe_prompt prompt_mode
    do_sample tool_stream reasoning_split disable_reasoning
""")
_ONLINE_FIELDS = ("web_search_options", "mcp_servers", "container", "prompt")
"""Fields without which a request has another meaning, so it is rejected. Unknown fields are removed."""
_OFFLINE_PLUGINS = ("response-healing", "context-compression")
_FALLBACK_FIELDS = _parse_names("model max_tokens thinking output_config speed")
_OFFLINE_BETAS = _parse_names("""
    advanced-tool-use afk-mode assistants bash cache-diagnosis claude-code compact computer-use context-1m
    context-management dangerous-tool-use dev-full-thinking effort extended-cache-ttl fallback-credit
    fast-mode files-api fine-grained-tool-streaming inline-tools interleaved-thinking message-threads
    mid-conversation-output-config mid-conversation-system mid-conversation-system-clear-at
    mid-conversation-tool-changes model-context-window-exceeded oauth output-128k output-300k pdfs
    per-turn-control prompt-caching prompt-caching-scope redact-thinking responses resumption
    server-side-fallback structured-output structured-outputs task-budgets text_editor
    thinking-binding-controls thinking-display-titles thinking-display-updates thinking-token-count
    token-counting token-efficient-tools tool-examples tool-search-tool
    max-tokens-3-5-sonnet message-batches messages search-results tools
""")
_REMOVED_BETAS = _parse_names("""
    advisor-tool code-execution mcp-client mcp-servers skills web-fetch web-search web-search-results-only
    auto-mode-classifier claude-code-side-query context-hint cyber-verification-status evaluate-safeguards
    dangerous-tool-use-classifier-tool-calls evaluate-safeguards-tool-host request-tags subagent-review
    thinking-resumption timing tool-call-token tool-provenance
""")
"""The betas of hosted tools, and undocumented ones of Claude Code. A request works without them."""
_VERSION_SUFFIX = re.compile(r"([_-]\d{4}-?\d\d-?\d\d|=\w+)\Z")
_MEDIA_URL_FIELDS = ("image_url", "file_url", "video_url", "audio_url")
_MEDIA_DATA_FIELDS = _parse_names("file_data file_id file_uri fileUri data image images video audio")
"""Fields for inline data, in which some servers also accept a URL."""
_MEDIA_TYPES = ("image", "video", "audio", "input_audio")
_UNINTERPRETED_FIELDS = ("tools", "tool", "input", "arguments")
"""The fields of a block that hold tool definitions or a call's arguments."""
_URL_PREFIX = re.compile(r"\s*+[\w+.-]{1,20}://")
_ONLINE_MODEL_PATTERN = re.compile(
    r"[-_:](search|online)|deep-research|sonar|compound|@preset/", re.IGNORECASE
)
_MAX_QUOTED_NAME_LENGTH = 100


def restrict_to_offline_features(request: ModelRequest) -> None:
    """Remove the hosted tools and the unknown fields of `request`.

    Raises ValueError if that leaves no tool, or if the request has any other feature that is not allowed.
    """
    body = request.body
    features = _list_online_routing_features(body)
    for name in "tools", "functions":
        had_tools = bool(body.get(name))
        _filter_tools(body, request.removed_tools, name)
        if had_tools and not body[name]:
            features += request.removed_tools
    if request.route.operation != "text_completion":  # There, `prompt` is text and not a stored prompt.
        features += [name for name in _ONLINE_FIELDS if body.get(name) not in (None, [])]
    content_fields = [name for name in ("messages", "input", "system", "instructions") if name in body]
    for name in content_fields:
        features += _filter_content(body, name, request.removed_tools)
    if _has_remote_url([{"image": body.get("image")}, *(body[name] for name in content_fields)]):
        features.append("a file or image given by URL")
    features += _filter_betas(request.headers)
    if features:
        raise ValueError(f"{features[0]} could access the network, and the task's network_mode is not public")
    request.provider_overrides |= dict.fromkeys(name for name in body if name not in _OFFLINE_FIELDS)


def _list_online_routing_features(body: dict[str, Any]) -> list[str]:
    """Describe the models, fallback settings and plugins in `body` that could search the web."""
    features = []
    candidates = [body.get("model")]
    for name in "models", "fallbacks":
        candidates += body[name] if isinstance(body.get(name), list) else [body.get(name)]
    for candidate in candidates:
        fields = as_dict(candidate)
        if _ONLINE_MODEL_PATTERN.search(model := str(fields.get("model", candidate))):
            features.append(f"the model {model[:_MAX_QUOTED_NAME_LENGTH]}")
        if fields.keys() - _FALLBACK_FIELDS:
            features.append("an unknown field in fallbacks")
    plugins = body.get("plugins") or []
    if not isinstance(plugins, list) or not all(
        plugin.get("id") in _OFFLINE_PLUGINS or plugin.get("enabled") is False
        for plugin in map(as_dict, plugins)
    ):
        features.append("plugins")
    search_parameters = body.get("search_parameters")
    if search_parameters is not None and as_dict(search_parameters).get("mode") != "off":
        features.append("search_parameters")
    return features


def _is_offline_tool(tool: Any, removed_tools: list[str]) -> bool:
    """Return whether `tool` may be kept, and filter its nested tools. Otherwise add it to `removed_tools`."""
    fields = as_dict(tool)
    tool_type = str(fields.get("type") or "custom")
    is_hosted_shell = tool_type == "shell" and as_dict(fields.get("environment")).get("type") not in (
        None,
        "local",
    )
    is_hosted_reader = tool_type == "video_read" and fields.get("execution") != "client"
    is_unnamed = tool_type in ("function", "custom") and not fields.keys() & {"name", "function", "custom"}
    unknown_objects = [
        name for name, value in fields.items() if isinstance(value, dict) and name not in _TOOL_OBJECT_FIELDS
    ]
    is_known_type = _VERSION_SUFFIX.sub("", tool_type) in _OFFLINE_TOOL_TYPES
    if not is_known_type or is_hosted_shell or is_hosted_reader or is_unnamed or unknown_objects:
        name = unknown_objects[0] if is_known_type and unknown_objects else tool_type
        removed_tools.append(name[:_MAX_QUOTED_NAME_LENGTH])
        return False
    _filter_tools(fields, removed_tools)
    return True


def _filter_tools(container: dict[str, Any], removed_tools: list[str], key: str = "tools") -> None:
    """Keep only the offline tools in `container[key]`: a list, or an update with a list for each action."""
    tools = container.get(key)
    if isinstance(tools, list):
        container[key] = [tool for tool in tools if _is_offline_tool(tool, removed_tools)]
    elif isinstance(tools, dict):
        for action in tools.keys() - {"remove"}:
            _filter_tools(tools, removed_tools, action)


def _filter_content(container: dict[str, Any], key: str, removed_tools: list[str]) -> list[str]:
    """Remove hosted tools from the items or blocks in `container[key]`. Describe those of unknown types."""
    value = container.get(key)
    blocks = value if isinstance(value, list) else as_dict_list([value])
    unknown_types = []
    kept_blocks = []
    for block in blocks:
        fields = as_dict(block)
        block_type = str(fields.get("type") or "message")
        if block_type not in _OFFLINE_CONTENT_TYPES:
            unknown_types.append(f"content of the type {block_type[:_MAX_QUOTED_NAME_LENGTH]!r}")
        if block_type == "tool_addition":
            tool = as_dict(fields.get("tool"))
            if tool.get("type") != "tool_reference" and not _is_offline_tool(
                tool.get("definition", tool), removed_tools
            ):
                continue
        _filter_tools(fields, removed_tools)
        had_content = bool(fields.get("content"))
        # The content of a tool search's result is a list of references, in a type of its own.
        if block_type != "tool_search_tool_result":
            unknown_types += _filter_content(fields, "content", removed_tools)
        if block_type in ("function_call_output", "custom_tool_call_output"):
            unknown_types += _filter_content(fields, "output", removed_tools)
        if not had_content or fields["content"]:  # A provider rejects a message that has become empty.
            kept_blocks.append(block)
    if len(kept_blocks) < len(blocks):
        container[key] = kept_blocks
    return unknown_types


def _filter_betas(headers: dict[str, str]) -> list[str]:
    """Remove _REMOVED_BETAS from `headers`. Return a description of each unknown beta."""
    unknown_betas = []
    for header_name in headers.keys() & {"anthropic-beta", "openai-beta"}:
        offline_betas = []
        for beta in filter(None, map(str.strip, headers.pop(header_name).split(","))):
            name = _VERSION_SUFFIX.sub("", beta)
            if name in _OFFLINE_BETAS:
                offline_betas.append(beta)
            elif name not in _REMOVED_BETAS:
                unknown_betas.append(f"the beta {beta[:_MAX_QUOTED_NAME_LENGTH]!r}")
        if offline_betas:
            headers[header_name] = ",".join(offline_betas)
    return unknown_betas


def _has_remote_url(value: Any) -> bool:
    """Return whether `value` refers, at any depth, to media that the provider would download."""
    if isinstance(value, list):
        return any(map(_has_remote_url, value))
    if not isinstance(value, dict):
        return False
    urls = [as_dict(media).get("url", media) for media in map(value.get, _MEDIA_URL_FIELDS) if media]
    if value.get("type") in _MEDIA_TYPES:
        urls += [source["url"] for source in (value, as_dict(value.get(value["type"]))) if "url" in source]
    if value.get("type") == "url" or any(not str(url).startswith("data:") for url in urls):
        return True
    if value.get("type") != "text":
        for media in map(value.get, value.keys() & _MEDIA_DATA_FIELDS):
            items = media if isinstance(media, list) else [media]
            if any(isinstance(item, str) and _URL_PREFIX.match(item) for item in items):
                return True
    return any(_has_remote_url(item) for key, item in value.items() if key not in _UNINTERPRETED_FIELDS)
