"""Timing kernels on a workload, on this machine or a cluster."""
