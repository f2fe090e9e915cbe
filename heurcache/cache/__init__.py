"""Finding models, loading each once, and holding them."""
