"""The `options` field of `run.json`: serialization, secret redaction and comparison."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from pydantic_core import to_jsonable_python

from proctor.options import Options
from proctor.results.schema import RunRecord

FILTER_OPTIONS = {"task", "tag", "difficulty", "rerun_failed"}
_UNRECORDED_OPTIONS = {"jobs", "ray", "out", "resume", "seed", "timeout_sec", "baseline", "update_baseline"}
_URL_OPTIONS = {"base_url", "judge_base_url", "user_base_url"}
_UNCOMPARED_OPTIONS = {
    "agent",
    "agent_cmd",
    "agent_dir",
    "sandbox",
    "max_cost",
    "max_monthly_cost",
    "prices",
    *_URL_OPTIONS,
    "allow_host",
    "allow_python",
}
"""These may differ between shards, or on --resume. Agents are compared by digest instead."""

_MIN_SECRET_LENGTH = 8
_SECRET_NAME_PATTERN = r"(?:key|token|secret|passw(?:or)?d|passphrase|credentials?|auth|authorization)"
# Matches a value after a secret's name (unless it is a $VARIABLE), a URL's password, or a known token format.
_SECRET_PATTERN = re.compile(
    rf"""(?ix)
    (   {_SECRET_NAME_PATTERN} ["']? (?: = | :[ ]? ) (?: (?:bearer|basic|token) [ ] )?
      | (?<![\w-]) -- [\w-]{{0,40}} {_SECRET_NAME_PATTERN} [ ]+ (?!-)
      | \b bearer [ ]
    ) (?! ["'\s]* (?: (?:bearer|basic|token) [ ] )? \$ ) (?: "[^"]*" | '[^']*' | [^\s"';&|]+ )
    | ( :// [^\s/:@]* : ) [^\s/@]+ (?=@)
    | \b (?: sk-[\w-]{{16,}} | (?:gh[opsu]|github_pat|hf)_\w{{20,}} | AKIA\w{{16}} | xox\w-[\w-]{{10,}} )
    """
)


def serialize_options(options: Options) -> dict[str, object]:
    """Return the `options` that can affect results and differ from the defaults, with secrets redacted."""
    defaults = Options()
    changed_options = {}
    for field in fields(options):
        value = getattr(options, field.name)
        is_set = bool(value) or value == 0
        if is_set and value != getattr(defaults, field.name) and field.name not in _UNRECORDED_OPTIONS:
            changed_options[field.name] = (
                _remove_url_credentials(value) if field.name in _URL_OPTIONS else value
            )
    secrets = _list_environment_secrets(options.allow_env)
    return {
        name: value if name in FILTER_OPTIONS else redact_option_value(value, secrets)
        for name, value in to_jsonable_python(changed_options).items()
    }


def _remove_url_credentials(url: str) -> str:
    """Return `url` without its user information and its query."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", url)


def _list_environment_secrets(allowed_variables: Sequence[str]) -> list[str]:
    """Return the values of `allowed_variables` and of variables named like secrets, longest first."""
    secrets = []
    for name, value in os.environ.items():
        if len(value) < _MIN_SECRET_LENGTH:
            continue
        is_secret = name in allowed_variables or re.search(rf"(?i){_SECRET_NAME_PATTERN}(_|$)", name)
        if is_secret and not os.path.exists(value):
            secrets.append(value)
    return sorted(secrets, key=len, reverse=True)


def redact_option_value(value: Any, secrets: Sequence[str]) -> Any:
    """Replace `secrets`, and anything formatted as a key, token or password, in the JSON `value`."""
    if isinstance(value, dict):
        return {key: redact_option_value(item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [redact_option_value(item, secrets) for item in value]
    if not isinstance(value, str):
        return value
    for secret in secrets:
        value = value.replace(secret, "REDACTED")
    return _SECRET_PATTERN.sub(r"\1\2REDACTED", value)


def list_run_differences(
    first_record: RunRecord, second_record: RunRecord, ignored_options: Sequence[str] = ()
) -> list[str]:
    """Return a label for each difference in agents or options that makes the two records incompatible."""
    differences = []
    if first_record.agents != second_record.agents:
        differences.append("the agent")
    option_names = {*first_record.options, *second_record.options} - {*_UNCOMPARED_OPTIONS, *ignored_options}
    for name in sorted(option_names):
        if first_record.options.get(name) != second_record.options.get(name):
            differences.append(format_flag(name))
    return differences


def format_flag(option_name: str) -> str:
    """Return the command-line flag for the `Options` field `option_name`."""
    return "--threshold" if option_name == "thresholds" else f"--{option_name.replace('_', '-')}"


def get_threshold_overrides(record: RunRecord) -> Mapping[str, object]:
    """Return the --threshold values in `record`."""
    overrides = record.options.get("thresholds")
    return overrides if isinstance(overrides, dict) else {}
