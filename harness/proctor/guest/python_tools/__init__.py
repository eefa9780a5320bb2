"""Runs a task's Python tools. It needs only Python 3.8 or later."""
