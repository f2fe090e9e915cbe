"""GPUs: their names, and finding the local one."""
