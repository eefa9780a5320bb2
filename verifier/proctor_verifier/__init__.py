"""Grading: checks on recorded evidence, judge requests, and the reward. This package performs no I/O."""
