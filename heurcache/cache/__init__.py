"""The model cache: it finds models, loads each of them once, and keeps them in memory."""
