"""Helpers, fixtures and servers that several test files share."""
