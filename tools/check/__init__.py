"""Checks against other programs, and those that are too slow for the tests."""
