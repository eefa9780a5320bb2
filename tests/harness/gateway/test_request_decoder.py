"""Every encoding of a request gives the same arguments."""

from random import Random

import httpx
import pytest
from pydantic import TypeAdapter

from proctor.gateway.quotas import LimitExceededError
from proctor.gateway.request_decoder import decode_request
from proctor_mocks.arguments import build_arguments
from proctor_verifier.evidence import Call
from tests.support.calls import grade_calls

FORM = "application/x-www-form-urlencoded"


def decode_arguments(schema=None, **options):
    """Encode a request with httpx, and return its decoded arguments."""
    request = httpx.Request("POST", "http://localhost/", **options)
    decoded = decode_request(
        request.url.query.decode(), request.headers.get("Content-Type", ""), request.read()
    )
    return build_arguments(schema, {}, *decoded)


def generate_value(random, depth):
    """Return a random JSON value and its schema."""
    kind = random.choice(["object", "array", "scalar", "scalar"]) if depth else "scalar"
    if kind == "object":
        return generate_object(random, depth - 1)
    if kind == "array":
        item, schema = generate_value(random, depth - 1)
        return [item] * random.randint(1, 3), {"type": "array", "items": schema}
    value = random.choice([0, -7, 2.5, True, "", "42", "a,b", "é &=+%", "x\r\n\r\n--y\n"])
    return value, {"type": {int: "integer", float: "number", bool: "boolean", str: "string"}[type(value)]}


def generate_object(random, depth):
    entries = {key: generate_value(random, depth) for key in random.sample(["a", "b", "ü", "c d"], 2)}
    properties = {key: schema for key, (_, schema) in entries.items()}
    return {key: value for key, (value, _) in entries.items()}, {"type": "object", "properties": properties}


def flatten_value(value, name=""):
    if not isinstance(value, dict | list):
        return {name: str(value).lower() if isinstance(value, bool) else str(value)}
    fields = {}
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        fields |= flatten_value(item, f"{name}[{key}]" if name else key)
    return fields


def test_encoding_never_changes_the_arguments_or_the_verdict():
    random = Random(0)
    for _ in range(60):
        arguments, schema = generate_object(random, 3)
        fields = flatten_value(arguments)
        parts = {name: (None, value) for name, value in fields.items()}
        pattern = {"tool": "t", "args": arguments, "exact": True}
        for options in ({"json": arguments}, {"data": fields}, {"params": fields}, {"files": parts}):
            assert decode_arguments(schema, **options) == arguments
            stored_call = TypeAdapter(Call).dump_json(Call("t", decode_arguments(**options), 0, 1))
            call = TypeAdapter(Call).validate_json(stored_call)
            assert grade_calls({"must_call_with": [pattern]}, call).reward == 1
            assert grade_calls({"must_not_call": [pattern]}, call).reward == 0


@pytest.mark.parametrize(
    ("form", "properties", "expected"),
    [
        ("a[]=1", {}, {"a": ["1"]}),
        ("a[b][]=1&a[b][]=2", {}, {"a": {"b": ["1", "2"]}}),
        ("a[][x]=1&a[][y]=2&a[][x]=3", {}, {"a": [{"x": "1", "y": "2"}, {"x": "3"}]}),
        ("a[1]=y&a[0]=x", {}, {"a": ["x", "y"]}),
        ("a[42]=x", {}, {"a": {"42": "x"}}),
        ("a[42]=x", {"a": {"type": "array"}}, {"a": ["x"]}),
        ("a[0]=1", {"a": {"type": "object", "additionalProperties": {"type": "integer"}}}, {"a": {"0": 1}}),
        ("page[size]=2", {"page[size]": {"type": "integer"}}, {"page[size]": 2}),
        ("a[b=1", {}, {"a[b": "1"}),
        ("a=1&a[b]=2", {}, "a=1&a[b]=2"),
        ('\ufeff{"a": "b=c"}', {}, {"a": "b=c"}),
    ],
)
def test_form_fields_are_nested(form, properties, expected):
    assert (
        decode_arguments({"properties": properties}, content=form, headers={"Content-Type": FORM}) == expected
    )


def test_uploaded_file_is_an_object_unless_it_is_declared_a_string():
    files = {"file": ("q3.csv", b"a,b\n", "text/csv"), "meta": (None, '{"n": 1}', "application/json")}
    uploaded_file = {"filename": "q3.csv", "content_type": "text/csv", "content": "a,b\n"}
    assert decode_arguments(files=files) == {"file": uploaded_file, "meta": {"n": 1}}
    assert decode_arguments({"properties": {"file": {"type": "string"}}}, files=files)["file"] == "a,b\n"


@pytest.mark.parametrize(
    "options",
    [
        {"data": {"a": ["1"] * 10_001}},
        {"files": [("a", (None, "1"))] * 1_001},
        {"files": {"a" * 3_000: (None, "1")}},
    ],
)
def test_request_past_a_limit_is_refused(options):
    with pytest.raises(LimitExceededError, match="limit of"):
        decode_arguments(**options)
