"""Guided search, which finds a fast configuration in few timings.

`search.py` decides what to time next. It describes the candidates with `space.py` and
`features.py`, turns earlier knowledge into a starting point with `priors.py`, and predicts with
the Gaussian process of `surrogate.py`. That process predicts the score that `scores.py` defines.
"""

from heurcache.search.kernel_tuner import KernelTunerStrategy
from heurcache.search.search import Search

__all__ = ["KernelTunerStrategy", "Search"]
