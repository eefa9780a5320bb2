"""Code that runs inside a sandbox, from the read-only runtime at /.proctor.

It imports only the standard library, and few of its modules: each import adds to every trial's start-up time.
"""
