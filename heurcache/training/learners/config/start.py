"""Starting from an existing configuration model, by distilling its answers into the new one."""

from collections.abc import Sequence

import numpy as np

from heurcache.devices.names import Arch
from heurcache.errors import InvalidInput, InvalidProblem
from heurcache.evaluation.judging import rank_each
from heurcache.families.conv.problem import ConvProblem
from heurcache.ranking.ranker import Ranker
from heurcache.training.learners.config.winner_table import Win
from heurcache.training.learners.rehearsal import rehearsed_problems

GUESSES = 1200  # How many problems of each sort the starting model is asked about.

# A varied size is the original times one of these, drawn at random.
_SIZE_FACTORS = (0.25, 0.5, 1, 1, 1, 2, 4)


def guessed_wins(
    start: Ranker, problems: Sequence[ConvProblem], seed: int, weight: float
) -> list[Win]:
    """Return winners for random variations of the problems, and for common layers.

    Each is drawn by the model's probabilities. This needs nothing of the model but its answers,
    so its arch, recipe and sizes do not matter.
    """
    metadata = start.network.metadata
    if not metadata.candidates:
        raise InvalidInput(f"{start.network.file_name} holds no configurations to start from")
    random = np.random.default_rng(seed % 2**63)
    chosen = random.integers(len(problems), size=GUESSES)
    varied = [_vary(problems[index], random) for index in chosen]
    varied += rehearsed_problems(metadata, GUESSES)
    device = Arch(metadata.arch, next(iter(metadata.trained_compute_units), None))
    wins = []
    for problem, ranking in zip(varied, rank_each(start, varied), strict=True):
        if ranking is not None:
            # The Gumbel-max trick: this samples from the softmax of the scores.
            drawn = np.argmax(ranking.scores + random.gumbel(size=len(ranking.scores)))
            name = str(ranking.names[drawn])
            wins.append(Win(problem, name, str(metadata.solver), device, weight, is_guess=True))
    return wins


def _vary(problem: ConvProblem, random: np.random.Generator) -> ConvProblem:
    """Return the problem with its width, and its channels if it is ungrouped, scaled at random."""

    def scaled(size: int) -> int:
        return max(1, int(size * random.choice(_SIZE_FACTORS)))

    batch, _, *outer_sizes, width = problem.input_shape
    out_channels, in_per_group, *filter_sizes = problem.weight_shape
    if problem.groups == 1:
        out_channels, in_per_group = scaled(out_channels), scaled(in_per_group)
    try:
        return ConvProblem(
            (batch, in_per_group * problem.groups, *outer_sizes, scaled(width)),
            (out_channels, in_per_group, *filter_sizes),
            problem.stride,
            problem.padding,
            problem.dilation,
            problem.groups,
            dtype=problem.dtype,
            layout=problem.layout,
            direction=problem.direction,
        )
    except InvalidProblem:
        return problem
