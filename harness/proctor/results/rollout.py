"""The schema of `rollout.json`: what a trainer needs from a trial's model calls."""

from typing import Any

from pydantic import Field

from proctor.utils.stored_models import SCHEMA_VERSION, StoredModel


class TokenSequence(StoredModel):
    """Consecutive model calls, each of whose prompts continues the previous call's tokens exactly."""

    token_ids: list[int]
    loss_mask: list[int]
    """1 for each token that the policy sampled, and 0 for each token of a prompt."""
    logprobs: list[float] | None
    """0 where `loss_mask` is 0. None if the server did not return one for each sampled token."""


class Rollout(StoredModel):
    schema_version: int = SCHEMA_VERSION
    trial_id: str
    """The value of the `X-Proctor-Trial-Id` header of the trial's model requests."""
    messages: list[dict[str, Any]] = Field(default_factory=list)
    """The longest conversation that the agent had with its model, in the format of Chat Completions."""
    tools: list[dict[str, Any]] = Field(default_factory=list)
    """The tool definitions of that conversation, as the agent sent them."""
    sequences: list[TokenSequence] = Field(default_factory=list)
