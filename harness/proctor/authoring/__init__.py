"""Tools for task authors: scaffolding, validation, interactive testing, and drafting from real data."""
