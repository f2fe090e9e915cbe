"""The stress runner: scenarios that try to break a cache, each in a process of its own."""
