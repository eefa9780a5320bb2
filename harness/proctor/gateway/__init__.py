"""Everything that an agent can reach: `server.py` serves its requests, and `session.py` holds the state."""
