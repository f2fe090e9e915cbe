"""Timing kernels on a workload, and the table that holds the results."""
