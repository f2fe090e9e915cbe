"""Benchmarks. Each prints figures that the docs state."""
