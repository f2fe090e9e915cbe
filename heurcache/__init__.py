"""Rank GPU kernels in microseconds, from a thread-safe cache of small ONNX models."""

import os

# onnxruntime reads this as it is imported, and otherwise sends telemetry.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# These come first. At the bottom of our own chain of imports, CPython's frame stack crosses a
# chunk boundary again and again while they load, which costs as much as a model's first load.
import numpy  # noqa: F401
import onnxruntime  # noqa: F401

from heurcache.cache.default import default_cache, get_model, get_model_async, rank, rank_many
from heurcache.cache.model_cache import ModelCache
from heurcache.conv.problem import ConvProblem
from heurcache.errors import (
    DeadlineExceeded,
    HeurcacheError,
    InvalidInput,
    InvalidProblem,
    ModelCorrupt,
    ModelNotFound,
)
from heurcache.model.model import Model
from heurcache.model.ranking import Ranking

__version__ = "0.1.0"

__all__ = [
    "ConvProblem",
    "DeadlineExceeded",
    "HeurcacheError",
    "InvalidInput",
    "InvalidProblem",
    "Model",
    "ModelCache",
    "ModelCorrupt",
    "ModelNotFound",
    "Ranking",
    "default_cache",
    "get_model",
    "get_model_async",
    "rank",
    "rank_many",
    "read_problems",
]


def read_problems(path: str | os.PathLike[str]) -> list[ConvProblem]:
    """Return the distinct convolutions in a log or list, in order of first sight.

    `-` is standard input. Raises `InvalidProblem`, naming the line where one is at fault.
    """
    from heurcache.conv.logs import read_log  # Ranking alone should not pay for the parsers.

    return read_log(path).problems
