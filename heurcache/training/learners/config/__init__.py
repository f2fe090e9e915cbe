"""Training the models that rank one solver's configurations, from its tuned winners.

`winner_table` works out what each winner has beaten, `features` describes problems and
configurations, and `network` learns from both. `start` draws on an existing model.
"""

import re
from collections.abc import Callable, Sequence

from heurcache.devices.names import Arch
from heurcache.families.base import Family
from heurcache.families.conv import CONV
from heurcache.families.conv.domain import close_domain
from heurcache.formats.base import Dataset
from heurcache.formats.records import winner_of
from heurcache.model.build import assemble
from heurcache.model.metadata import Metadata
from heurcache.model.package import Package
from heurcache.model.recipes.instance import instance_side, read_instance
from heurcache.model.recipes.plain import CONV_SIDE
from heurcache.training.learners.base import Learner, TrainingJob
from heurcache.training.learners.config.settings import settings_for
from heurcache.training.learners.config.start import GUESSES, guessed_wins
from heurcache.training.learners.config.winner_table import (
    Win,
    WinGroup,
    WinnerTable,
    are_twins,
    solver_requires,
)
from heurcache.training.learners.rehearsal import kept_domain
from heurcache.training.loop import seeded

# A win's weight is its dataset's size to this power, so that a large dataset does not drown a small
# one. A very small dataset counts as having the minimum size.
_SIZE_EXPONENT = -0.25
_MIN_DATASET_SIZE = 250
# Some versions of MIOpen repeat an assembly kernel's split of K at the end of its name, as "[4]".
_SPLIT_SUFFIX = re.compile(r"\[[0-9]+\]$")


class ConfigLearner(Learner):
    """Learns a score for each configuration of one convolution solver.

    It also learns from the solver's 2D or 3D twin, and from the winners of other devices.
    """

    min_records = 10
    cross_validate_below = 5000

    def __init__(
        self, job: TrainingJob, own: Sequence[Dataset], related: Sequence[Dataset]
    ) -> None:
        self._job = job
        self._kept_domain = kept_domain(job)
        self._guesses: list[Win] = []
        if job.start is not None:
            problems = [record.problem for dataset in own for record in dataset.records]
            self._guesses = guessed_wins(job.start, problems, job.seed, _win_weight(GUESSES))
        wins = self._wins(own, related)
        names = {win.name for win in wins}
        has_tiles = any("tile_m" in read_instance(name).fields for name in names)
        self._settings = job.adjusted(settings_for(len(wins), has_tiles=has_tiles))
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
        from heurcache.training.learners.config.network import ConfigNetwork  # It imports torch.

        arch, solver = self._job.arch, str(self._job.solver)
        table = WinnerTable(self._wins(own, related))
        with seeded(self._job.seed):
            network = ConfigNetwork(table, self._settings)
            network.learn(on_step)
        domain = []
        for dataset in own:
            domain += close_domain([record.problem for record in dataset.records])
        domain += [region for region in self._kept_domain if region not in domain]
        metadata = Metadata(
            arch=arch.name,
            solver=solver,
            input=CONV_SIDE,
            config=instance_side(table.names, solver_requires(solver)),
            candidates=table.known[WinGroup(arch.name, solver, is_guess=False)],
            domain=domain,
            compute_units=arch.compute_units,
        )
        return assemble(metadata, *network.graphs(arch.name))

    def _wins(self, own: Sequence[Dataset], related: Sequence[Dataset]) -> list[Win]:
        """Return the datasets' winners and the starting model's guesses.

        If several datasets hold the same problem for one device and solver, the first one counts.
        If the names in `own` have no suffix for the split of K, it is removed from all the names.
        """
        own_names = {str(winner_of(record)) for dataset in own for record in dataset.records}
        keep_suffix = any(map(_SPLIT_SUFFIX.search, own_names))
        wins: dict[object, Win] = {}
        for dataset in (*own, *related):
            device, solver = dataset.device or Arch(dataset.name), str(dataset.solver)
            weight = _win_weight(len(dataset.records))
            for record in dataset.records:
                name = str(winner_of(record))
                if not keep_suffix:
                    name = _SPLIT_SUFFIX.sub("", name)
                win = Win(record.problem, name, solver, device, weight)
                wins.setdefault((device, solver, record.problem), win)
        # Sorting makes the order independent of which datasets are the own ones. Twin solvers and
        # related devices then get the same network, whichever of them the job is for.
        return sorted([*wins.values(), *self._guesses], key=lambda win: win.group)


def _win_weight(dataset_size: int) -> float:
    return float(max(dataset_size, _MIN_DATASET_SIZE) ** _SIZE_EXPONENT)
