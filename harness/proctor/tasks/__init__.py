"""The Task model, the loader and saved versions."""
