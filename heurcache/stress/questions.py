"""Calls that suit any model, and their answers in a form that can be compared exactly."""

from collections.abc import Callable, Iterator
from itertools import islice, product
from random import Random
from typing import Any, NamedTuple

import numpy as np

from heurcache.cache.model_cache import ModelCache
from heurcache.errors import HeurcacheError
from heurcache.families.conv.form import DIRECTIONS
from heurcache.families.conv.problem import ConvProblem
from heurcache.model.model import Model, metadata_of
from heurcache.model.ranking import Ranking
from heurcache.stress.plan import Target

_PROBLEMS = 6
_CANDIDATES = 8


class Encoded(NamedTuple):
    model: Model
    problem: Any
    configs: Any


class Question(NamedTuple):
    """`ask` makes exactly one request of a cache. `kind` is the call's name."""

    target: Target
    kind: str
    number: int
    ask: Callable[[ModelCache], Any]

    def __str__(self) -> str:
        return f"{self.kind} on {self.target}"


def encode(model: Model, value: float = 1.0, rows: int = 16) -> Encoded:
    """Encode `value` for every input parameter, and `rows` all-zero candidates."""
    return Encoded(
        model,
        model.encode_input(dict.fromkeys(model.input_params, value)),
        model.encode_configs(np.zeros((rows, model.config_width), np.float32)),
    )


def answer_of(result: Any) -> tuple[str, object]:
    """Return the digest of the model that answered, and all that it said."""
    if isinstance(result, Encoded):
        return result.model.digest, (result.problem.tobytes(), result.configs.tobytes())
    rankings: list[Ranking] = result if isinstance(result, list) else [result]
    digests = " and ".join(sorted({one.model for one in rankings}))
    return digests, [(one.best, one.order, one.scores, one.times_ms) for one in rankings]


def questions_for(target: Target, cache: ModelCache, random: Random) -> list[Question]:
    """Return questions that the target can answer, as tried on a sound `cache`."""
    arch, solver = target.arch, target.solver
    model = cache.get_model(arch, solver)
    questions: list[Question] = []

    def add(kind: str, ask: Callable[..., Any]) -> bool:
        try:
            ask(cache)
        except HeurcacheError:
            return False
        questions.append(Question(target, kind, len(questions), ask))
        return True

    encode(model)  # A model that cannot do this is at fault, and no cache is.
    for number in (1, 2, 3):
        add("encode", lambda c, n=number: encode(c.get_model(arch, solver), n, rows=n))
    served = (
        problem
        for problem in _problems(model, random)
        if add("rank", lambda c, p=problem: c.rank(arch, p, solver))
    )
    problems = list(islice(served, _PROBLEMS))
    for start in range(min(2, len(problems))):
        add("rank_many", lambda c, some=problems[start:]: list(c.rank_many(arch, some, solver)))
    some = random.sample(model.candidates, min(_CANDIDATES, len(model.candidates)))
    stored = [(one.get("problem"), one.get("candidates")) for one in metadata_of(model).checks]
    for problem, given in [*((one, some) for one in problems[:2]), *stored[:_PROBLEMS]]:
        add("rank with candidates", lambda c, p=problem, g=given: c.rank(arch, p, solver, g))
    return questions


def _problems(model: Model, random: Random) -> Iterator[Any]:
    forms = list(product(DIRECTIONS, ("fp32", "fp16", "bf16"), ("NCHW", "NHWC"), (1, 3)))
    random.shuffle(forms)
    for direction, dtype, layout, size in forms:
        batch, channels, filters, side = (2 ** random.randint(3, 7) for _ in range(4))
        shapes = (batch, channels, side, side), (filters, channels, size, size)
        yield ConvProblem(*shapes, dtype=dtype, layout=layout, direction=direction)
    for check in metadata_of(model).checks:
        yield check.get("problem")
