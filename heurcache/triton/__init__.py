"""Shortens Triton's autotuning.

`autotune` stands in for `triton.autotune`, and times only a few configurations for each key.
`record` writes an autotuner's timings to a table, and `prune` applies a model that was trained on
such a table. Importing this package does not import Triton.
"""

from heurcache.triton.decorator import autotune
from heurcache.triton.pruning import prune
from heurcache.triton.recording import record

__all__ = ["autotune", "prune", "record"]
