"""The model file, its encoders, and rankings."""
