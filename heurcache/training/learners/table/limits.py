"""The ranges that a table measured, by which its model knows a configuration that lies beyond."""

import numpy as np

from heurcache.devices.gpus import Gpu
from heurcache.model.limits import MeasuredRange, bits_of
from heurcache.model.metadata import Limits, RecipeSpec
from heurcache.training.learners.table import columns, roles
from heurcache.training.learners.table.measurements import Measurements
from heurcache.training.learners.table.roles import Columns

# Keeps rounding from ruling out the very run that set the slack.
_SLACK_MARGIN = 1 + 1e-9


def limits_of(data: Measurements, sides: tuple[RecipeSpec, RecipeSpec], gpu: Gpu | None) -> Limits:
    """Return the ranges of the configurations that ran.

    With a `gpu`, also test the estimate of shared memory against those runs. The slack is the
    largest factor by which the estimate for a run exceeded what the GPU has.
    """
    problem_side, config_side = sides
    problems = Columns.of(problem_side)
    configs = Columns.of(config_side, columns.rows_of(config_side, data.configs))
    if data.times_ms is not None:
        worked = np.isfinite(data.times_ms)
    else:
        worked = np.ones(len(data.config_of), np.bool_)

    param_of_role = _params_by_role(configs)
    bits_param = problems.find(roles.ELEMENT_BITS)
    bits_column = None if bits_param is None else problems.params[bits_param].removesuffix(":bits")
    measured = MeasuredRange(Limits({}, param_of_role, bits_column), configs.params)

    rows_that_ran = configs.rows[np.unique(data.config_of[worked])]
    ranges = {}
    for index in configs.amounts:
        values = rows_that_ran[:, index]
        ranges[configs.params[index]] = {"min": _plain(values.min()), "max": _plain(values.max())}
    for name, values in measured.register_pressure(rows_that_ran).items():
        ranges[name] = {"max": _plain(values.max())}

    slack = None
    if gpu is not None and param_of_role.keys() >= {"m", "n", "k"}:
        bits = np.array([bits_of(problem, bits_column) for problem in data.problems])
        needed_bytes = measured.shared_bytes(
            gpu, configs.rows[data.config_of[worked]], bits[data.problem_of[worked]]
        )
        slack = max(1.0, float(needed_bytes.max()) / gpu.shared_bytes * _SLACK_MARGIN)
    return Limits(ranges, param_of_role, bits_column, slack)


def _params_by_role(configs: Columns) -> dict[str, str]:
    """Name the params that are the tile's m, n and k, the stages and the warps."""
    indexes = {
        **roles.tile_params(configs),
        "stages": configs.find(roles.STAGES),
        "warps": configs.find(roles.WARPS),
    }
    return {role: configs.params[index] for role, index in indexes.items() if index is not None}


def _plain(value: np.floating) -> float:
    return int(value) if value % 1 == 0 else float(value)
