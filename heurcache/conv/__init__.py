"""Convolution problems and their text forms."""
