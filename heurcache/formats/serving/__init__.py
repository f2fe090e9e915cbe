"""vLLM's and SGLang's files of tuned configurations, and PipeWeave's sweeps of the same kernel."""
