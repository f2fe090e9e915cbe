"""Training models that rank one solver's configurations, from its tuned winners."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from heurcache.devices.names import Arch
from heurcache.errors import InvalidInput, InvalidProblem
from heurcache.evaluation.judging import rank_each, winner_of
from heurcache.families.base import Family
from heurcache.families.conv import CONV
from heurcache.families.conv.domain import close_domain
from heurcache.families.conv.problem import ConvProblem
from heurcache.formats.base import Dataset
from heurcache.model.build import assemble
from heurcache.model.metadata import Metadata
from heurcache.model.model import Model, metadata_of
from heurcache.model.package import Package
from heurcache.model.recipes.instance import instance_side, read_instance
from heurcache.model.recipes.plain import CONV_SIDE
from heurcache.ranking.ranker import Ranker
from heurcache.training.descent import seeded
from heurcache.training.learners.base import Job, Learner
from heurcache.training.learners.config.contest import (
    Contest,
    Settings,
    Win,
    are_twins,
    solver_requires,
)

# Below this many wins, the fine features of a convolution only help to memorise its layers.
_DETAIL_FROM = 2000
# A win weighs its dataset's size to this power, so that a large one does not drown a small one.
_WEIGHT_POWER, _LEAST_SIZE = -0.25, 250
_GUESSES = 1200
_FACTORS = (0.25, 0.5, 1, 1, 1, 2, 4)
# Some MIOpen versions repeat an assembly kernel's split of K at the end of its name.
_SPLIT_SUFFIX = re.compile(r"\[[0-9]+\]$")


class ConfigLearner(Learner):
    """It also learns from the solver's 2D or 3D twin, and from other devices' winners."""

    least_records = 10
    cross_validate_below = 5000

    def __init__(self, job: Job, own: Sequence[Dataset], related: Sequence[Dataset]) -> None:
        self._job, self._solver = job, str(job.solver)
        problems = [record.problem for one in own for record in one.records]
        self._guesses = [] if job.start is None else _guesses(job.start, problems, job.seed)
        wins = self._wins(own, related)
        has_tiles = any("tile_m" in read_instance(name).fields for name in {w.name for w in wins})
        self._settings = job.adjusted(_settings_for(len(wins), has_tiles))
        self.steps = self._settings.steps

    @staticmethod
    def takes(family: Family, solver: str | None) -> bool:
        return family is CONV and solver is not None

    @staticmethod
    def is_related(solver: str | None, other: str | None) -> bool:
        return bool(solver and other and are_twins(solver, other))

    def fit(
        self,
        own: Sequence[Dataset],
        related: Sequence[Dataset],
        on_step: Callable[[], object],
        *,
        final: bool,
    ) -> Package:
        from heurcache.training.learners.config.network import ConfigNetwork

        arch, solver = self._job.arch, self._solver
        contest = Contest(self._wins(own, related))
        with seeded(self._job.seed):
            network = ConfigNetwork(contest, self._settings)
            network.learn(on_step)
        regions = [close_domain([record.problem for record in one.records]) for one in own]
        metadata = Metadata(
            arch=arch.name,
            solver=solver,
            input=CONV_SIDE,
            config=instance_side(contest.names, solver_requires(solver)),
            candidates=contest.known[arch.name, solver, False],
            domain=[region for some in regions for region in some],
            compute_units=arch.compute_units,
        )
        return assemble(metadata, *network.graphs(arch.name))

    def _wins(self, own: Sequence[Dataset], related: Sequence[Dataset]) -> list[Win]:
        """Return the winners, spelt as in `own`, and the guesses. The first dataset counts."""
        names = {str(winner_of(record)) for one in own for record in one.records}
        has_suffix = any(map(_SPLIT_SUFFIX.search, names))
        wins: dict[object, Win] = {}
        for dataset in (*own, *related):
            device, solver = dataset.device or Arch(dataset.name), str(dataset.solver)
            weight = max(len(dataset.records), _LEAST_SIZE) ** _WEIGHT_POWER
            for record in dataset.records:
                problem, name = record.problem, str(winner_of(record))
                name = name if has_suffix else _SPLIT_SUFFIX.sub("", name)
                wins.setdefault(
                    (device, solver, problem), Win(problem, name, solver, device, weight)
                )
        # Sorted, twins and related devices share one network whichever of them is asked for.
        return sorted([*wins.values(), *self._guesses], key=lambda win: win.group)


def _settings_for(wins: int, has_tiles: bool) -> Settings:
    pair_width = 16 * has_tiles
    if wins < _DETAIL_FROM:
        detail = 0.0 if has_tiles else 0.3
        return Settings(max(wins // 3, 150), 64, 32, 8, 2 * pair_width, detail, weight_decay=1.0)
    return Settings(min(500 + wins // 32, 3000), 256, 128, 24, pair_width, 0.4, weight_decay=0.5)


def _guesses(start: Model, problems: Sequence[ConvProblem], seed: int) -> list[Win]:
    """Draw winners for variations of the problems, by the starting model's own probabilities.

    That needs nothing of the model but its answers, so its arch, recipe and sizes do not matter.
    """
    if not start.candidates:
        raise InvalidInput(f"{start.path.name} holds no configurations to start from")
    random = np.random.default_rng(seed % 2**63)
    varied = [_vary(problems[i], random) for i in random.integers(len(problems), size=_GUESSES)]
    device = Arch(start.arch, next(iter(metadata_of(start).trained_compute_units), None))
    wins, weight = [], _GUESSES**_WEIGHT_POWER
    for problem, ranking in zip(varied, rank_each(Ranker(start), varied), strict=True):
        if ranking is not None:
            drawn = np.argmax(ranking.scores + random.gumbel(size=len(ranking.scores)))
            name = str(ranking.names[drawn])
            wins.append(Win(problem, name, str(start.solver), device, weight, is_guess=True))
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
