"""Finding configurations that lie outside what a table measured, or are too large for the GPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.devices.gpus import Gpu
from heurcache.devices.shared_memory import tile_bytes
from heurcache.families.conditions import Facts, violations
from heurcache.families.table.values import element_bits
from heurcache.model.metadata import Limits

# The width that is assumed for a problem's elements if the problem does not tell it.
_DEFAULT_ELEMENT_BITS = 16


class MeasuredRange:
    """Tests configurations against the `limits` of a table's model.

    A configuration is given as a row that has a value for each of the model's config `params`.
    This object never changes after construction, so threads share it.
    """

    def __init__(self, limits: Limits, params: Sequence[str]) -> None:
        self.limits = limits
        self._params = params
        self._column_of_role = {role: params.index(param) for role, param in limits.roles.items()}

    def register_pressure(self, rows: Floats) -> dict[str, Any]:
        """Return, by name, the quantities that decide how many registers each row needs.

        They have ranges of their own, because a tile may spill registers even though each of its
        two sides was measured in some other tile. The names are stored in model files.
        """
        if "m" not in self._column_of_role or "n" not in self._column_of_role:
            return {}
        area = self._values_of("m", rows) * self._values_of("n", rows)
        pressure = {"the tile's area": area}
        if "warps" in self._column_of_role:
            pressure["the area a warp"] = area / self._values_of("warps", rows)
        return pressure

    def outside(self, row: Sequence[float]) -> str | None:
        """Say how a configuration leaves the measured ranges, or return None if it does not."""
        rows = np.array([row], np.float32)
        values = dict(zip(self._params, rows[0], strict=True))
        for name, pressure in self.register_pressure(rows).items():
            values[name] = pressure[0]
        # Whole numbers become integers, so that the message says 128 and not 128.0.
        facts = {
            name: int(value) if value % 1 == 0 else float(value) for name, value in values.items()
        }
        broken = violations(self.limits.ranges, facts)
        if not broken:
            return None
        return "outside what was measured: " + "; ".join(broken)

    def shared_bytes(self, gpu: Gpu, rows: Floats, bits: Any) -> Any:
        """Estimate each row's shared memory by Triton's rule, for elements that are `bits` wide."""
        m, n, k, stages = (self._values_of(role, rows) for role in ("m", "n", "k", "stages"))
        return tile_bytes(gpu.arch, (m, n, k), stages, (bits, bits))

    def too_large(self, gpu: Gpu, rows: Floats, facts: Facts) -> dict[int, str]:
        """Return the index of each row that does not fit in shared memory, with the reason."""
        if self.limits.slack is None:
            return {}
        bits = bits_of(facts, self.limits.bits)
        needed_bytes = self.shared_bytes(gpu, rows, bits) / self.limits.slack
        limit_kib = gpu.shared_bytes // 1024
        return {
            row: f"needs about {needed_bytes[row] / 1024:.0f} KiB of shared memory, of {limit_kib}"
            for row in np.flatnonzero(needed_bytes > gpu.shared_bytes).tolist()
        }

    def _values_of(self, role: str, rows: Floats) -> Any:
        """Return each row's value for a role, as at least 1. It is 1 if no param has the role."""
        if role not in self._column_of_role:
            return np.ones(len(rows))
        return np.maximum(rows[:, self._column_of_role[role]], 1, dtype=np.float64)


def bits_of(facts: Facts, column: str | None) -> float:
    """Return the width of a problem's elements. `column` holds either that width or a data type."""
    value = facts.get(column or "")
    bits = value if isinstance(value, int | float) else element_bits(value)
    return bits or _DEFAULT_ELEMENT_BITS
