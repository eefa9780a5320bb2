"""Renders stored runs: terminal, Markdown, JUnit, CSV, ATIF and HTML."""
