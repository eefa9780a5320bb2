"""The sandbox interface, and its Docker and bubblewrap backends."""
