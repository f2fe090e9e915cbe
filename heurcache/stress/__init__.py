"""The stress runner. Its scenarios try to break a cache, each in a process of its own."""
