"""Starting from another model: its rankings are learnt as those of a related device.

That needs nothing of the model but its answers, so its sizes and its recipes' details may differ.
"""

import contextlib
import math
import random
from collections.abc import Sequence
from typing import Any

from heurcache.errors import InvalidInput, InvalidProblem
from heurcache.evaluation.judging import rank_each
from heurcache.families.base import Family, Record
from heurcache.model.model import Model, network_of
from heurcache.ranking.ranker import Ranker

_PROBLEMS = 1000
_LONGEST_LIST = 256
_MOST_PAIRS = 1_000_000
_SCORE_FOR_A_FACTOR_E = 30.0  # Where the model has no times. Only their ratios are learnt.


def rehearsal(start: Model, family: Family, own: Sequence[Record], seed: int) -> list[Record]:
    """Rank some of the new problems, and others from all over the model's own domain."""
    network, choices = network_of(start), random.Random(seed)
    if not start.candidates:
        raise InvalidInput(f"{start.path.name} holds no configurations to start from")
    ours = set(family.features(own[0].problem))
    if ours != set(network.input.columns):
        raise InvalidInput(
            f"cannot start from {start.path}: it reads {', '.join(network.input.columns)}, "
            f"not {', '.join(sorted(ours))}"
        )
    count = min(_PROBLEMS, _MOST_PAIRS // len(start.candidates))
    problems = [record.problem for record in choices.sample(own, min(len(own), count // 4))]
    for _ in range(count - len(problems)):
        region = choices.choice(network.metadata.domain or [{}])
        facts = family.facts(choices.choice(own).problem).items()
        with contextlib.suppress(InvalidProblem):
            problems.append(
                family.accept({k: _within(region.get(k), v, choices) for k, v in facts})
            )
    records = []
    for problem, ranking in zip(problems, rank_each(Ranker(start), problems), strict=True):
        if ranking is not None:
            scores = ranking.scores[:_LONGEST_LIST]
            gaps = [math.exp(min((scores[0] - one) / _SCORE_FOR_A_FACTOR_E, 50)) for one in scores]
            # Its scores are surer than its times, so the times are dealt out in their order.
            times = sorted(filter(None, ranking.times_ms or gaps))[: len(scores)]
            records.append(Record(problem, tuple(ranking.names[: len(times)]), tuple(times)))
    return records


def _within(condition: Any, usual: Any, choices: random.Random) -> Any:
    """Draw a value that meets a domain's condition. Whole numbers are mostly round."""
    if isinstance(condition, list) and condition:
        value = choices.choice(condition)
        return None if value == "None" else value
    if not isinstance(condition, dict) or condition.keys() != {"min", "max"}:
        return usual
    low, high = condition["min"], condition["max"]
    value = math.sinh(choices.uniform(math.asinh(low), math.asinh(high)))
    if not isinstance(low, int) or not isinstance(high, int):
        return value
    step = 1 << max(0, round(value).bit_length() - choices.choice((1, 2, 3, 64)))
    return min(max(round(value / step) * step, low), high)
