"""`Guidance`: what a kernel's model and the errata say about the configurations for a launch."""

from collections.abc import Sequence
from typing import Any

from heurcache.cache.model_cache import ModelCache, default_cache
from heurcache.cache.view import CacheView, solver_errata
from heurcache.devices.names import Arch, parse_arch
from heurcache.errors import ModelNotFound, NothingToRank
from heurcache.families.table import TABLE
from heurcache.model.errata import Erratum, forbidden
from heurcache.model.package import check_solver_name
from heurcache.ranking.ranking import Ranking
from heurcache.triton.launch import (
    Arguments,
    Describe,
    Row,
    current_arch,
    current_device,
    parameters_of,
    problem_of,
)

_UNKNOWN_ARCH = Arch("unknown")  # Only the errata that are about every arch match it.


def check_names(solver: str | None, arch: str | None) -> None:
    check_solver_name(solver)
    if arch is not None:
        parse_arch(arch)


class Guidance:
    """Consults the model and the errata of one kernel.

    Threads may share it. They can race only to store the same arch for a device.
    """

    def __init__(
        self, solver: str, arch: str | None, describe: Describe | None, cache: ModelCache | None
    ) -> None:
        self.solver = solver
        self.describe = describe
        self._arch = arch
        self._cache = cache
        self._arch_by_device: dict[object, Arch] = {}

    def rank(self, arguments: Arguments, candidates: list[Row]) -> Ranking:
        """Return the model's ranking. Raises a `HeurcacheError` if there is no usable model."""
        problem = problem_of(arguments, arguments, self.describe)
        cache, arch = self._cache or default_cache(), self._arch or current_arch()
        return cache.rank(arch, problem, self.solver, candidates)

    def model_parameters(self) -> Sequence[str]:
        """Return the names of the configuration parameters that the model reads."""
        cache, arch = self._cache or default_cache(), self._arch or current_arch()
        return CacheView(cache, arch).ranker(self.solver).network.config.columns

    def all_errata(self) -> list[Erratum]:
        """Return the errata about this kernel on this device, whatever the problem."""
        return solver_errata(self._cache or default_cache(), self.solver, self._errata_arch)

    def errata_for(self, arguments: Arguments) -> list[Erratum]:
        """Return the errata that apply to a launch. They need no model."""
        errata = self.all_errata()
        if not errata:
            return errata
        problem = problem_of(arguments, arguments, self.describe)
        return [erratum for erratum in errata if erratum.applies(TABLE, problem)]

    def allowed(self, configs: Sequence[Any], errata: Sequence[Erratum]) -> list[Any]:
        """Return the configurations that `errata` allow. Raises `NothingToRank` if none is left."""
        if not errata:
            return list(configs)
        reasons = forbidden(errata, self.solver, [parameters_of(config) for config in configs])
        if configs and len(reasons) == len(configs):
            raise NothingToRank(
                f"{self.solver}: every configuration is forbidden for this launch "
                f"({'; '.join(dict.fromkeys(reasons.values()))}). Add another configuration, or "
                "remove the erratum from its file."
            )
        return [config for index, config in enumerate(configs) if index not in reasons]

    def _errata_arch(self) -> Arch:
        # Every launch comes here while there is an errata file, and naming a GPU is slow.
        device = current_device()
        if device not in self._arch_by_device:
            try:
                self._arch_by_device[device] = parse_arch(self._arch or current_arch())
            except ModelNotFound:
                return _UNKNOWN_ARCH
        return self._arch_by_device[device]


def describe_unencodable(reasons: dict[int, str], candidates: Sequence[Row]) -> str:
    """Name the first candidate that the model cannot encode, and say why."""
    index, reason = next(iter(reasons.items()))
    return f"{candidates[index]} {reason}"
