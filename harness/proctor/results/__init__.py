"""Stored results: schema, store, statistics, baselines and thresholds."""
