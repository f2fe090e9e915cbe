"""`ConvRules`: what is known about MIOpen's solvers without timing them."""

from collections.abc import Sequence

from heurcache.devices import gpus
from heurcache.families.base import Rules, Test
from heurcache.families.conv import solvers
from heurcache.families.conv.convolution import Convolution, form_of, named_sizes
from heurcache.families.conv.form import BACKWARD_DATA, ELEMENT_BYTES
from heurcache.families.conv.solvers.table import SOLVERS
from heurcache.families.conv.solvers.versions import Build


class ConvRules(Rules):
    """Says what can run by the rules of one `build` of MIOpen."""

    def __init__(self, build: Build) -> None:
        self.build = build
        self.library_version = build.version

    def screen(self, arch: str, candidate: str, problem: Convolution) -> str | Test | None:
        return solvers.screen(arch, candidate, problem, self.build)

    def kernels_for(self, arch: str, problem: Convolution, known: Sequence[str]) -> list[str]:
        """Name MIOpen's solvers, unless the `known` kernels are mostly someone's own."""
        are_mostly_miopens = 2 * len(SOLVERS.keys() & known) > len(known)
        if arch.startswith("gfx") and are_mostly_miopens:
            return solvers.solvers_for(arch, problem, self.build)
        return []

    def workspace_bytes(self, kernel: str, problem: Convolution) -> int | None:
        return solvers.workspace_bytes(kernel, problem)

    def over_workspace(self, kernel: str, problem: Convolution, limit: float) -> str | None:
        return solvers.over_workspace(kernel, problem, limit)

    def is_last_resort(self, kernel: str) -> bool:
        return solvers.is_naive(kernel)

    def min_times_ms(self, arch: str, kernels: Sequence[str], problem: Convolution) -> list[float]:
        """Return each kernel's roofline time: that of its arithmetic or of its memory traffic."""
        sizes, form = named_sizes(problem), form_of(problem)
        ms_per_flop, ms_per_byte = gpus.min_costs_ms(arch, "tf32" if form.tf32 else form.dtypes[0])
        in_pixels = sizes.in_d * sizes.in_h * sizes.in_w
        filter_pixels = sizes.fil_d * sizes.fil_h * sizes.fil_w
        out_pixels = sizes.out_d * sizes.out_h * sizes.out_w
        # A stride wider than the filter skips part of the input. The input's gradient, however,
        # is always written in full.
        if out_pixels * filter_pixels < in_pixels and form.direction != BACKWARD_DATA:
            in_pixels = out_pixels * filter_pixels
        weights = sizes.out_channels * sizes.in_per_group * filter_pixels
        image_elements = sizes.in_channels * in_pixels + sizes.out_channels * out_pixels
        elements = sizes.batch * image_elements + weights
        memory_ms = ms_per_byte * ELEMENT_BYTES[form.dtypes[0]] * elements
        direct_ms = ms_per_flop * 2 * sizes.batch * out_pixels * weights
        if direct_ms <= memory_ms:
            return [memory_ms] * len(kernels)
        compute_times_ms = [direct_ms / saving for saving in map(solvers.flop_saving, kernels)]
        return [time_ms if time_ms > memory_ms else memory_ms for time_ms in compute_times_ms]

    def with_memory(self, memory_bytes: int) -> "ConvRules":
        return ConvRules(self.build._replace(memory_bytes=memory_bytes))
