# Claude Code, from the wheel in which Anthropic ships it.
provider: anthropic
files: launch.py
install:
  - "python3 -m pip install --no-deps --only-binary=:all: --target packages claude-agent-sdk==0.2.205"
  # An image in which it cannot start is an error, and not the agent's failure.
  - ldd packages/claude_agent_sdk/_bundled/claude > libraries && ! grep "not found" libraries
command: /.proctor/bin/python3 -I /agent/launch.py claude /agent/packages/claude_agent_sdk/_bundled/claude
env:
  IS_SANDBOX: "1" # It will not skip its permission prompts as root otherwise.
  CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: "1"
  ENABLE_TOOL_SEARCH: "false" # Offer the mock tools outright, as other servers cannot load them later.
