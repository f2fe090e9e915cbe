"""Tune Triton kernels in few timings, record what is measured, and prune with a model.

@heurcache.triton.autotune(configs, key=["M", "N", "K"], budget=30)
@triton.jit
def matmul(a, b, c, M, N, K, ...): ...
"""

from heurcache.triton.guided import autotune
from heurcache.triton.pruning import prune
from heurcache.triton.recording import record

__all__ = ["autotune", "prune", "record"]
