"""The tool client. This directory is on the agent's PYTHONPATH."""
