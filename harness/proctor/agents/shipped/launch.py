"""Starts Claude Code or Codex inside the sandbox, set up for the task. Each prints its last message."""

import json
import os
import sys
from pathlib import Path
from typing import Any

MODEL, TOOLS = os.environ.get("PROCTOR_MODEL", ""), os.environ.get("PROCTOR_URL", "") + "/mcp"
TOOL_TIMEOUT_SEC = 86_400  # The trial's own limit is the one that counts.


def claude(home: Path, policy: str) -> list[str]:
    os.environ["CLAUDE_CONFIG_DIR"] = str(home)
    aliases = "haiku", "sonnet", "opus"
    for alias in () if MODEL in aliases else aliases:  # Its helpers too are to use the model under test.
        os.environ.setdefault(f"ANTHROPIC_DEFAULT_{alias.upper()}_MODEL", MODEL)
    (home / "policy.md").write_text(policy, "utf-8")
    servers = {"mcpServers": {"proctor": {"type": "http", "url": TOOLS}}}
    return [
        *("--print", "--permission-mode", "bypassPermissions", f"--model={MODEL}"),
        *("--mcp-config", json.dumps(servers), "--append-system-prompt-file", str(home / "policy.md")),
    ]


def codex(home: Path, policy: str) -> list[str]:
    os.environ["CODEX_HOME"] = str(home)
    settings = {
        "model": MODEL,
        "model_provider": "gateway",
        "model_providers.gateway.name": "gateway",
        "model_providers.gateway.base_url": os.environ["OPENAI_BASE_URL"],
        "model_providers.gateway.env_key": "OPENAI_API_KEY",
        "mcp_servers.proctor.url": TOOLS,
        "mcp_servers.proctor.required": True,
        "mcp_servers.proctor.tool_timeout_sec": TOOL_TIMEOUT_SEC,
        "mcp_servers.proctor.omit_tools_from": ["deferred"],  # Or the model has to search for them.
        "developer_instructions": policy,
        "allow_login_shell": False,  # /etc/profile would drop `tool` from PATH.
        "check_for_update_on_startup": False,
        "analytics.enabled": False,
    }
    # JSON's values are TOML's too, but for one control character.
    lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in settings.items()]
    (home / "config.toml").write_text("".join(lines).replace("\x7f", "\\u007f"), "utf-8")
    return ["exec", "--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox", "-"]


def briefing(task: dict[str, Any]) -> str:
    """These programs take one prompt, so the conversation before it goes with the policy."""
    turns = "\n\n".join(f"{message['role']}: {message['content']}" for message in task["messages"])
    parts = [
        task["system"],
        task["now"] and f"For this task, take it to be {task['now']} now, whatever the clock says.",
        task["context"] and 'There is more about the task under "context" in /task.json.',
        turns and f"The conversation so far:\n\n{turns}",
    ]
    return "\n\n".join(filter(None, parts))


def main() -> None:
    kind, program = sys.argv[1:]
    home = Path.home() / f".{kind}"
    (home / "skills").mkdir(parents=True, exist_ok=True)
    # Each is linked by itself, as the programs keep files of their own among the skills.
    for skill in Path(os.environ.get("PROCTOR_SKILLS", home / "skills")).glob("*/SKILL.md"):
        if not os.path.lexists(link := home / "skills" / skill.parent.name):
            link.symlink_to(skill.parent)
    policy = briefing(json.loads(Path("/task.json").read_bytes()))
    os.execv(program, [program, *{"claude": claude, "codex": codex}[kind](home, policy)])


if __name__ == "__main__":
    main()
