"""The sampling options of the built-in agent, and their fields in each protocol."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self, get_args

from proctor.errors import UsageError
from proctor.models.replies import ApiProtocol
from proctor.options import OpenAIProtocol, Options

_RESERVED_FIELDS = ("model", "messages", "input", "tools", "stream", "stream_options", "background", "n")


@dataclass(frozen=True)
class ModelSettings:
    """Each field is the field of `Options` with the same name."""

    temperature: float | None = None
    model_seed: int | None = None
    max_tokens: int | None = None
    reasoning_effort: str | None = None
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    protocol: OpenAIProtocol | None = None

    @classmethod
    def from_options(cls, options: Options) -> Self:
        """Return the settings in `options`. Raises UsageError if one is invalid."""
        settings = cls(**{setting.name: getattr(options, setting.name) for setting in fields(cls)})
        settings._validate_values()
        return settings

    def list_explicit_values(self) -> dict[str, Any]:
        """Return the settings that are set, by name."""
        return {name: value for name, value in vars(self).items() if value not in (None, {})}

    def apply_to_body(self, body: dict[str, Any], protocol: ApiProtocol) -> dict[str, Any]:
        """Return `body` with the settings, under the names that `protocol` gives them."""
        effort = self.reasoning_effort
        values: dict[str, Any] = {"temperature": self.temperature}
        if protocol == "chat":
            values |= {
                "seed": self.model_seed,
                "max_tokens": self.max_tokens,
                "reasoning_effort": effort,
            }
        elif protocol == "responses":
            values |= {"max_output_tokens": self.max_tokens, "reasoning": effort and {"effort": effort}}
        else:
            values |= {"max_tokens": self.max_tokens, "output_config": effort and {"effort": effort}}
        body = body | {name: value for name, value in values.items() if value is not None}
        return _apply_merge_patch(body, self.extra_body)

    def _validate_values(self) -> None:
        temperature = self.temperature
        if temperature is not None and not (
            isinstance(temperature, int | float) and 0 <= temperature < math.inf
        ):
            raise UsageError(f"--temperature must be a finite number, 0 or more; got {temperature!r}")
        if self.max_tokens is not None and not (isinstance(self.max_tokens, int) and self.max_tokens >= 1):
            raise UsageError(f"--max-tokens must be an integer, at least 1; got {self.max_tokens!r}")
        if self.reasoning_effort == "":
            raise UsageError("--reasoning-effort is empty; specify a level such as low or high")
        if self.protocol not in (None, *get_args(OpenAIProtocol)):
            raise UsageError(f"--protocol must be chat or responses; got {self.protocol!r}")
        try:
            json.dumps({**self.extra_body}, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise UsageError(
                f'--extra-body must be a JSON object, such as {{"top_k": 20}} ({error})'
            ) from None
        for name in _RESERVED_FIELDS:
            if name in self.extra_body:
                raise UsageError(
                    f"--extra-body cannot set {name!r}, which the built-in agent controls; remove it"
                )


def _apply_merge_patch(target: Any, patch: Mapping[str, Any]) -> dict[str, Any]:
    """Return `target` patched as RFC 7386 specifies: objects are merged, and null removes a field."""
    result = dict(target) if isinstance(target, dict) else {}
    for name, value in patch.items():
        if value is None:
            result.pop(name, None)
        else:
            result[name] = (
                _apply_merge_patch(result.get(name), value) if isinstance(value, Mapping) else value
            )
    return result
