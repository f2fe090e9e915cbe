"""`Solver`: one row of the solver table, and the values from which rows are written."""

from collections.abc import Callable
from typing import Any, NamedTuple

from heurcache.families.conv.form import (
    BACKWARD_DATA,
    BACKWARD_WEIGHTS,
    CHANNELS_FIRST,
    CHANNELS_LAST,
    FORWARD,
)
from heurcache.families.conv.solvers.needs import Need
from heurcache.families.conv.solvers.shape import Conv

# Sets of directions, by MIOpen's abbreviations. `FWD + BWD` is forward and backward data.
FWD = (FORWARD,)
BWD = (BACKWARD_DATA,)
WRW = (BACKWARD_WEIGHTS,)
ALL_DIRECTIONS = FWD + BWD + WRW

FLOATS = ("fp32", "fp16", "bf16")
FP32_OR_FP16 = ("fp32", "fp16")
FP32_ONLY = ("fp32",)

EITHER_LAYOUT = CHANNELS_FIRST + CHANNELS_LAST

# Sets of architectures, as regular expressions.
UP_TO_RDNA2 = "gfx(803|90[068a]|103.)"
UP_TO_MI200 = "gfx(803|90[068a])"
UP_TO_MI100 = "gfx(803|90[068])"
MI100_OR_MI200 = "gfx90[8a]"
WITH_MATRIX_CORES = "gfx(90[8a]|9[45].)"


class Solver(NamedTuple):
    """What one solver requires. If `dtypes`, `layouts` or `archs` is empty, any is allowed."""

    directions: tuple[str, ...] = ()
    needs: tuple[Need, ...] = ()
    # The formula for the workspace in bytes, or `None` if the solver needs no workspace.
    workspace: Callable[[Conv], int | None] | None = None
    # Whether the solver nearly always runs where its rules hold. The other solvers apply some
    # large test that we do not reproduce, such as a search through a list of kernels.
    is_sure: bool = False
    spatial_dims: tuple[int, ...] = (2,)
    dtypes: tuple[str, ...] = FLOATS
    layouts: tuple[str, ...] = CHANNELS_FIRST
    # A regular expression for the architectures on which the solver can run.
    archs: str = ""
    # A bound on a workspace of unknown size, counted in FP32 copies of the three tensors. No
    # published record needs more.
    max_copies: float = 1.5
    # On gfx90a, MIOpen runs FP16 gradients in a variant that keeps denormal numbers, and refuses
    # the solvers that lack that variant.
    has_fp16_variant: bool = True
    # The reason why a solver that old databases list does not run at all.
    disabled_because: str | None = None
    # A regular expression for the architectures that are known to have the solver, if the others
    # are not known to lack it. On those others it is neither offered unasked nor ruled out.
    known_on: str = ""

    def variant(self, directions: tuple[str, ...], *needs: Need, **changes: Any) -> "Solver":
        """Return a copy of this row for `directions`, with further needs and changed fields."""
        return self._replace(directions=directions, needs=(*needs, *self.needs), **changes)
