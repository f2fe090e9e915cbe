"""Starting from another model: it picks for variations of the new problems, and is learnt from.

That needs nothing of the model but its answers, so its arch, recipe and sizes do not matter.
"""

from collections.abc import Sequence

import numpy as np

from heurcache.devices.names import Arch
from heurcache.errors import InvalidInput, InvalidProblem
from heurcache.evaluation.judging import rank_each
from heurcache.families.conv.problem import ConvProblem
from heurcache.model.model import Model, metadata_of
from heurcache.model.ranker import Ranker
from heurcache.training.learners.config.rules import Win

_GUESSES = 1200
_FACTORS = (0.25, 0.5, 1, 1, 1, 2, 4)


def guesses(start: Model, problems: Sequence[ConvProblem], seed: int) -> list[Win]:
    """Draw winners by the starting model's own probabilities."""
    solver = str(start.solver)
    if not start.candidates:
        raise InvalidInput(f"{start.path.name} holds no configurations to start from")
    random = np.random.default_rng(seed % 2**63)
    varied = [_vary(problems[i], random) for i in random.integers(len(problems), size=_GUESSES)]
    device = Arch(start.arch, next(iter(metadata_of(start).trained_compute_units), None))
    wins = []
    for problem, ranking in zip(varied, rank_each(Ranker(start), varied), strict=True):
        if ranking is not None:
            drawn = np.argmax(ranking.scores + random.gumbel(size=len(ranking.scores)))
            wins.append(Win(problem, str(ranking.names[drawn]), solver, device, is_guess=True))
    return wins


def _vary(problem: ConvProblem, random: np.random.Generator) -> ConvProblem:
    def scaled(size: int) -> int:
        return max(1, int(size * random.choice(_FACTORS)))

    batch, _, *sizes = problem.input_shape
    outputs, inputs, *window = problem.weight_shape
    if problem.groups == 1:
        outputs, inputs = scaled(outputs), scaled(inputs)
    try:
        return ConvProblem(
            (batch, inputs * problem.groups, *sizes[:-1], scaled(sizes[-1])),
            (outputs, inputs, *window),
            *(problem.stride, problem.padding, problem.dilation),
            problem.groups,
            dtype=problem.dtype,
            layout=problem.layout,
            direction=problem.direction,
        )
    except InvalidProblem:
        return problem
