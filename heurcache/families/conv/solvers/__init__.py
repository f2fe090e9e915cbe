"""Where each of MIOpen's convolution solvers can run, and the workspace that it needs.

An objection is our reason, in words, why a solver cannot run a problem. A solver that `SOLVERS`
does not list is never ruled out.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial

from heurcache.families.conv.convolution import Convolution
from heurcache.families.conv.form import BACKWARD_DATA, BACKWARD_WEIGHTS, DIRECTIONS, FORWARD
from heurcache.families.conv.solvers import workspaces
from heurcache.families.conv.solvers.needs import CORRECT_GRADIENT, SINCE_2024, Need, is_ordinary
from heurcache.families.conv.solvers.rows.direct import NOT_A_SOLVER
from heurcache.families.conv.solvers.rows.implicit_gemm import GTC
from heurcache.families.conv.solvers.rows.solver import FLOATS, Solver
from heurcache.families.conv.solvers.shape import Conv
from heurcache.families.conv.solvers.table import SOLVERS
from heurcache.families.conv.solvers.versions import (
    ANY_BUILD,
    NEWEST_MEASURED,
    Build,
    build_needs,
    build_objections,
)

_Test = Callable[[Convolution], str | None]

# The first of these patterns that is found in a solver's name gives the solver's algorithm.
_ALGORITHMS_BY_PATTERN = {
    "^fft$": "FFT",
    "^Gemm": "GEMM",
    "Wino": "Winograd",
    "ImplicitGemm|Igemm": "ImplicitGEMM",
    "^Conv(Asm|Ocl|Direct|Depthwise|HipDirect|HipBwdWrW)": "Direct",
}
# How the name of one of MIOpen's algorithms spells its direction.
_ALGORITHM_DIRECTIONS = {FORWARD: "Fwd", BACKWARD_DATA: "BwdData", BACKWARD_WEIGHTS: "BwdWeights"}
# The first of these that is found in a solver's lower-case name gives the solver's direction.
_DIRECTIONS_BY_ABBREVIATION = {"wrw": BACKWARD_WEIGHTS, "bwd": BACKWARD_DATA, "fwd": FORWARD}

# The largest factor by which an algorithm cuts a direct convolution's multiplications, in any
# published record.
_FLOP_SAVINGS = {"Winograd": 2.25, "FFT": 2.5}

# These objections say that a solver crashes or gives wrong results. A timing of the solver does
# not show that they are mistaken.
_OBJECTIONS_TO_HARM = (NOT_A_SOLVER, CORRECT_GRADIENT.refusal)

# One convolution may take this share of a GPU's memory. The runtime and the rest of the job need
# at least the remainder.
_USABLE_MEMORY_SHARE = 0.75
# An ordinary problem's tensors take under 3 GiB, and a solver's copies of them under 4 GiB.
_MAX_ORDINARY_BYTES_WITH_COPIES = 7 << 30


def why_not(arch: str, solver: str, problem: Convolution, build: Build = ANY_BUILD) -> str | None:
    """Say why a solver cannot run a problem on an arch such as `gfx942`, or return `None`."""
    verdict = screen(arch, solver, problem, build)
    return verdict(problem) if callable(verdict) else verdict


def screen(
    arch: str, solver: str, problem: Convolution, build: Build = ANY_BUILD
) -> str | _Test | None:
    """Answer `why_not` for all problems of this one's kind at once.

    If the answer depends on the exact sizes, return a function that gives it for each problem.
    """
    row = SOLVERS.get(solver)
    if row is None:
        return None
    conv = Conv(problem)
    for objection in _form_objections(arch, solver, row, conv, build):
        if (solver, objection) not in build.disproved:
            return objection

    needs = [
        need
        for need in (*row.needs, *build_needs(solver, build))
        if (solver, need.refusal) not in build.disproved
    ]
    if build.memory_bytes is not None and _may_exceed_memory(row, conv, build.memory_bytes):
        needs.append(_memory_need(solver, build.memory_bytes))
    needs_of_each_problem = []
    for need in needs:
        if not need.is_same_for_kind(conv):
            needs_of_each_problem.append(need)
        elif not need.is_met(conv):
            return need.refusal
    return partial(_first_refusal, needs_of_each_problem) if needs_of_each_problem else None


def disproved_by_timing(arch: str, solver: str, problem: Convolution, build: Build) -> list[str]:
    """Return the objections that must be mistaken, if `build` timed the solver on the problem."""
    row = SOLVERS.get(solver)
    if row is None:
        return []
    conv = Conv(problem)
    objections = list(_form_objections(arch, solver, row, conv, build))
    needs = (*row.needs, *build_needs(solver, build))
    objections += [need.refusal for need in needs if not need.is_met(conv)]
    return [objection for objection in objections if objection not in _OBJECTIONS_TO_HARM]


def old_records_may_break(objection: str) -> bool:
    """Say whether an objection holds today, although databases of 2024 list runs that break it."""
    return objection.endswith(SINCE_2024) or objection in _OBJECTIONS_TO_HARM


def does_harm(solver: str, problem: Convolution) -> bool:
    """Say whether a record that lists the solver may crash MIOpen or give wrong results."""
    row = SOLVERS.get(solver)
    if row is None:
        return False
    is_wrong = CORRECT_GRADIENT in row.needs and not CORRECT_GRADIENT.is_met(Conv(problem))
    return is_wrong or row.disabled_because == NOT_A_SOLVER


def solvers_for(arch: str, problem: Convolution, build: Build = ANY_BUILD) -> list[str]:
    """Return the solvers that the build has, and that may run problems of this one's kind.

    A build whose version is not known is assumed to have the solvers of `NEWEST_MEASURED`.
    """
    build = build._replace(version=build.version or NEWEST_MEASURED)
    known = _known_solvers(arch, problem.direction)
    return [name for name in known if not isinstance(screen(arch, name, problem, build), str)]


@lru_cache(maxsize=256)
def _known_solvers(arch: str, direction: str) -> list[str]:
    return [
        name
        for name, row in SOLVERS.items()
        if direction in row.directions
        and all(re.fullmatch(pattern or ".*", arch) for pattern in (row.archs, row.known_on))
    ]


def tensor_bytes(problem: Convolution) -> int:
    """Return the memory that the input, the weights and the output take together."""
    conv = Conv(problem)
    return conv.element_bytes * (conv.input_elements + conv.weight_elements + conv.output_elements)


def workspace_bytes(solver: str, problem: Convolution) -> int | None:
    """Return the exact workspace of a solver that can run the problem, or `None` if unknown."""
    row = SOLVERS.get(solver)
    if row is None:
        return None
    if row.workspace is None:
        return 0
    conv = Conv(problem)
    # The formulas hold only for three tensors of one floating-point type, without casts.
    if conv.dtype not in FLOATS or len(set(conv.form.dtypes)) > 1 or any(conv.form.casts):
        return None
    return row.workspace(conv)


def over_workspace(solver: str, problem: Convolution, limit: float) -> str | None:
    """Say why a solver may not fit in `limit` bytes of workspace, or return `None`.

    A workspace of unknown size is judged by its upper bound. A solver that is not listed passes.
    """
    exact_bytes = workspace_bytes(solver, problem)
    if exact_bytes is not None:
        return f"needs {exact_bytes:,} bytes of workspace" if exact_bytes > limit else None
    if solver not in SOLVERS:
        return None
    conv = Conv(problem)
    fp32_copy_bytes = workspaces.aligned_total(
        workspaces.FP32_BYTES * conv.input_elements,
        workspaces.FP32_BYTES * conv.weight_elements,
        workspaces.FP32_BYTES * conv.output_elements,
    )
    max_bytes = int(SOLVERS[solver].max_copies * fp32_copy_bytes)
    if solver.startswith("Gemm"):
        max_bytes += workspaces.column_matrix(conv)
    return f"may need up to {max_bytes:,} bytes of workspace" if max_bytes > limit else None


def algorithm(solver: str, problem: Convolution) -> str | None:
    """Return the algorithm that a find-db names beside the solver, or `None` if unknown."""
    name = _algorithm_name(solver)
    if name is None:
        return None
    return f"miopenConvolution{_ALGORITHM_DIRECTIONS[problem.direction]}Algo{name}"


def is_sure(solver: str) -> bool:
    """Say whether a solver nearly always runs where `why_not` has no objection."""
    return solver in SOLVERS and SOLVERS[solver].is_sure


def is_naive(solver: str) -> bool:
    """Say whether this is MIOpen's last resort, which runs any problem, but slowly."""
    return solver.startswith("ConvDirectNaive")


@lru_cache(maxsize=1024)
def flop_saving(solver: str) -> float:
    """Return how many times fewer multiplications than a direct convolution a solver may need."""
    return _FLOP_SAVINGS.get(_algorithm_name(solver) or "", 1.0)


def directions_of(solver: str) -> list[str]:
    """Return the directions that a solver may serve: all three, unless its name says otherwise."""
    name = solver.lower()
    if name in ("fft", "convocldirectfwd", "convhipdirectfwd"):  # Their names are misleading.
        return [FORWARD, BACKWARD_DATA]
    for abbreviation, direction in _DIRECTIONS_BY_ABBREVIATION.items():
        if abbreviation in name:
            return [direction]
    return list(DIRECTIONS)


def _algorithm_name(solver: str) -> str | None:
    for regex, name in _ALGORITHMS_BY_PATTERN.items():
        if re.search(regex, solver):
            return name
    return None


def _form_objections(
    arch: str, solver: str, row: Solver, conv: Conv, build: Build
) -> Iterator[str]:
    """Yield the objections that do not depend on the problem's sizes."""
    form = conv.form
    if row.disabled_because:
        yield row.disabled_because
    if form.direction not in row.directions:
        yield f"needs the direction {' or '.join(row.directions)}"
    if row.archs and not re.fullmatch(row.archs, arch):
        yield f"does not run on {arch}"
    if form.spatial_dim not in row.spatial_dims:
        yield f"needs a {row.spatial_dims[0]}D problem"
    if row.dtypes and conv.dtype not in row.dtypes:
        yield f"needs {' or '.join(row.dtypes)}"
    if (arch, conv.dtype) == ("gfx908", "bf16") and solver.startswith(GTC):
        yield "does not run bf16 on gfx908"
    is_fp16_gradient = conv.dtype == "fp16" and form.direction != FORWARD
    if arch == "gfx90a" and is_fp16_gradient and not row.has_fp16_variant:
        yield "does not run fp16 gradients on gfx90a"
    if row.layouts and not (len(set(form.layouts)) == 1 and form.layouts[0] in row.layouts):
        # A layout's name has a letter for each spatial axis, besides N and C.
        layouts = [name for name in row.layouts if len(name) == form.spatial_dim + 2]
        yield f"needs the layout {' or '.join(layouts)}"
    yield from build_objections(arch, solver, conv, build)


def _may_exceed_memory(row: Solver, conv: Conv, memory_bytes: int) -> bool:
    """Say whether any problem of this one's kind may need more workspace than the GPU has."""
    only_copies_tensors = row.workspace in (workspaces.gtc_copies, workspaces.ck_copies)
    if only_copies_tensors and is_ordinary(conv):
        return _USABLE_MEMORY_SHARE * memory_bytes < _MAX_ORDINARY_BYTES_WITH_COPIES
    return row.workspace is not None


def _memory_need(solver: str, memory_bytes: int) -> Need:
    """Return the need that the solver's workspace and the tensors fit in the GPU's memory."""
    usable_bytes = _USABLE_MEMORY_SHARE * memory_bytes

    def fits(conv: Conv) -> bool:
        workspace = workspace_bytes(solver, conv.problem)
        return not workspace or workspace + tensor_bytes(conv.problem) <= usable_bytes

    return Need(f"more workspace than a GPU of {memory_bytes >> 30} GiB can spare", fits)


def _first_refusal(needs: Sequence[Need], problem: Convolution) -> str | None:
    conv = Conv(problem)
    for need in needs:
        if not need.is_met(conv):
            return need.refusal
    return None
