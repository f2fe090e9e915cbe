"""Find a fast configuration in few timings, from nothing or from what other runs have taught."""

from heurcache.search.kernel_tuner import KernelTunerStrategy
from heurcache.search.search import Search

__all__ = ["KernelTunerStrategy", "Search"]
