"""Reads agent runs that were recorded elsewhere: OTLP spans, ATIF trajectories and message logs."""
