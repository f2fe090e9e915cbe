"""`prune`: a model chooses the few configurations that Triton times."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from heurcache.cache.model_cache import ModelCache
from heurcache.errors import HeurcacheError
from heurcache.families.table.values import folded
from heurcache.ranking.ranking import unencodable_reasons
from heurcache.triton.guidance import Guidance, check_names, describe_unencodable
from heurcache.triton.launch import (
    Arguments,
    Describe,
    Row,
    WarnOnce,
    check_count,
    log,
    parameters_of,
)


def prune(
    solver: str,
    top_k: int = 3,
    *,
    arch: str | None = None,
    problem: Describe | None = None,
    cache: ModelCache | None = None,
) -> dict[str, Any]:
    """Return a `prune_configs_by` that keeps the first `top_k` picks of `solver`'s model.

    It also keeps the configurations that the model cannot encode. If there is no usable model, or
    the problem is not `in_domain`, it keeps them all. It never keeps one that errata forbid, and
    the launch raises `NothingToRank` if they forbid them all.

    `arch` defaults to the current device's. The problem consists of the kernel's non-tensor
    arguments by name, `dtype`, `dtypes`, and whatever `problem(arguments)` adds.
    """
    check_names(solver, arch)
    check_count("top_k", top_k)
    guidance, warn = Guidance(solver, arch, problem, cache), WarnOnce(solver)

    def keep(configs: Sequence[Any], positional: Arguments, /, **keywords: Any) -> list[Any]:
        arguments = {**positional, **keywords}
        allowed = guidance.allowed(configs, guidance.errata_for(arguments))
        candidates = [parameters_of(config) for config in allowed]
        try:
            ranking = guidance.rank(arguments, candidates)
            model_parameters = guidance.model_parameters()
        except HeurcacheError as error:
            warn(type(error), f"keeping every configuration: {error}")
            return allowed

        unencodable = unencodable_reasons(ranking)
        if unencodable:
            kept = "every configuration" if len(unencodable) == len(allowed) else "some unranked"
            warn("unencodable", f"keeping {kept}: {describe_unencodable(unencodable, candidates)}")
        if not ranking.in_domain:
            log.info("%s: keeping every configuration: %s", solver, "; ".join(ranking.caveats))
            return allowed

        scores = zip(ranking.order, ranking.scores, strict=True)
        ranked = {index: candidates[index] for index, score in scores if score > -math.inf}
        picks = _distinct_first(ranked, model_parameters, warn)[:top_k]
        return [allowed[index] for index in (*picks, *unencodable)] or allowed

    return {"early_config_prune": keep}


def _distinct_first(
    ranked: dict[int, Row], model_parameters: Sequence[str], warn: WarnOnce
) -> list[int]:
    """Reorder the indexes in `ranked` so that candidates which differ to the model come first.

    Candidates that differ only in parameters that the model does not read have equal scores, so one
    such group could fill all the places. The result has the first member of each group, then the
    second member of each, and so on.
    """
    known_names = {name.casefold() for name in model_parameters}
    groups: dict[frozenset[Any], list[int]] = {}
    for index, candidate in ranked.items():
        as_model_reads_it = frozenset(
            (name.casefold(), folded(value))
            for name, value in candidate.items()
            if name.casefold() in known_names
        )
        groups.setdefault(as_model_reads_it, []).append(index)

    settings = {setting for candidate in ranked.values() for setting in candidate.items()}
    value_counts = Counter(name for name, _ in settings)
    varying = sorted(name for name, count in value_counts.items() if count > 1)
    unknown_names = [name for name in varying if name.casefold() not in known_names]
    if unknown_names and len(groups) < len(ranked):
        warn(
            "unknown parameters",
            f"the model never saw {', '.join(unknown_names)}, so the value listed first is kept. "
            "Train again to tune it.",
        )

    position_in_group = {
        index: position for group in groups.values() for position, index in enumerate(sorted(group))
    }
    return sorted(position_in_group, key=position_in_group.__getitem__)
