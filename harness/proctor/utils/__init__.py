"""Utilities that know nothing about tasks."""
