"""The stress runner. Each of its scenarios tries to break the cache or the MIOpen advisor."""
