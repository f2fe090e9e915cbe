"""Starting from another model, whose rankings are learnt as if a related device had timed them.

That needs nothing of the model but its answers, so its sizes and its recipes' details may differ.
"""

import contextlib
import math
import random
from collections.abc import Sequence
from typing import Any

from heurcache.errors import InvalidInput, InvalidProblem
from heurcache.families.base import Family, Problem, Record
from heurcache.model.network import Network
from heurcache.ranking.ranker import Ranker
from heurcache.ranking.ranking import Ranking

_MAX_PROBLEMS = 1000
_MAX_PAIRS = 1_000_000
_MAX_LIST_LENGTH = 256
# A model without times gets made-up ones, with a factor of e for this much score. Only their
# ratios are learnt.
_SCORE_A_LOG_TIME = 30.0
_MAX_LOG_TIME = 50
# A drawn whole number keeps one of these counts of leading bits, so that most draws are round.
_SIGNIFICANT_BITS = (1, 2, 3, 64)


def records_from_model(
    start: Ranker, family: Family, own: Sequence[Record], seed: int
) -> list[Record]:
    """Return the model's rankings of some of the new problems, and of others in its domain."""
    network = start.network
    if not network.catalog.names:
        raise InvalidInput(f"{network.file_name} holds no configurations to start from")
    own_columns = set(family.features(own[0].problem))
    if own_columns != set(network.input.columns):
        raise InvalidInput(
            f"cannot start from {network.path}: it reads {', '.join(network.input.columns)}, "
            f"not {', '.join(sorted(own_columns))}"
        )
    count = min(_MAX_PROBLEMS, _MAX_PAIRS // len(network.catalog.names))
    problems = _draw_problems(network, family, own, count, random.Random(seed))
    rankings = zip(problems, start.rank_each(problems), strict=True)
    return [
        _as_record(problem, ranking)
        for problem, ranking in rankings
        if isinstance(ranking, Ranking)
    ]


def _draw_problems(
    network: Network, family: Family, own: Sequence[Record], count: int, rng: random.Random
) -> list[Problem]:
    """Draw up to a quarter from the new problems, and the rest from the model's whole domain."""
    problems = [record.problem for record in rng.sample(own, min(len(own), count // 4))]
    for _ in range(count - len(problems)):
        region = rng.choice(network.metadata.domain or [{}])
        template = family.facts(rng.choice(own).problem)
        drawn = {
            name: _draw_value(region.get(name), value, rng) for name, value in template.items()
        }
        with contextlib.suppress(InvalidProblem):
            problems.append(family.accept(drawn))
    return problems


def _draw_value(condition: Any, default: Any, rng: random.Random) -> Any:
    """Draw a value that meets a domain's condition, if that is a list of values or a range."""
    if isinstance(condition, list) and condition:
        value = rng.choice(condition)
        return None if value == "None" else value
    if not isinstance(condition, dict) or condition.keys() != {"min", "max"}:
        return default
    low, high = condition["min"], condition["max"]
    # This is uniform in the logarithm, but is also defined at and below 0.
    value = math.sinh(rng.uniform(math.asinh(low), math.asinh(high)))
    if not isinstance(low, int) or not isinstance(high, int):
        return value
    step = 1 << max(0, round(value).bit_length() - rng.choice(_SIGNIFICANT_BITS))
    return min(max(round(value / step) * step, low), high)


def _as_record(problem: Problem, ranking: Ranking) -> Record:
    scores = ranking.scores[:_MAX_LIST_LENGTH]
    times = ranking.times_ms or [
        math.exp(min((scores[0] - score) / _SCORE_A_LOG_TIME, _MAX_LOG_TIME)) for score in scores
    ]
    # A model's scores are surer than its times, so the times are dealt out in the scores' order.
    sorted_times = sorted(time for time in times if time)[: len(scores)]
    return Record(problem, tuple(ranking.names[: len(sorted_times)]), tuple(sorted_times))
