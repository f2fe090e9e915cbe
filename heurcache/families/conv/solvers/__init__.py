"""Where each of MIOpen's convolution solvers can run, and the workspace that it needs.

A solver that `SOLVERS` does not list is never ruled out.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial

from heurcache.families.conv.convolution import EXTREME_BIT, Convolution
from heurcache.families.conv.solvers.needs import CORRECT_GRADIENT, LATER, Need
from heurcache.families.conv.solvers.shape import B, Conv, F, W
from heurcache.families.conv.solvers.table import FLOATS, GTC, NO_SOLVER, SOLVERS, Solver
from heurcache.families.conv.solvers.versions import (
    ANY_BUILD,
    NEWEST_MEASURED,
    Build,
    build_needs,
    build_objections,
)
from heurcache.families.conv.solvers.workspaces import buffers, ck_copies, gtc_copies

# The first pattern that a name holds gives its algorithm.
_ALGORITHMS = {
    "^fft$": "FFT",
    "^Gemm": "GEMM",
    "Wino": "Winograd",
    "ImplicitGemm|Igemm": "ImplicitGEMM",
    "^Conv(Asm|Ocl|Direct|Depthwise|HipDirect|HipBwdWrW)": "Direct",
}


# The most that a solver saves on a direct convolution's multiplications, in any published record.
_SAVINGS = {"Winograd": 2.25, "FFT": 2.5}

_Test = Callable[[Convolution], str | None]


# That MIOpen has timed a solver does not show that these objections to it are mistaken.
_OBJECTIONS_TO_HARM = (NO_SOLVER, f"needs {CORRECT_GRADIENT.words}")

# One convolution may take this share of a GPU's memory. The runtime and the rest of the job need
# the remainder, at the very least.
_USABLE_SHARE = 0.75
# Without `EXTREME_BIT`, a problem's tensors take under 3 GiB, and copies of them under 4 GiB.
_ROOM_FOR_ORDINARY_COPIES = 7 << 30


def why_not(arch: str, solver: str, problem: Convolution, build: Build = ANY_BUILD) -> str | None:
    """Say why a solver cannot run a problem on an arch such as `gfx942`, if a rule says so."""
    found = screen(arch, solver, problem, build)
    return found(problem) if callable(found) else found


def screen(
    arch: str, solver: str, problem: Convolution, build: Build = ANY_BUILD
) -> str | _Test | None:
    """Answer `why_not` for all problems of this one's kind, or return the test that each needs."""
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
        if (solver, f"needs {need.words}") not in build.disproved
    ]
    if build.memory_bytes is not None and _may_exceed_memory(row, conv, build.memory_bytes):
        needs.append(_fits_in_memory(solver, build.memory_bytes))
    still_open = [need for need in needs if not need.settled(conv)]
    broken = _unmet([need for need in needs if need not in still_open], problem)
    return broken or (partial(_unmet, still_open) if still_open else None)


def disproved_by_timing(arch: str, solver: str, problem: Convolution, build: Build) -> list[str]:
    """Return the objections that must be mistaken, if `build` timed the solver on the problem."""
    row = SOLVERS.get(solver)
    if row is None:
        return []
    conv = Conv(problem)
    objections = list(_form_objections(arch, solver, row, conv, build))
    needs = (*row.needs, *build_needs(solver, build))
    objections += [f"needs {need.words}" for need in needs if not need.test(conv)]
    return [objection for objection in objections if objection not in _OBJECTIONS_TO_HARM]


def old_records_may_break(objection: str) -> bool:
    """Say whether an objection holds today, although databases of 2024 list such runs."""
    return objection.endswith(LATER) or objection in _OBJECTIONS_TO_HARM


def does_harm(solver: str, problem: Convolution) -> bool:
    """Say whether a record that lists the solver may crash MIOpen or give wrong results."""
    row = SOLVERS.get(solver)
    if row is None:
        return False
    is_wrong = CORRECT_GRADIENT in row.needs and not CORRECT_GRADIENT.test(Conv(problem))
    return is_wrong or row.never == NO_SOLVER


def solvers_for(arch: str, problem: Convolution, build: Build = ANY_BUILD) -> list[str]:
    """Return the solvers that the build has, and that may run problems of this one's kind.

    A build whose version is not known is taken to have the solvers of `NEWEST_MEASURED`.
    """
    build = build._replace(version=build.version or NEWEST_MEASURED)
    known = [name for name, row in SOLVERS.items() if re.fullmatch(row.known_on or ".*", arch)]
    return [name for name in known if not isinstance(screen(arch, name, problem, build), str)]


def tensor_bytes(problem: Convolution) -> int:
    """Return the memory that the input, the weights and the output take together."""
    conv = Conv(problem)
    return int(conv.e * (conv.x + conv.w + conv.y))


def workspace_bytes(solver: str, problem: Convolution) -> int | None:
    """Return the exact workspace of a solver that can run the problem, or `None` if unknown."""
    row = SOLVERS.get(solver)
    if row is None:
        return None
    if row.workspace is None:
        return 0
    conv = Conv(problem)
    plain = conv.dtype in FLOATS and len(set(conv.form.dtypes)) == 1 and not any(conv.form.casts)
    return row.workspace(conv) if plain else None


def over_workspace(solver: str, problem: Convolution, limit: float) -> str | None:
    """Say why a solver does not surely fit in `limit` bytes. One that is not listed passes."""
    size = workspace_bytes(solver, problem)
    if size is not None:
        return f"needs {size:,} bytes of workspace" if size > limit else None
    if solver not in SOLVERS:
        return None
    p = Conv(problem)
    most = int(SOLVERS[solver].most_copies * buffers(4 * p.x, 4 * p.w, 4 * p.y))
    most += solver.startswith("Gemm") * p.e * p.c * p.f * p.o
    return f"may need up to {most:,} bytes of workspace" if most > limit else None


def algorithm(solver: str, problem: Convolution) -> str | None:
    """Return the algorithm that a find-db names beside the solver, or `None` if unknown."""
    part, method = {F: "Fwd", B: "BwdData", W: "BwdWeights"}[problem.direction], _method(solver)
    return method and f"miopenConvolution{part}Algo{method}"


def is_sure(solver: str) -> bool:
    """Say whether a solver nearly always runs where `why_not` has no objection."""
    return solver in SOLVERS and SOLVERS[solver].sure


def is_naive(solver: str) -> bool:
    """Say whether this is MIOpen's last resort, which runs anything, and slowly."""
    return solver.startswith("ConvDirectNaive")


@lru_cache(maxsize=1024)
def saving(solver: str) -> float:
    """Return how many times fewer multiplications than a direct convolution it may need."""
    return _SAVINGS.get(_method(solver) or "", 1.0)


def directions_of(solver: str) -> list[str]:
    """Return the directions that a solver may serve: all three, unless its name says otherwise."""
    name = solver.lower()
    if name in ("fft", "convocldirectfwd", "convhipdirectfwd"):  # These run backward too.
        return [F, B]
    marks = {"wrw": W, "bwd": B, "fwd": F}
    return next(([direction] for mark, direction in marks.items() if mark in name), [F, B, W])


def _method(solver: str) -> str | None:
    return next((name for mark, name in _ALGORITHMS.items() if re.search(mark, solver)), None)


def _form_objections(
    arch: str, solver: str, row: Solver, conv: Conv, build: Build
) -> Iterator[str]:
    """Yield the objections that do not depend on the problem's sizes."""
    form = conv.form
    if row.never:
        yield row.never
    if form.direction not in row.directions:
        yield f"needs the direction {' or '.join(row.directions)}"
    if row.archs and not re.fullmatch(row.archs, arch):
        yield f"does not run on {arch}"
    if form.spatial_dim not in row.dims:
        yield f"needs a {row.dims[0]}D problem"
    if row.dtypes and conv.dtype not in row.dtypes:
        yield f"needs {' or '.join(row.dtypes)}"
    if (arch, conv.dtype) == ("gfx908", "bf16") and solver.startswith(GTC):
        yield "does not run bf16 on gfx908"
    is_fp16_gradient = conv.dtype == "fp16" and form.direction != F
    if arch == "gfx90a" and is_fp16_gradient and not row.has_fp16_variant:
        yield "does not run fp16 gradients on gfx90a"
    if row.layouts and not (len(set(form.layouts)) == 1 and form.layouts[0] in row.layouts):
        yield f"needs the layout {' or '.join(row.layouts[form.spatial_dim - 2 :: 2])}"
    yield from build_objections(arch, solver, conv, build)


def _may_exceed_memory(row: Solver, conv: Conv, memory_bytes: int) -> bool:
    """Say whether any problem of this one's kind may need more workspace than the GPU has."""
    if row.workspace in (gtc_copies, ck_copies) and not conv.kind & EXTREME_BIT:
        return _USABLE_SHARE * memory_bytes < _ROOM_FOR_ORDINARY_COPIES
    return row.workspace is not None


def _fits_in_memory(solver: str, memory_bytes: int) -> Need:
    usable_bytes = _USABLE_SHARE * memory_bytes

    def fits(conv: Conv) -> bool:
        workspace = workspace_bytes(solver, conv.problem)
        return not workspace or workspace + tensor_bytes(conv.problem) <= usable_bytes

    return Need(f"more workspace than a GPU of {memory_bytes >> 30} GiB can spare", fits)


def _unmet(needs: Sequence[Need], problem: Convolution) -> str | None:
    conv = Conv(problem)
    for need in needs:
        if not need.test(conv):
            return f"needs {need.words}"
    return None
