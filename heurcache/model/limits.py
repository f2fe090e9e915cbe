"""Configurations past a table's edge: outside what was measured, or too large for the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.devices.gpus import Gpu
from heurcache.devices.shared_memory import tile_bytes
from heurcache.families.conditions import Facts, violations
from heurcache.families.table.values import element_bits
from heurcache.model.metadata import Limits

_USUAL_BITS = 16


class Edge:
    """Tests rows of a model's config `params` against its `limits`. Never changed."""

    def __init__(self, limits: Limits, params: Sequence[str]) -> None:
        self.limits, self._params = limits, params
        self._places = {role: params.index(param) for role, param in limits.roles.items()}

    def loads(self, rows: Floats) -> dict[str, Any]:
        """Return what strains the registers. Two sides that were each measured may still spill."""
        if not self._places.keys() >= {"m", "n"}:
            return {}
        area = self._role(rows, "m") * self._role(rows, "n")
        loads = {"the tile's area": area}
        if "warps" in self._places:
            loads["the area a warp"] = area / self._role(rows, "warps")
        return loads

    def outside(self, row: Sequence[float]) -> str | None:
        """Say how a configuration leaves the measured ranges."""
        rows = np.array([row], np.float32)
        loads = {name: values[0] for name, values in self.loads(rows).items()}
        values = dict(zip(self._params, rows[0], strict=True)) | loads
        facts = {name: int(v) if v % 1 == 0 else float(v) for name, v in values.items()}
        broken = violations(self.limits.ranges, facts)
        return "outside what was measured: " + "; ".join(broken) if broken else None

    def shared_bytes(self, gpu: Gpu, rows: Floats, bits: Any) -> Any:
        m, n, k, stages = (self._role(rows, role) for role in ("m", "n", "k", "stages"))
        return tile_bytes(gpu.arch, (m, n, k), stages, (bits, bits))

    def too_large(self, gpu: Gpu, rows: Floats, facts: Facts) -> dict[int, str]:
        """Return the rows that do not fit the GPU's shared memory, with the reason."""
        if self.limits.slack is None:
            return {}
        needs = self.shared_bytes(gpu, rows, bits_of(facts, self.limits.bits)) / self.limits.slack
        limit = gpu.shared_bytes
        return {
            index: f"needs about {needs[index] / 1024:.0f} KiB of shared memory, of {limit >> 10}"
            for index in np.flatnonzero(needs > limit).tolist()
        }

    def _role(self, rows: Floats, role: str) -> Any:
        if role not in self._places:
            return np.ones(len(rows))
        return np.maximum(rows[:, self._places[role]], 1, dtype=np.float64)


def bits_of(facts: Facts, column: str | None) -> float:
    """Return the width of a problem's elements, which `column` names or counts."""
    value = facts.get(column or "")
    return (value if isinstance(value, int | float) else element_bits(value)) or _USUAL_BITS
