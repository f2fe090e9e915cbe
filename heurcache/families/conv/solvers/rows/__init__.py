"""The rows of the solver table, in one module for each of MIOpen's algorithms."""
