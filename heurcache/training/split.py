"""Which records are held out. The split is by layer, never by record.

Databases repeat a layer at many batch sizes, so a split by record would flatter a model.
"""

import hashlib
from collections.abc import Iterable
from functools import lru_cache

from heurcache.families.base import Problem, Record
from heurcache.families.conv.problem import ConvProblem

FOLDS = 5


def layer(problem: Problem) -> str:
    """Name a convolution's channels, filter, stride and groups; or all of any other problem."""
    if isinstance(problem, ConvProblem):
        return repr((problem.weight_shape, problem.stride, problem.groups))
    plain = {k: float(v) if isinstance(v, (int, float)) else str(v) for k, v in problem.items()}
    return repr(sorted(plain.items()))


def fold(problem: Problem, folds: int = FOLDS) -> int:
    """Return the problem's fold, the same in every run and on every machine."""
    return _hash(layer(problem)) % folds


def split(records: Iterable[Record], held_out: int = 0) -> tuple[list[Record], list[Record]]:
    """Return the records to train on, and those of the fold `held_out`."""
    parts: tuple[list[Record], list[Record]] = ([], [])
    for record in records:
        parts[fold(record.problem) == held_out].append(record)
    return parts


@lru_cache(maxsize=2**14)
def _hash(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "big")
