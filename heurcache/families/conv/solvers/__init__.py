"""Where each of MIOpen's convolution solvers can run, and the workspace that it needs.

A solver that `SOLVERS` does not list is never ruled out.
"""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

from heurcache.families.conv.convolution import Convolution, form_of
from heurcache.families.conv.solvers.letters import B, Conv, F, W
from heurcache.families.conv.solvers.needs import Need
from heurcache.families.conv.solvers.table import FLOATS, GTC, SOLVERS
from heurcache.families.conv.solvers.workspaces import buffers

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


def why_not(arch: str, solver: str, problem: Convolution) -> str | None:
    """Say why a solver cannot run a problem on an arch such as `gfx942`, if a rule says so."""
    found = screen(arch, solver, problem)
    return found(problem) if callable(found) else found


def screen(arch: str, solver: str, problem: Convolution) -> str | _Test | None:
    """Answer `why_not` for all problems of this one's kind, or return the test that each needs."""
    row = SOLVERS.get(solver)
    if row is None:
        return None
    conv, form = Conv(problem), form_of(problem)
    if form.direction not in row.directions:
        return f"needs the direction {' or '.join(row.directions)}"
    if row.archs and not re.fullmatch(row.archs, arch):
        return f"does not run on {arch}"
    if form.spatial_dim not in row.dims:
        return f"needs a {row.dims[0]}D problem"
    if row.dtypes and conv.dtype not in row.dtypes:
        return f"needs {' or '.join(row.dtypes)}"
    if (arch, conv.dtype) == ("gfx908", "bf16") and solver.startswith(GTC):
        return "does not run bf16 on gfx908"
    if row.layouts and not (len(set(form.layouts)) == 1 and form.layouts[0] in row.layouts):
        return f"needs the layout {' or '.join(row.layouts[form.spatial_dim - 2 :: 2])}"
    still_open = [need for need in row.needs if not need.settled(conv)]
    broken = _unmet([need for need in row.needs if need not in still_open], problem)
    return broken or (partial(_unmet, still_open) if still_open else None)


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
    if name in ("fft", "convocldirectfwd"):  # The second runs backward too, despite its name.
        return [F, B]
    marks = {"wrw": W, "bwd": B, "fwd": F}
    return next(([direction] for mark, direction in marks.items() if mark in name), [F, B, W])


def _method(solver: str) -> str | None:
    return next((name for mark, name in _ALGORITHMS.items() if re.search(mark, solver)), None)


def _unmet(needs: Sequence[Need], problem: Convolution) -> str | None:
    conv = Conv(problem)
    for need in needs:
        if not need.test(conv):
            return f"needs {need.words}"
    return None
