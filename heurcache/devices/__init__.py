"""GPUs: their names and properties, and finding out which one this machine has."""
