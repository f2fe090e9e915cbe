"""`prune`: a model chooses the few configurations that Triton times."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from heurcache.cache.model_cache import ModelCache, default_cache
from heurcache.devices.names import parse_arch
from heurcache.errors import HeurcacheError
from heurcache.families.table.values import folded
from heurcache.model.model import network_of
from heurcache.model.package import check_solver_name
from heurcache.ranking.ranking import Ranking, unencodable_reasons
from heurcache.triton.launch import (
    Arguments,
    Describe,
    Row,
    Warnings,
    check_count,
    current_arch,
    log,
    problem_of,
    values_of,
)


class Adviser(NamedTuple):
    """Where to find a kernel's model, and how to put a launch to it."""

    solver: str
    arch: str | None
    problem: Describe | None
    cache: ModelCache | None

    def check(self) -> None:
        check_solver_name(self.solver)
        if self.arch is not None:
            parse_arch(self.arch)

    def rank(self, arguments: Arguments, candidates: list[Row]) -> tuple[Ranking, Sequence[str]]:
        """Return the ranking, and the parameters that the model reads."""
        cache, arch = self.cache or default_cache(), self.arch or current_arch()
        problem = problem_of(arguments, arguments, self.problem)
        ranking = cache.rank(arch, problem, self.solver, candidates)
        return ranking, network_of(cache.get_model(arch, self.solver)).config.columns


def prune(
    solver: str,
    top_k: int = 3,
    *,
    arch: str | None = None,
    problem: Describe | None = None,
    cache: ModelCache | None = None,
) -> dict[str, Any]:
    """Return a `prune_configs_by` that keeps the first `top_k` that differ to `solver`'s model.

    It keeps every configuration where there is no usable model or the problem is not `in_domain`,
    and any that the model cannot encode. `arch` defaults to the current device's. The problem is
    the kernel's arguments by name, `dtype`, `dtypes`, and whatever `problem(arguments)` adds.
    """
    adviser, warn = Adviser(solver, arch, problem, cache), Warnings(solver)
    adviser.check()
    check_count("top_k", top_k)

    def keep(configs: Sequence[Any], named: Arguments, /, **keywords: Any) -> list[Any]:
        candidates = list(map(values_of, configs))
        try:
            ranking, known = adviser.rank({**named, **keywords}, candidates)
        except HeurcacheError as error:
            warn(type(error), f"keeping every configuration: {error}")
            return list(configs)
        if unknown := unencodable_reasons(ranking):
            share = "every configuration" if len(unknown) == len(configs) else "some unranked"
            warn("unencodable", f"keeping {share}: {why_unencodable(unknown, candidates)}")
        if not ranking.in_domain:
            log.info("%s: keeping every configuration: %s", solver, "; ".join(ranking.caveats))
            return list(configs)
        scored = zip(ranking.order, ranking.scores, strict=True)
        ranked = {index: candidates[index] for index, score in scored if score > -math.inf}
        first = _different_first(ranked, known, warn)[:top_k]
        return [configs[index] for index in (*first, *unknown)] or list(configs)

    return {"early_config_prune": keep}


def why_unencodable(unknown: dict[int, str], candidates: Sequence[Row]) -> str:
    index, why = next(iter(unknown.items()))
    return f"{candidates[index]} {why}"


def _different_first(ranked: dict[int, Row], known: Sequence[str], warn: Warnings) -> list[int]:
    """Order the indexes so that twins, which differ only in what the model never saw, wait."""
    read = {name.casefold() for name in known}
    twins: dict[frozenset[Any], list[int]] = {}
    for index, candidate in ranked.items():
        seen = ((n.casefold(), folded(v)) for n, v in candidate.items() if n.casefold() in read)
        twins.setdefault(frozenset(seen), []).append(index)
    values = Counter(name for name, _ in {item for one in ranked.values() for item in one.items()})
    unseen = sorted(n for n, count in values.items() if count > 1 and n.casefold() not in read)
    if unseen and len(twins) < len(ranked):
        what = f"the model never saw {', '.join(unseen)}"
        warn("unseen", f"{what}, so the value listed first is kept. Train again to tune it.")
    turns = {index: turn for group in twins.values() for turn, index in enumerate(sorted(group))}
    return sorted(turns, key=turns.__getitem__)
