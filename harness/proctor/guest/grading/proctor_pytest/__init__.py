"""The plugin that every pytest of a verifier loads. It reports to the host, and provides the fixtures.

It runs under the task's Python and pytest, so it supports Python 3.7 and pytest 4 or later. It only
observes: the counts, output, reports and exit status of pytest are the same without it.
"""
