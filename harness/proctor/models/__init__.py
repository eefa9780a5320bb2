"""Calls to model providers, whether an agent, the judge or the simulated user makes them."""
