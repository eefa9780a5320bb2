"""Commands and progress display. Each command imports its implementation when it runs, so help is fast."""
