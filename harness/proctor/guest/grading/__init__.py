"""Modules on the verifier's PYTHONPATH. They run on the image's Python, which may be as old as 3.8."""
