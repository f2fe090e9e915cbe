"""The calls that the scenarios make on a cache, and their answers in a comparable form."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from typing import Any, NamedTuple

import numpy as np

from heurcache.cache.model_cache import ModelCache
from heurcache.cache.view import CacheView
from heurcache.errors import HeurcacheError
from heurcache.families.conv.form import DIRECTIONS
from heurcache.families.conv.problem import ConvProblem
from heurcache.model.model import Model
from heurcache.ranking.ranking import Ranking
from heurcache.stress.targets import Target

_MAX_PROBLEMS = 6
_MAX_CANDIDATES = 8


class Encoded(NamedTuple):
    """The outputs of a model's two encoders."""

    model: Model
    problem: Any
    configs: Any


class Question(NamedTuple):
    """A call on one model. `ask` makes exactly one request of a cache, and `kind` names the call.

    `number` is the question's position among those for its target.
    """

    target: Target
    kind: str
    number: int
    ask: Callable[[ModelCache], Any]

    def __str__(self) -> str:
        return f"{self.kind} on {self.target}"


def encode(model: Model, value: float = 1.0, rows: int = 16) -> Encoded:
    """Encode an input whose parameters all equal `value`, and `rows` candidates of all zeros."""
    return Encoded(
        model,
        model.encode_input(dict.fromkeys(model.input_params, value)),
        model.encode_configs(np.zeros((rows, model.config_width), np.float32)),
    )


def answer_of(result: Any) -> tuple[str, object]:
    """Return the digest of the model that gave `result`, and a value to compare exactly."""
    if isinstance(result, Encoded):
        return result.model.digest, (result.problem.tobytes(), result.configs.tobytes())
    rankings: list[Ranking] = result if isinstance(result, list) else [result]
    digests = " and ".join(sorted({ranking.model for ranking in rankings}))
    return digests, [
        (ranking.best, ranking.order, ranking.scores, ranking.times_ms) for ranking in rankings
    ]


def questions_for(target: Target, reference_cache: ModelCache, random: Random) -> list[Question]:
    """Return questions that suit the target. Each has been tried on `reference_cache`."""
    arch, solver = target.arch, target.solver
    ranker = CacheView(reference_cache, arch).ranker(solver)
    model, stored_checks = ranker.model, ranker.network.metadata.checks
    questions: list[Question] = []

    def ask_encode(size: int, cache: ModelCache) -> Encoded:
        return encode(cache.get_model(arch, solver), value=size, rows=size)

    def ask_rank(problem: Any, candidates: Any, cache: ModelCache) -> Ranking:
        return cache.rank(arch, problem, solver, candidates)

    def ask_rank_many(problems: list[Any], cache: ModelCache) -> list[Ranking]:
        return list(cache.rank_many(arch, problems, solver))

    def add_if_answered(kind: str, ask: Callable[[ModelCache], Any]) -> bool:
        try:
            ask(reference_cache)
        except HeurcacheError:
            return False
        questions.append(Question(target, kind, len(questions), ask))
        return True

    encode(model)  # If this raises, the model is at fault and no cache can be tested with it.
    for size in (1, 2, 3):
        add_if_answered("encode", partial(ask_encode, size))

    problems = []
    stored_problems = (check.get("problem") for check in stored_checks)
    for problem in itertools.chain(_random_convolutions(random), stored_problems):
        if add_if_answered("rank", partial(ask_rank, problem, None)):
            problems.append(problem)
            if len(problems) == _MAX_PROBLEMS:
                break

    for start in range(min(2, len(problems))):
        add_if_answered("rank_many", partial(ask_rank_many, problems[start:]))

    sample = random.sample(model.candidates, min(_MAX_CANDIDATES, len(model.candidates)))
    cases: list[tuple[Any, Any]] = [(problem, sample) for problem in problems[:2]]
    for check in stored_checks[:_MAX_PROBLEMS]:
        cases.append((check.get("problem"), check.get("candidates")))
    for problem, candidates in cases:
        add_if_answered("rank with candidates", partial(ask_rank, problem, candidates))
    return questions


def _random_convolutions(random: Random) -> Iterator[ConvProblem]:
    """Yield a problem of random size for each direction, dtype, layout and filter size."""
    forms = list(itertools.product(DIRECTIONS, ("fp32", "fp16", "bf16"), ("NCHW", "NHWC"), (1, 3)))
    random.shuffle(forms)
    for direction, dtype, layout, filter_size in forms:
        batch, channels, filters, side = (2 ** random.randint(3, 7) for _ in range(4))
        input_shape = (batch, channels, side, side)
        weight_shape = (filters, channels, filter_size, filter_size)
        yield ConvProblem(
            input_shape, weight_shape, dtype=dtype, layout=layout, direction=direction
        )
