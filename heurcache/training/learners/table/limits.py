"""Where a table's measurements end, for its model to know the configurations that lie beyond."""

import numpy as np

from heurcache.devices.gpus import Gpu
from heurcache.formats.tables.measurements import Measurements
from heurcache.model.limits import Edge, bits_of
from heurcache.model.metadata import Limits, Side
from heurcache.training.learners.table import columns
from heurcache.training.learners.table.discovery import STAGES, WARPS, Half, tile_params


def limits_of(data: Measurements, sides: tuple[Side, Side], gpu: Gpu | None) -> Limits:
    """Take the ranges of what ran. With a `gpu`, test the rule of shared memory on those runs."""
    worked = np.isfinite(np.ones(len(data.config_of)) if data.times_ms is None else data.times_ms)
    rows = columns.rows_of(sides[1], data.configs)
    ours = Half(sides[0].params, columns.amounts(sides[0]), rows[:0])
    theirs = Half(sides[1].params, columns.amounts(sides[1]), rows)
    found = {**tile_params(theirs), "stages": theirs.named(STAGES), "warps": theirs.named(WARPS)}
    roles = {role: theirs.params[place] for role, place in found.items() if place is not None}
    bits = ours.named(".+bits")
    column = None if bits is None else ours.params[bits].removesuffix(":bits")
    edge = Edge(Limits({}, roles, column), theirs.params)
    ran = rows[np.unique(data.config_of[worked])]
    ranges = {
        theirs.params[place]: {
            "min": _plain(ran[:, place].min()),
            "max": _plain(ran[:, place].max()),
        }
        for place in theirs.amounts
    }
    ranges |= {name: {"max": _plain(values.max())} for name, values in edge.loads(ran).items()}
    slack = None
    if gpu is not None and roles.keys() >= set("mnk"):
        widths = np.array([bits_of(problem, column) for problem in data.problems])
        needs = edge.shared_bytes(
            gpu, rows[data.config_of[worked]], widths[data.problem_of[worked]]
        )
        slack = max(1.0, float(needs.max()) / gpu.shared_bytes * (1 + 1e-9))
    return Limits(ranges, roles, column, slack)


def _plain(value: np.floating) -> float:
    return int(value) if value % 1 == 0 else float(value)
