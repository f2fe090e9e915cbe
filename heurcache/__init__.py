"""Rank GPU kernels in microseconds, from a thread-safe cache of small ONNX models."""

import os

# onnxruntime sends telemetry unless this is set by the time that it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from heurcache._runtime import dynamo as _dynamo
from heurcache.cache.model_cache import (
    ModelCache,
    default_cache,
    get_model,
    get_model_async,
    rank,
    rank_many,
)
from heurcache.errors import (
    DeadlineExceeded,
    HeurcacheError,
    InvalidInput,
    InvalidProblem,
    ModelCorrupt,
    ModelNotFound,
)
from heurcache.families.conv.problem import ConvProblem, read_problems
from heurcache.model.model import Model
from heurcache.ranking.ranking import Ranking

_dynamo.keep_dynamo_out()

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
