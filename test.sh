#!/usr/bin/env bash
# Sets up .venv and runs the tests. Arguments go to pytest; with --set-up it only installs.
set -euo pipefail
cd "$(dirname "$0")"
unset PYTHONDONTWRITEBYTECODE # Many tests start the command, which is slow without byte code.

[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
expected_checksum=$(cat pyproject.toml constraints.txt | cksum)
if [ "$(cat .venv/installed 2>/dev/null)" != "$expected_checksum" ]; then
  .venv/bin/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
  echo "$expected_checksum" >.venv/installed
fi
[ "${1:-}" = --set-up ] || PATH="$PWD/.venv/bin:$PATH" exec pytest --quiet --numprocesses auto "$@"
