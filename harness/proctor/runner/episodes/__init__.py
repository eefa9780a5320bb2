"""Episodes: trials that the caller drives one tool call at a time."""
