"""One loader for each task format."""
