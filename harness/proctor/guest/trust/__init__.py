"""On the agent's PYTHONPATH if its task mocks a hostname."""
