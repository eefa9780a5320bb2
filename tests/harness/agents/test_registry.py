"""Selecting and naming agents from options."""

from pathlib import Path

import pytest

from proctor import Options, UsageError
from proctor.agents.registry import resolve_agents

REPOSITORY_ROOT = Path(__file__).parents[3]


def test_agent_names_are_valid_and_unique_directory_names():
    models = ["a/b", "a:b", "A-B", "../..", "..", "con", "x" * 300, "a/b", "new\nline"]
    names = [agent.name for agent in resolve_agents(Options(agent="model", model=models))]
    assert len({name.casefold() for name in names}) == 8
    assert all(
        Path(name).name == name.rstrip(".") and len(name) < 210 and name.isprintable() for name in names
    )
    assert "con" not in names


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one agent"),
        ({"agent": "claude"}, "did you mean claude-code"),
        ({"agent": "model"}, "add --model"),
        ({"agent": "codex"}, "add --model"),
        ({"agent": "model", "model": ["m"], "max_turns": 0}, "--max-turns"),
        ({"agent": "oracle", "model": ["m"]}, "uses no model"),
        ({"agent": "codex", "model": ["anthropic/claude-x"]}, "supports only"),
        ({"agent": "nowhere.agents:Bot"}, "--agent-dir"),
        ({"agent": "nop", "agent_dir": REPOSITORY_ROOT}, "--agent-dir requires"),
        ({"agent_cmd": "x", "agent_dir": REPOSITORY_ROOT / "gone"}, "not a directory"),
    ],
)
def test_invalid_options_error_includes_the_remedy(options, message):
    with pytest.raises(UsageError, match=message):
        resolve_agents(Options(**options))
