# Codex, from the wheel in which OpenAI ships it.
provider: openai
files: launch.py
install:
  - "python3 -m pip install --no-deps --only-binary=:all: --target packages openai-codex-cli-bin==0.173.0"
command: /.proctor/bin/python3 -I /agent/launch.py codex /agent/packages/codex_cli_bin/bin/codex
