"""Telling which of the settings that Inductor prints for a choice are not tunable.

A template's settings are all of its compile-time constants. Some are what the autotuner varies.
Others describe the problem, and a model that took them for tunable would offer one problem the
head size or the stride of another.
"""

import re
from collections.abc import Sequence
from typing import Any

# These follow from the problem's sizes or layout, perhaps together with a tile.
_DERIVED = re.compile(
    r"EVEN_K|UNROLL|[AB]_(?:ROW_MAJOR|IS_K_MAJOR|IS_2D)"
    r"|SAFE_(?:HEAD_DIM|[MN]_BOUNDARY)|\w+_HEAD_DIM_ROUNDED"
)
_OF_PROBLEM = re.compile(
    # Convolutions.
    r"GROUPS|(?:KERNEL|STRIDE|PADDING|DILATION)_[DHW]|KERNEL_SIZE|CONV_STRIDE|PADDING"
    # Scaled matrix products.
    r"|SCALED|SCALING_ROWWISE|SCALE_RECIPE_[AB]|TILE_SIZE_[AB]"
)
# These let a kernel compute a less exact result, which is the caller's choice and not the tuner's.
_PRECISION_SWITCHES = ("ALLOW_TF32", "USE_FAST_ACCUM")
# Flex attention has dozens of settings, to which each release adds, and only these few are tuned.
# The options of Triton's compiler, such as num_warps, are those in lower case.
_TUNED_IN_FLEX = re.compile(r"(?:[a-z]+_)?BLOCK_[MN][12]?|USE_TMA|SPLIT_KV|[a-z0-9_]+")


def take_problem_settings(
    op: str, dtypes: str, configs: Sequence[dict[str, Any]]
) -> dict[str, Any]:
    """Remove from one block's `configs` what is not tunable, and return the problem's part of it.

    `dtypes` lists the types of the operator's inputs. It is empty if the log does not.
    """
    problem = {}
    for name in dict.fromkeys([name for config in configs for name in config]):
        values = {config[name] for config in configs if name in config}
        if not _DERIVED.fullmatch(name):
            # Whatever differs between the choices for one problem was evidently tuned.
            if len(values) > 1 or not _describes_problem(op, name):
                continue
            if _has_effect(name, value := values.pop(), dtypes):
                problem[name] = value
        for config in configs:
            config.pop(name, None)
    return problem


def _describes_problem(op: str, name: str) -> bool:
    if "flex" in op:
        return not _TUNED_IN_FLEX.fullmatch(name)
    return name in _PRECISION_SWITCHES or bool(_OF_PROBLEM.fullmatch(name))


def _has_effect(name: str, value: str, dtypes: str) -> bool:
    """Say whether a setting matters. If not, it is left out, so that no ranking has to give it."""
    if name in _PRECISION_SWITCHES and value == "False":
        return False
    return name != "ALLOW_TF32" or not dtypes or "float32" in dtypes
