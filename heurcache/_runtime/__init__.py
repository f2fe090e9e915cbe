"""General helpers for files, text, threads and processes. None knows about models."""
