"""The Agent interface (`base`), its implementations, and their selection from options (`registry`)."""
