"""The solvers that a build has and the model cannot score, and how fast they may be.

Find would time such a rival, and a record keeps Find from running. So a pick is safe only if each
rival is expected to be clearly slower.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from heurcache.cache.model_cache import ModelCache
from heurcache.errors import ModelNotFound, NothingToRank
from heurcache.families.conv import solvers
from heurcache.families.conv.problem import ConvProblem
from heurcache.families.conv.solvers.table import PORTED_FROM, TRANSPOSED
from heurcache.miopen.measurements import Measurements
from heurcache.model.model import Model
from heurcache.ranking.explanation import Row
from heurcache.ranking.ranking import rows_of
from heurcache.workload.calls import with_changes

# Only gfx942's model has learnt Composable Kernel (CK) in every direction. These archs are related
# closely enough for it to tell how CK compares with their other solvers.
_RELATED_ARCH = "gfx942"
_ARCHS_LIKE_IT = ("gfx908", "gfx90a", "gfx950")

_CK = "ConvHipImplicitGemm"
_CK_FORWARD = {f"{_CK}GroupFwdXdlops", f"{_CK}3DGroupFwdXdlops"}


class Rival(NamedTuple):
    """`time_ms` is an estimate, and `None` where nothing tells how fast the solver is."""

    solver: str
    time_ms: float | None


class RivalFinder:
    """Finds the rivals of one model's picks, on one build. Threads may share it.

    A model gives an estimate only for a problem in its domain, unless `out_of_domain` is set.
    `distrusted_solvers` are known to the model by name, but count as rivals all the same.
    `absent_solvers` are no rivals, since `adapt` found that the build never lists them.
    """

    def __init__(
        self,
        arch: str,
        model: Model,
        measurements: Measurements,
        cache: ModelCache,
        *,
        out_of_domain: bool = False,
        absent_solvers: Collection[str] = (),
    ) -> None:
        self._absent_solvers = absent_solvers
        self._arch, self._model_arch = arch, model.arch
        self._measurements, self._cache = measurements, cache
        self._out_of_domain = out_of_domain
        # A model that has seen no forward CK solver learnt from a MIOpen that hardly ran CK. A few
        # stray records of the other CK solvers have not taught it where those win.
        known = set(filter(_is_ck, map(str, model.candidates)))
        is_unfamiliar = arch in _ARCHS_LIKE_IT and known.isdisjoint(_CK_FORWARD)
        self.distrusted_solvers = known if is_unfamiliar else set()

    def rivals(self, problem: ConvProblem, scored: Sequence[Row], ignored: set[str]) -> list[Rival]:
        """Return the solvers that may run the problem, besides those `scored` or `ignored`."""
        measurements = self._measurements
        passed_over = ignored | {row.name for row in scored}
        return [
            Rival(solver, self.estimate_ms(solver, problem, scored))
            for solver in measurements.possible_solvers(problem)
            if solver not in passed_over
            and not solvers.is_naive(solver)
            and measurements.can_run(solver, problem)
            and not measurements.always_lost(solver, problem)
            and (solver not in self._absent_solvers or measurements.has_timed(solver))
        ]

    def estimate_ms(self, rival: str, problem: ConvProblem, scored: Sequence[Row]) -> float | None:
        """Return the rival's time on the scale of the `scored` rows, if any model can tell."""
        if rival in PORTED_FROM:
            return self._predicted_ms(self._model_arch, problem).get(PORTED_FROM[rival])
        if rival.startswith(TRANSPOSED):  # It takes at least as long as the solver that it wraps.
            times_ms = self._predicted_ms(self._model_arch, with_changes(problem, layout="NCHW"))
            return times_ms.get(rival.removeprefix(TRANSPOSED))
        if _is_ck(rival) and self._arch in _ARCHS_LIKE_IT:
            # Take the best solver that both GPUs have, and assume the same ratio to it on each.
            related_ms = self._predicted_ms(_RELATED_ARCH, problem)
            for row in scored:
                if row.time_ms and row.name in related_ms and rival in related_ms:
                    return row.time_ms * related_ms[rival] / related_ms[row.name]
        return None

    def _predicted_ms(self, arch: str, problem: ConvProblem) -> Mapping[str, float]:
        """Return an arch's predicted times by solver; none if its model cannot vouch for them."""
        try:
            ranking = self._cache.rank(arch, problem)
        except (ModelNotFound, NothingToRank):
            return {}
        rows = rows_of(ranking) if ranking.in_domain or self._out_of_domain else []
        return {row.name: row.time_ms for row in rows if row.time_ms}


def may_be_newer_than_databases(arch: str, solver: str) -> bool:
    """Say whether a build may have the solver although its system database never lists it.

    The databases of the MI100 and MI200 were measured before MIOpen ran CK on those GPUs.
    """
    return arch in ("gfx908", "gfx90a") and _is_ck(solver)


def _is_ck(solver: str) -> bool:
    return solver.startswith(_CK) and (
        "Group" in solver or solver in (f"{_CK}FwdXdlops", f"{_CK}BwdXdlops")
    )
