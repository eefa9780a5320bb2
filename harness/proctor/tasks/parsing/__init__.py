"""Parses YAML, JSON and TOML into documents that record each value's source location."""
