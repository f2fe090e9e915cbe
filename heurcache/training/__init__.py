"""Training models from measurements. `pipeline.train` is the entry point."""
