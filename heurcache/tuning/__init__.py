"""Times kernels on a workload, on this machine or on a cluster."""
