"""The options of a run."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

SandboxKind = Literal["auto", "docker", "bubblewrap", "none"]
OpenAIProtocol = Literal["chat", "responses"]

_MIN_DEFAULT_CONCURRENCY = 4
_MAX_DEFAULT_CONCURRENCY = 16


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field corresponds to the `proctor run` flag of the same name."""

    agent: str | Any | None = None
    """In Python, also a function or an `Agent`."""
    agent_cmd: str | None = None
    agent_dir: Path | None = None
    model: Sequence[str] = ()
    judge_model: str | None = None
    user_model: str | None = None
    max_turns: int = 50
    temperature: float | None = None
    model_seed: int | None = None
    max_tokens: int | None = None
    reasoning_effort: str | None = None
    extra_body: Mapping[str, object] = field(default_factory=dict)
    protocol: OpenAIProtocol | None = None
    token_ids: bool = False
    base_url: str | None = field(default=None, repr=False)
    judge_base_url: str | None = field(default=None, repr=False)
    user_base_url: str | None = field(default=None, repr=False)
    max_cost: float | None = None
    max_monthly_cost: float | None = None
    prices: Path | None = None
    record: Path | None = None
    replay: Path | None = None
    image: str | None = None
    sandbox: SandboxKind = "auto"
    allow_env: Sequence[str] = ()
    allow_mount: Sequence[Path] = ()
    allow_host: Sequence[str] = ()
    allow_python: Sequence[Path] = ()
    skills: bool | None = None
    task: Sequence[str] = ()
    tag: Sequence[str] = ()
    difficulty: Sequence[str] = ()
    rerun_failed: str | Path | None = None
    shard: str | None = None
    attempts: int | None = None
    attempt: int | None = None
    timeout_sec: float | None = None
    """`--timeout`, in seconds."""
    baseline: str | Path | None = None
    update_baseline: bool = False
    jobs: int | None = None
    ray: str | None = None
    seed: int | None = None
    latency_scale: float = 1.0
    thresholds: Mapping[str, object] = field(default_factory=dict)
    out: Path | None = None
    resume: bool = False

    @property
    def concurrency(self) -> int:
        """The number of concurrent trials on this machine: `jobs`, or else twice the CPU count, clamped."""
        if self.jobs:
            return self.jobs
        cpu_count = os.cpu_count() or 1
        return max(_MIN_DEFAULT_CONCURRENCY, min(_MAX_DEFAULT_CONCURRENCY, 2 * cpu_count))

    def __post_init__(self) -> None:
        """Convert a string to a one-item list in the list fields, and to a `Path` in the path fields."""
        for name in "model", "allow_env", "allow_host", "allow_python", "task", "tag", "difficulty":
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, [value])
        for name in "agent_dir", "prices", "record", "replay", "out":
            # An empty string would become the current directory. It is kept, so that the runner rejects it.
            if isinstance(path := getattr(self, name), str) and path:
                object.__setattr__(self, name, Path(path))
