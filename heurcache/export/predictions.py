"""Predicted rows. A model of a user's few files answers only where it knows better than ours."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

from heurcache.cache.model_cache import ModelCache
from heurcache.cache.settings import SHIPPED
from heurcache.cache.view import CacheView
from heurcache.errors import InvalidInput
from heurcache.families.serving.layer import Layer
from heurcache.ranking.ranker import Ranker
from heurcache.ranking.ranking import Ranking


class Predictions(NamedTuple):
    """The pick for each token count, the caveats, and the counts that were handed over."""

    rows: dict[int, dict[str, Any]]
    caveats: list[str]
    by_shipped_model: list[int]


def predict(
    ranker: Ranker, layers: Mapping[int, Layer], is_far: Callable[[int], bool]
) -> Predictions:
    """Pick a row for each layer. Raises `InvalidInput` if no configuration can run one.

    `is_far` says whether a token count's layer is far from the user's own files. If it is also
    outside the domain of the ranker's model, the shipped model answers, under the same errata. So
    it does where the ranker's model knows no configuration that can run.
    """
    rankings: dict[int, Ranking] = {}
    for m, result in zip(layers, ranker.rank_each(layers.values()), strict=True):
        if isinstance(result, Ranking) and (result.in_domain or not is_far(m)):
            rankings[m] = result
    handed_over = [m for m in layers if m not in rankings]
    if handed_over:
        shipped = CacheView(_shipped_models(), str(ranker.device.arch)).ranker(ranker.model.solver)
        with_errata = Ranker(shipped.model, shipped.device, ranker.errata)
        others = with_errata.rank_many([layers[m] for m in handed_over])
        rankings.update(zip(handed_over, others, strict=True))
        if shipped.model.digest == ranker.model.digest:
            handed_over = []
    for m, ranking in rankings.items():
        if ranking.reasons[0] is not None:
            raise InvalidInput(f"nothing is left to pick for {m} tokens: {ranking.reasons[0]}")
    caveats = dict.fromkeys(caveat for ranking in rankings.values() for caveat in ranking.caveats)
    return Predictions(
        {m: dict(ranking.best) for m, ranking in rankings.items()},
        [f"{caveat[0].upper()}{caveat[1:]}." for caveat in caveats],
        handed_over,
    )


@cache
def _shipped_models() -> ModelCache:
    return ModelCache([SHIPPED])
