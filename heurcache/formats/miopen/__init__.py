"""MIOpen's databases and model files."""
