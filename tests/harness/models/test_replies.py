"""Parsing of replies in the shapes that providers and compatible servers produce."""

import pytest

from proctor.models.replies import ModelReply
from tests.support.scripted_model import build_chat_body
from tests.support.sdk_types import serialize_with_sdk


@pytest.mark.parametrize(
    "content",
    [
        "Perhaps Lima. No.\n</think>\nQuito",
        "Lima?</think>Quito",
        "<think>Lima?</think> <think>Lima!</think>Quito",
        "[THINK]Lima?[/THINK]Quito",
        "<thought>Lima?</thought>Quito",
        "<THINK>Lima?</THINK>Quito",
        "<mm:think>Lima?</mm:think>Quito",
        "Lima?</longcat_think>Quito",
        "\n\n<seed:think>Lima?</seed:think>Quito",
        "<|begin_of_thought|>Lima?<|end_of_thought|>Quito",
        "<|START_THINKING|>Lima?<|END_THINKING|>Quito",
        "<|channel>thought\nLima?<channel|>Quito",
        "<|inner_prefix|>Lima?<|inner_suffix|>Quito",
        "analysisLima? No.assistantfinalQuito",
        "Here are my reasoning steps: Lima?[BEGIN FINAL RESPONSE]Quito",
        "```\nLima?\n```\n</think>Quito",
        [{"type": "reasoning", "summary": [{"text": "Lima?"}]}, {"type": "text", "text": "Quito"}],
        [{"type": "reasoning", "text": "Lima?"}, {"type": "output_text", "text": "Quito"}],
        [{"type": "text", "text": "Lima?", "thought": True}, {"text": "Quito"}],
        "<|channel|>analysis<|message|>Lima?<|end|><|start|>assistant<|channel|>final<|message|>Quito",
        [
            {"type": "thinking", "thinking": [{"type": "text", "text": "Lima?"}]},
            {"type": "text", "text": "Quito"},
        ],
    ],
)
def test_reasoning_is_separated_from_the_text(content):
    reply = ModelReply.from_body("chat", build_chat_body(content))
    assert reply.text.strip() == "Quito" and "Lima" in reply.reasoning


@pytest.mark.parametrize(
    "content",
    ["Wrap it in <think> and </think>.", "It ends with `</think>`.", '{"reasoning": "It has </think>."}'],
)
def test_quoted_reasoning_marker_is_text(content):
    assert ModelReply.from_body("chat", build_chat_body(content)).text == content


def test_unterminated_reasoning_is_not_text():
    assert ModelReply.from_body("chat", build_chat_body("<think>Lima?")).text == ""


@pytest.mark.parametrize(
    ("protocol", "event", "expected_code"),
    [
        (
            "messages",
            {"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}},
            "overloaded_error",
        ),
        ("chat", {"choices": [{"delta": {}, "error": {"code": 502}, "finish_reason": "error"}]}, "502"),
        ("responses", {"type": "error", "code": "server_error", "message": "Oops"}, "server_error"),
        (
            "responses",
            {"type": "response.failed", "response": {"error": {"code": "bio_policy"}}},
            "bio_policy",
        ),
    ],
)
def test_error_event_has_its_code(protocol, event, expected_code):
    reply = ModelReply.from_body(protocol, event)
    assert expected_code in reply.error.codes and not reply.is_complete


@pytest.mark.parametrize(
    ("usage", "expected_counts"),
    [
        ({"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 100_015}, (10, 100_005)),
        (
            {
                "prompt_tokens": 10,
                "completion_tokens": 5,
                "completion_tokens_details": {"reasoning_tokens": 4},
            },
            (10, 5),
        ),
        (
            {
                "input_tokens": 10,
                "output_tokens": 5,
                "iterations": [
                    {"type": "compaction", "input_tokens": 9000, "output_tokens": 300},
                    {"type": "message", "input_tokens": 10, "output_tokens": 5},
                ],
            },
            (9010, 305),
        ),
    ],
)
def test_every_billed_token_is_counted(usage, expected_counts):
    counts = ModelReply.from_body("chat", {"usage": usage}).count_tokens()
    assert (counts["input_tokens"], counts["output_tokens"]) == expected_counts


@pytest.mark.parametrize("fields", [{"type": "message_stop", "reason": "x"}, {"type": "content_block_stop"}])
def test_scripted_reply_cannot_differ_from_the_sdk_type(fields):
    with pytest.raises((AssertionError, ValueError), match="Event"):
        serialize_with_sdk(fields)


@pytest.mark.parametrize(
    ("protocol", "events"),
    [
        *(
            ("chat", [build_chat_body("", reason)])
            for reason in ("ERROR", "TIMEOUT", "aborted", "server_error")
        ),
        ("chat", [b"[DONE]"]),
        ("chat", [{"choices": [{"delta": {"role": "assistant"}}]}, b"[DONE]"]),
        *(
            ("responses", [{"status": status, "output": []}])
            for status in ("queued", "in_progress", "failed")
        ),
        ("messages", [{"content": [], "stop_reason": "error"}]),
    ],
    ids=str,
)
def test_reply_that_the_server_did_not_finish_is_incomplete(protocol, events):
    reply = ModelReply(protocol)
    for event in events:
        reply.read_event(event)
    assert not reply.is_complete


@pytest.mark.parametrize(
    "reason", ["SAFETY", "content_filtered", "PROHIBITED_CONTENT", "ERROR_TOXIC", "refusal"]
)
def test_content_filter_is_a_refusal(reason):
    assert ModelReply.from_body("chat", build_chat_body("", reason)).is_refusal


@pytest.mark.parametrize("reason", ["MAX_TOKENS", "model_length"])
def test_token_limit_is_detected(reason):
    assert ModelReply.from_body("chat", build_chat_body("", reason)).has_reached_token_limit
