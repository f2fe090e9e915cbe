"""Picks as the files that other programs read: one module a program."""
