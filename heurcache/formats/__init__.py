"""Readers and writers for the files that heurcache exchanges with other programs.

Start at `reading.read_datasets`, which detects each file's format and returns `Dataset`s.
"""
