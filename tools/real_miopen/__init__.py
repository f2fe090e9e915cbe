"""A real MIOpen that runs with no GPU. `build.py` sets it up, and `process.py` talks to it."""
