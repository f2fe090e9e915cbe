"""Which solvers a MIOpen has, by its version and by how its device is set up.

We have run only MIOpen 3.4.0, and we have databases from 3.5.0 and 3.5.2. What we know of 3.6 was
read from MIOpen's source. If the source does not tell which release brought a change, we assume
that it came in 3.6.0.
"""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from heurcache.families.conv.solvers.needs import Need
from heurcache.families.conv.solvers.rows.gemm import GEMM_WORKSPACE_CAP
from heurcache.families.conv.solvers.shape import Conv

Version = tuple[int, ...]

# The newest MIOpen whose records the shipped models learnt from.
NEWEST_MEASURED: Version = (3, 5, 2)


class Build(NamedTuple):
    """What is known about the MIOpen that will run a problem, and about its GPU."""

    # Without a version, a solver is ruled out only if no version from 3.4 on can run the problem.
    version: Version | None = None
    # Whether the GPU runs with XNACK (retries after page faults), which assembly kernels refuse.
    xnack: bool = False
    memory_bytes: int | None = None
    # Pairs of a solver and one of our objections to it. This build has timed the solver on a
    # problem to which the objection applies, so the objection does not hold for this build.
    disproved: frozenset[tuple[str, str]] = frozenset()


ANY_BUILD = Build()


class _Addition(NamedTuple):
    """Support that MIOpen gained in one version.

    Before `version`, the `solvers` did not run on the `archs` for the problems that `applies`
    accepts. Both `solvers` and `archs` are regular expressions.
    """

    solvers: str
    version: Version
    archs: str = ".*"
    applies: Callable[[Conv], bool] = lambda _: True


_RAGE = ".*ConvWinoRageRxS.*"
_ADDITIONS = (
    _Addition(_RAGE, (3, 5, 0)),
    _Addition(_RAGE, (3, 6, 0), archs="gfx950"),
    _Addition(_RAGE, (3, 6, 0), applies=lambda conv: conv.dtype != "fp16"),
    _Addition("ConvWinoFuryRxS.*", (3, 5, 0), archs="gfx12.."),
    _Addition("ConvHipImplicitGemm(3D)?Group.*", (3, 5, 0), archs="gfx1[12].."),
    _Addition("Transposed.*|ConvDepthwise.*|ConvHipDirect.*|ConvHipBwdWrW53", (3, 6, 0)),
    _Addition("ConvHipConv", (3, 6, 3)),
)
_REMOVED_IN_3_6 = "ConvOcl.*|ConvMlir.*|ConvHipImplicitGemm(Fwd|Bwd)Xdlops"
_WRITTEN_IN_ASSEMBLY = "ConvAsm.*|.*Wino.*"
_GEMM_WITH_WORKSPACE = ("GemmFwdRest", "GemmBwdRest", "GemmWrwUniversal")

# From 3.5 on, MIOpen rejects these solvers' configurations unless they end in a split-K factor,
# such as `+1`.
_SPLIT_K_FROM_3_5 = ("ConvHipImplicitGemmGroupBwdXdlops", "ConvHipImplicitGemm3DGroupWrwXdlops")


def version_in(database_name: str) -> Version | None:
    """Return the version of MIOpen that a user database's name states."""
    stated = re.search(r"\.HIP\.([0-9]{1,4})_([0-9]{1,4})_([0-9]{1,4})", database_name)
    return tuple(map(int, stated.groups())) if stated else None


def build_objections(arch: str, solver: str, conv: Conv, build: Build) -> Iterator[str]:
    """Yield each reason why this build runs the solver on no problem of this form."""
    if build.xnack and re.fullmatch(_WRITTEN_IN_ASSEMBLY, solver):
        yield "does not run with xnack"
    if build.version is None:
        return
    if build.version >= (3, 6) and re.fullmatch(_REMOVED_IN_3_6, solver):
        yield "was removed in MIOpen 3.6"
    if conv.dtype != "fp16" and arch != "gfx942" and re.fullmatch(_RAGE, solver):
        yield f"is known to run only fp16 on {arch}"
    for addition in _additions_of(arch, solver):
        if build.version < addition.version and addition.applies(conv):
            yield f"needs MIOpen {'.'.join(map(str, addition.version))} or later"


def build_needs(solver: str, build: Build) -> tuple[Need, ...]:
    """Return the solver's needs that this build has, but that not every build has."""
    is_capped = build.version is not None and build.version < (3, 5)
    return (GEMM_WORKSPACE_CAP,) if is_capped and solver in _GEMM_WITH_WORKSPACE else ()


def spell_configuration(solver: str, configuration: str, version: Version) -> str | None:
    """Return a configuration as this version spells it, or `None` if the version lacks it."""
    if solver not in _SPLIT_K_FROM_3_5:
        return configuration
    kernel, _, split_k = configuration.partition("+")
    if version >= (3, 5):
        return f"{kernel}+{split_k or 1}"
    return kernel if split_k in ("", "1") else None


@lru_cache(maxsize=1024)
def _additions_of(arch: str, solver: str) -> list[_Addition]:
    return [
        addition
        for addition in _ADDITIONS
        if re.fullmatch(addition.solvers, solver) and re.fullmatch(addition.archs, arch)
    ]
