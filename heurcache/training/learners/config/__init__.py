"""Training models that rank one solver's configurations, from its tuned winners."""

from collections.abc import Callable, Iterator, Sequence

from heurcache.devices.names import Arch
from heurcache.families.base import Family
from heurcache.families.conditions import Conditions
from heurcache.families.conv import CONV
from heurcache.families.conv.domain import conv_domain
from heurcache.families.conv.problem import ConvProblem
from heurcache.formats.base import Dataset
from heurcache.model.build import assemble
from heurcache.model.metadata import Metadata
from heurcache.model.package import Package
from heurcache.model.recipes.instance import instance_side, read_instance
from heurcache.model.recipes.plain import CONV_SIDE
from heurcache.training.descent import seeded
from heurcache.training.learners.base import Job, Learner
from heurcache.training.learners.config.examples import Examples, settings_for
from heurcache.training.learners.config.rules import Win, are_twins, solver_requires
from heurcache.training.learners.config.start import guesses


class ConfigLearner(Learner):
    """It also learns from the solver's 2D or 3D twin, and from other devices' winners."""

    cross_validate_below = 10_000

    def __init__(self, job: Job, own: Sequence[Dataset], related: Sequence[Dataset]) -> None:
        self._job, self._solver = job, str(job.solver)
        problems = [win.problem for win in _wins(own)]
        self._guesses = [] if job.start is None else guesses(job.start, problems, job.seed)
        lessons = [*_wins([*own, *related]), *self._guesses]
        names = {win.name for win in lessons}
        has_tiles = any("tile_m" in read_instance(name).fields for name in names)
        self._settings = job.adjusted(settings_for(len(lessons), has_tiles))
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
        # Sorted, twins and related devices share one network whichever of them is asked for.
        examples = Examples(
            sorted([*_wins([*own, *related]), *self._guesses], key=lambda win: win.group)
        )
        with seeded(self._job.seed):
            network = ConfigNetwork(examples, self._settings)
            network.learn(on_step)
        on_arch = [win.problem for win in examples.wins if win.group[::2] == (arch.name, False)]
        metadata = Metadata(
            arch=arch.name,
            solver=solver,
            input=CONV_SIDE,
            config=instance_side(examples.names, solver_requires(solver)),
            candidates=examples.known[arch.name, solver, False],
            domain=_domain([win.problem for win in _wins(own)], on_arch),
            compute_units=arch.compute_units,
        )
        return assemble(metadata, *network.graphs(arch.name))


def _domain(own: Sequence[ConvProblem], with_twin: Sequence[ConvProblem]) -> list[Conditions]:
    """Channels mean the same in 2D and 3D, so the twin solver's problems widen their ranges."""
    regions = conv_domain([*own, *with_twin])
    channels = {
        fact: {
            "min": min(region[fact]["min"] for region in regions),
            "max": max(region[fact]["max"] for region in regions),
        }
        for fact in ("in_channels", "out_channels")
    }
    return [{**region, **channels} for region in conv_domain(own)]


def _wins(datasets: Sequence[Dataset]) -> Iterator[Win]:
    for dataset in datasets:
        device = dataset.device or Arch(dataset.name)
        for problem, candidates, times_ms in dataset.records:
            best = times_ms.index(min(times_ms)) if times_ms else 0
            yield Win(problem, str(candidates[best]), str(dataset.solver), device)
