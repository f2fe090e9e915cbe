"""Readers and writers for MIOpen's own files: its find-dbs, its perf-dbs and its models."""
