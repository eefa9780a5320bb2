"""The token ids and log probabilities that vLLM and SGLang add to a Chat Completions reply."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from proctor.models.json_values import as_dict, as_dict_list

TOKEN_REQUEST_FIELDS = {"return_token_ids": True, "logprobs": True}
SGLANG_STREAM_REQUEST_FIELDS = {
    "return_input_ids_in_sglext": True,
    "return_output_ids_in_sglext": True,
    "logprobs": True,
}
"""SGLang rejects `return_token_ids` in a stream. These fields make it send all ids in one last event."""


@dataclass
class SampledTokens:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


class ReplyTokens:
    """Accumulates the tokens of a complete body, or of a stream's events."""

    def __init__(self) -> None:
        self.prompt_token_ids: list[int] = []
        self.sampled_by_choice: dict[str, SampledTokens] = defaultdict(SampledTokens)

    def read_choice(self, event: dict[str, Any], choice: dict[str, Any], choice_index: str) -> None:
        """Read `choice` of `event`. In each pair of fields, the first is vLLM's and the second SGLang's."""
        prompt_token_ids = event.get("prompt_token_ids") or choice.get("prompt_token_ids")
        self.prompt_token_ids = self.prompt_token_ids or _as_token_ids(prompt_token_ids)
        if token_ids := _as_token_ids(choice.get("token_ids") or choice.get("response_token_ids")):
            self.sampled_by_choice[choice_index].token_ids += token_ids
        for entry in as_dict_list(as_dict(choice.get("logprobs")).get("content")):
            if isinstance(logprob := entry.get("logprob"), int | float):
                self.sampled_by_choice[choice_index].logprobs.append(logprob)

    def read_sglang_extension(self, extension: dict[str, Any]) -> None:
        """Read an event's `sglext` object, which has the ids of the whole prompt and of each whole choice."""
        self.prompt_token_ids = self.prompt_token_ids or _as_token_ids(extension.get("input_ids"))
        if isinstance(output_ids := extension.get("output_ids"), list):
            for choice_index, token_ids in enumerate(output_ids):
                self.sampled_by_choice[str(choice_index)].token_ids = _as_token_ids(token_ids)


def _as_token_ids(value: Any) -> list[int]:
    return value if isinstance(value, list) and set(map(type, value)) == {int} else []
