"""`KernelTunerStrategy`, which lets Kernel Tuner use a `Search` as its strategy."""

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

_DEFAULT_MAX_TIMINGS = 100
_KNOWN_OPTIONS = {"max_fevals", "time_limit", "x0", "searchspace_construction_options"}

# What `tune_kernel` returns. Each result has a configuration's parameters and its measurements.
_Results = Sequence[Mapping[str, Any]]


class KernelTunerStrategy:
    """A strategy for `tune_kernel(strategy=...)`. It keeps nothing from one call to the next.

    Each item of `prior` is a `Ranking` of the configurations, or the results that `tune_kernel`
    returned on another device or problem. The strategy stops at the `max_fevals` or `time_limit`
    of `strategy_options`. If neither is given, it stops after 100 timings.
    """

    def __init__(self, prior: Iterable[Ranking | _Results] = (), seed: int = 0) -> None:
        self._priors = list(prior)
        self._seed = seed

    def tune(self, searchspace: Any, runner: Any, tuning_options: Any) -> list[dict[str, Any]]:
        """Run the search and return all its results. Kernel Tuner calls this."""
        from kernel_tuner.strategies.common import CostFunc
        from kernel_tuner.util import StopCriterionReached

        options = tuning_options.strategy_options
        if unknown := options.keys() - _KNOWN_OPTIONS:
            raise InvalidInput(
                f"strategy_options has {sorted(unknown)}, not {sorted(_KNOWN_OPTIONS)}"
            )
        objective = _Objective(tuning_options)
        names = list(searchspace.tune_params)
        candidates = [dict(zip(names, values, strict=True)) for values in searchspace.list]
        priors = [_as_prior(prior, searchspace, objective) for prior in self._priors]
        search = Search(candidates, priors, self._seed)

        # `cost` times a configuration, and raises once one of Kernel Tuner's limits is reached.
        cost = CostFunc(searchspace, tuning_options, runner, snap=False)
        has_limit = options.get("max_fevals") or options.get("time_limit")
        with suppress(StopCriterionReached):
            for turn in range(len(candidates) if has_limit else _DEFAULT_MAX_TIMINGS):
                if turn == 0 and "x0" in options:
                    candidate = dict(zip(names, options["x0"], strict=True))
                elif (asked := search.ask()) is not None:
                    candidate = asked
                else:
                    break
                earlier_count = len(cost.results)
                cost(tuple(candidate.values()))
                new_results = cost.results[earlier_count:]
                search.tell(candidate, objective.time_of(new_results[0]) if new_results else None)
        return list(cost.results)


class _Objective:
    """Reads the tuned quantity from a result as a time. A rate, such as GFLOP/s, is inverted."""

    def __init__(self, tuning_options: Any) -> None:
        names = tuning_options.objective
        higher_is_better = tuning_options.objective_higher_is_better
        if isinstance(names, str):  # Older versions of Kernel Tuner have only one objective.
            names, higher_is_better = [names], [higher_is_better]
        if len(names) != 1:
            raise InvalidInput(f"a search has one objective, not {brief(names)}")
        self._name = names[0]
        self._is_rate = higher_is_better[0]

    def time_of(self, result: Mapping[str, Any]) -> float:
        """Return a result's time, which is `inf` if its configuration failed."""
        value = result.get(self._name)
        # Older versions of Kernel Tuner put the name of the error in place of the value.
        has_failed = "__error__" in result or isinstance(value, str)
        if has_failed or (self._is_rate and value == 0):
            return math.inf
        if not isinstance(value, Real) or not float(value) > 0:
            raise InvalidInput(f"{self._name} must be above zero, not {brief(value)}")
        return 1 / float(value) if self._is_rate else float(value)


def _as_prior(prior: Ranking | _Results, searchspace: Any, objective: _Objective) -> Prior:
    """Turn earlier results into a time for each configuration. A ranking stays as it is."""
    if isinstance(prior, Ranking):
        return prior
    if not isinstance(prior, Sequence) or not all(isinstance(item, Mapping) for item in prior):
        raise InvalidInput(f"a prior is a Ranking or a list of results, not {brief(prior)}")
    names = list(searchspace.tune_params)
    times = {tuple(map(result.get, names)): objective.time_of(result) for result in prior}
    if times and times.keys().isdisjoint(searchspace.list):
        raise InvalidInput(f"a prior has none of this space's configurations of {names}")
    return [times.get(values) for values in searchspace.list]
