"""Mock tools: specifications, argument patterns, state, errors and latency. This package performs no I/O."""
