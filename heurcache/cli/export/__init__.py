"""Write picks as the files that other programs read."""
