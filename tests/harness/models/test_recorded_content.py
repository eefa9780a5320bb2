"""What a recording stores of a request and of a reply."""

import json

import pytest

from proctor.models.recorded_content import RequestHistory, redact_reply
from proctor.utils.redaction import Redactor


def build_turns(name, count):
    return [f"{name} {index} " + "word " * 60 for index in range(count)]


@pytest.mark.parametrize(
    "build_body",
    [
        lambda count: {"messages": build_turns("a", count)},
        lambda count: {"messages": build_turns("ab"[count % 2], count)},
        lambda count: {"messages": [f"It is {count} o'clock", *build_turns("a", count)]},
        lambda count: {"messages": [{"content": "\n".join(build_turns("a", count))}]},
        lambda count: {"input": " ".join(build_turns("a", count))},
    ],
    ids=["one conversation", "interleaved", "changing prefix", "growing message", "growing line"],
)
def test_stored_size_is_linear_in_call_count(build_body):
    history = RequestHistory()
    sizes = [len(json.dumps(history.add_request(build_body(count)))) for count in range(1, 81)]
    assert sum(sizes) < 2.2 * sum(sizes[:40])


def test_secret_split_across_deltas_is_redacted():
    def build_stream(*deltas):
        events = [f"event: delta\ndata: {json.dumps({'id': 'a', 'delta': delta})}\n\n" for delta in deltas]
        return "".join(events) + "data: [DONE]\n\n"

    redacted = redact_reply(build_stream("It is to", "k_123", "456 too"), Redactor({"KEY": "tok_123456"}))
    assert redacted == build_stream("It is [redacted:KEY]", "", " too")
