"""A `Search` as a strategy for Kernel Tuner."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.ranking.ranking import Ranking
from heurcache.search.priors import Prior
from heurcache.search.search import Search

_DEFAULT_BUDGET = 100
_OPTIONS = {"max_fevals", "time_limit", "x0", "searchspace_construction_options"}

_Results = Sequence[Mapping[str, Any]]


class KernelTunerStrategy:
    """For `tune_kernel(strategy=...)`. It keeps nothing from one call to the next.

    Each item of `prior` is a `Ranking` of the configurations, or the results that `tune_kernel`
    returned on another device or problem. It stops at the `max_fevals` or `time_limit` of
    `strategy_options`, or with neither after 100 timings.
    """

    def __init__(self, prior: Iterable[Ranking | _Results] = (), seed: int = 0) -> None:
        self._priors, self._seed = list(prior), seed

    def tune(self, searchspace: Any, runner: Any, tuning_options: Any) -> list[dict[str, Any]]:
        from kernel_tuner.strategies.common import CostFunc
        from kernel_tuner.util import StopCriterionReached

        options, objective = tuning_options.strategy_options, _Objective(tuning_options)
        if unknown := options.keys() - _OPTIONS:
            raise InvalidInput(f"strategy_options has {sorted(unknown)}, not {sorted(_OPTIONS)}")
        names = list(searchspace.tune_params)
        candidates = [dict(zip(names, values, strict=True)) for values in searchspace.list]
        priors = [
            one if isinstance(one, Ranking) else objective.times(one, names, searchspace.list)
            for one in self._priors
        ]
        search = Search(candidates, priors, self._seed)
        first = dict(zip(names, options["x0"], strict=True)) if "x0" in options else None
        is_bounded = options.get("max_fevals") or options.get("time_limit")
        measure = CostFunc(searchspace, tuning_options, runner, snap=False)
        with suppress(StopCriterionReached):
            for _ in range(len(candidates) if is_bounded else _DEFAULT_BUDGET):
                if (candidate := first or search.ask()) is None:
                    break
                first, count = None, len(measure.results)
                measure(tuple(candidate.values()))
                results = measure.results[count:]
                search.tell(candidate, objective.time(results[0]) if results else None)
        return list(measure.results)


class _Objective:
    """What is tuned for, as a time: a rate such as GFLOP/s is inverted."""

    def __init__(self, options: Any) -> None:
        names, is_rate = options.objective, options.objective_higher_is_better
        if isinstance(names, str):  # As before Kernel Tuner had several.
            names, is_rate = [names], [is_rate]
        if len(names) != 1:
            raise InvalidInput(f"a search has one objective, not {brief(names)}")
        self._name, self._is_rate = names[0], is_rate[0]

    def time(self, result: Mapping[str, Any]) -> float:
        value = result.get(self._name)
        if "__error__" in result or isinstance(value, str) or (self._is_rate and value == 0):
            return math.inf
        if not isinstance(value, Real) or not float(value) > 0:
            raise InvalidInput(f"{self._name} must be above zero, not {brief(value)}")
        return 1 / float(value) if self._is_rate else float(value)

    def times(self, results: _Results, names: list[str], listed: list[tuple[Any, ...]]) -> Prior:
        if not isinstance(results, Sequence) or not all(isinstance(r, Mapping) for r in results):
            raise InvalidInput(f"a prior is a Ranking or a list of results, not {brief(results)}")
        known = {tuple(map(one.get, names)): self.time(one) for one in results}
        if known and known.keys().isdisjoint(listed):
            raise InvalidInput(f"a prior has none of this space's configurations of {names}")
        return [known.get(values) for values in listed]
