"""A model's `.hcm` file, the recipes that make its input rows, and its measured winners."""
