"""Redaction of secrets in strings, data and streams."""

import base64
import html
import json
import random
import string
from urllib.parse import quote, quote_plus

import pytest

from proctor.utils.redaction import Redactor, restore_secrets

PLACEHOLDER = "[redacted:TOKEN]"
TEXT_ENCODERS = (
    str,
    json.dumps,
    lambda text: json.dumps(json.dumps(text, ensure_ascii=False)),
    quote,
    quote_plus,
    html.escape,
)


def generate_secret(generator):
    alphabet = string.ascii_letters + string.digits + '+/=&"\\é-_'
    return "".join(generator.choices(alphabet, k=generator.randint(8, 120)))


def redact_in_chunks(redactor, data, generator):
    output = bytearray()
    with redactor.wrap_sink(output.extend) as write_chunk:
        while data:
            size = generator.randint(1, 200)
            write_chunk(data[:size])
            data = data[size:]
    return output.decode()


def test_encoded_secret_is_redacted_regardless_of_chunk_boundaries():
    generator = random.Random(0)
    for _ in range(20):
        secret = generate_secret(generator)
        redactor = Redactor({"TOKEN": secret})
        for encode in TEXT_ENCODERS:
            line = encode(f"key {secret} end")
            expected = encode("key \0 end").replace(encode("\0").strip('"\\'), PLACEHOLDER)
            assert redactor.redact_value(line) == expected.replace("\\\\[", "[").replace("\\[", "[")
            text = line * 300
            assert redact_in_chunks(redactor, text.encode(), generator) == redactor.redact_value(text)


def test_base64_is_redacted_at_every_alignment():
    generator = random.Random(1)
    for _ in range(10):
        secret = generate_secret(generator)
        redactor = Redactor({"TOKEN": secret})
        for prefix in "", "a", "u:", "user:":
            for encode in base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes:
                redacted = redactor.redact_value(encode(f"{prefix}{secret}\n".encode()).decode())
                before, after = redacted.split(PLACEHOLDER)
                assert len(before) <= 2 * len(prefix) and len(after) <= 7


@pytest.mark.parametrize("secret", ["sk-Live_4F9a/1c7E", "Pässwörd-1234", "Пароль-1234"])
@pytest.mark.parametrize("change_case", [str, str.lower, str.upper])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_secret_is_redacted_in_any_case_and_in_utf16(secret, change_case, encoding):
    output = bytearray()
    with Redactor({"TOKEN": secret}).wrap_sink(output.extend) as write_chunk:
        for code in f"key {change_case(secret)} end {change_case(secret)}".encode(encoding):
            write_chunk(bytes([code]))
    assert output.decode(encoding) == f"key {PLACEHOLDER} end {PLACEHOLDER}"


def test_utf16_output_is_redacted_inside_json():
    output = "key Sk-Live-1234".encode("utf-16-le").decode()
    redacted = json.loads(Redactor({"TOKEN": "Sk-Live-1234"}).redact_value(json.dumps(output)))
    assert redacted.replace("\0", "") == f"key {PLACEHOLDER}"


def test_short_values_and_unrelated_data_are_unchanged():
    redactor = Redactor({"FLAG": "enabled", "TOKEN": "12345678"})
    data = {"enabled": [True, 1.5, None, "1234567", "\ud800 enabled"], "pin": 12345678, "12345678": 1}
    assert redactor.redact_value(data) == {"enabled": data["enabled"], "pin": PLACEHOLDER, PLACEHOLDER: 1}


def test_credential_within_a_value_is_redacted_and_restored():
    redactor = Redactor(
        {
            "DB": "postgres://app:correct-horse@db.test/orders",
            "DEV": "postgres://postgres:postgres@db.test",
            "JSON": '{"type": "service_account", "client_secret": "battery-staple"}',
            "HEADER": "Bearer abc123def456",
            "DSN": "Server=db.test;Password=tr0ub4dor;",
        }
    )
    text = "postgres service_account correct-horse battery-staple abc123def456 tr0ub4dor"
    redacted = redactor.redact_value(text)
    placeholders = " ".join(f"[redacted:{name}__1]" for name in ("DB", "JSON", "HEADER", "DSN"))
    assert redacted == f"postgres service_account {placeholders}"
    assert restore_secrets(redacted, redactor.secrets) == text


def test_truncated_and_multiline_secrets_are_redacted():
    secret = string.ascii_letters
    excerpt = f"got {secret[:30]} [...] {secret[-20:]}!"
    redacted = Redactor({"TOKEN": secret}).redact_value(excerpt, is_truncated=True)
    assert redacted == f"got {PLACEHOLDER} [...] {PLACEHOLDER}!"
    assert Redactor({"TOKEN": f"BEGIN\n{secret}\nEND\n"}).redact_value(f"> {secret}") == f"> {PLACEHOLDER}"
