"""Runs a task's verifier script on the agent's files, isolated from the agent's changes to its tools."""
