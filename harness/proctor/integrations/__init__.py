"""Adapters from episodes to other tools: pytest and OpenEnv."""
