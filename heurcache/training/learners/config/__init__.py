"""Training models that rank one solver's configurations, from its tuned winners."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from heurcache.devices.names import Arch, arch_of_database
from heurcache.evaluation.judging import Outcome
from heurcache.evaluation.scoring import held_out_entry, judge_held_out
from heurcache.families.base import Record
from heurcache.families.conditions import Conditions
from heurcache.families.conv.domain import conv_domain
from heurcache.families.conv.problem import ConvProblem
from heurcache.model.build import assemble, open_package, with_checks
from heurcache.model.metadata import Metadata
from heurcache.model.model import Model, metadata_of
from heurcache.model.package import Package, check_solver_name
from heurcache.model.recipes.conv import CONV_SIDE
from heurcache.model.recipes.instance import instance_side, read_instance
from heurcache.training.learners.config.examples import Examples
from heurcache.training.learners.config.plan import Plan, plan_for
from heurcache.training.learners.config.rules import Win, are_twins, solver_requires
from heurcache.training.learners.config.start import guesses
from heurcache.training.split import fold, layer
from heurcache.training.torch_setup import Progress, TooFewRecords, require_torch, seeded

if TYPE_CHECKING:
    from heurcache.training.learners.config.network import Network

Sources = Mapping[str, Sequence[Record]]

MIN_WINNERS = 20
MIN_LAYERS = 5

# With fewer winners than this, one fold says little, and every fold is held out in turn.
_CROSS_VALIDATE_BELOW = 10_000
_CHECKS = 3


def train_config_model(
    sources: Sources,
    *,
    arch: Arch,
    solver: str,
    seed: int = 0,
    start: Model | None = None,
    progress: Progress | None = None,
    related: Sources | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Package:
    """Score a model on held-out layers of each source, then train it on all of them.

    It also learns from the solver's 2D or 3D twin in `sources`, and from other devices' winners in
    `related`. They lose the held-out layers too. `settings` override fields of the `Plan`.
    """
    require_torch()
    check_solver_name(solver)
    wins = {name: list(_wins(part, solver, _device(name, arch))) for name, part in sources.items()}
    own = {name: [win for win in part if win.solver == solver] for name, part in wins.items()}
    own = {name: part for name, part in own.items() if part}
    problems = [win.problem for part in own.values() for win in part]
    _check_enough(solver, problems)
    others = {
        name: list(_wins(part, solver, arch_of_database(name) or Arch(name)))
        for name, part in (related or {}).items()
    }
    lessons = [win for part in (*wins.values(), *others.values()) for win in part]
    if start is not None:
        lessons += guesses(start, solver, problems, seed)
    # Twins, and related devices, then share one network whichever of them is asked for.
    lessons.sort(key=lambda win: win.group)

    names = {win.name for win in lessons}
    has_tiles = any("tile_m" in read_instance(name).fields for name in names)
    plan = plan_for(len(lessons), has_tiles)._replace(**settings or {})
    folds = sorted(set(map(fold, problems)))[: None if len(problems) < _CROSS_VALIDATE_BELOW else 1]
    steps, total = itertools.count(1), (len(folds) + 1) * plan.steps

    def train(held: int | None) -> Package:
        kept = [win for win in lessons if fold(win.problem) != held]
        examples, network = _fit(
            kept, plan, seed, lambda: progress and progress(next(steps), total)
        )
        learnt = [problem for problem in problems if fold(problem) != held]
        return _package(examples, network, arch, solver, learnt)

    judged: dict[str, tuple[list[Outcome], list[Outcome]]] = {name: ([], []) for name in own}
    for held in folds:
        model = open_package(train(held))
        kept = {name: _records(part, held, inside=False) for name, part in own.items()}
        for name, part in own.items():
            learnt = kept[name] or [record for records in kept.values() for record in records]
            ours, fixed = judge_held_out(model, learnt, _records(part, held, inside=True))
            judged[name][0].extend(ours)
            judged[name][1].extend(fixed)

    method = "each fifth of the layers held out in turn"
    if len(folds) == 1:
        method = "a fifth of the layers held out"
    provenance: dict[str, Any] = {"data": list(own), "records": len(problems), "seed": seed}
    if any(others.values()):
        provenance["related_data"] = [name for name, part in others.items() if part]
    if start is not None:
        method += f"; {start.path.name}, the starting point, may have seen them"
        provenance["started_from"] = {"file": start.path.name, "sha256": start.digest}
        if credit := metadata_of(start).provenance.get("credit"):
            provenance["credit"] = str(credit)
    package = train(None)
    units = {part[0].device.compute_units for part in own.values()}
    metadata = package.metadata._replace(
        trained_compute_units=sorted(filter(None, units)),
        provenance=provenance,
        held_out=[held_out_entry(name, *both, method) for name, both in judged.items() if both[0]],
    )
    offered = {known.name for known in metadata.candidates}
    served = [win.problem for part in own.values() for win in part if win.name in offered]
    checked = served[:: math.ceil(len(served) / _CHECKS)]
    return with_checks(package._replace(metadata=metadata), checked)


def _fit(wins: Sequence[Win], plan: Plan, seed: int, on_step: Any) -> tuple[Examples, "Network"]:
    from heurcache.training.learners.config.network import Network

    examples = Examples(wins)
    with seeded(seed):
        network = Network(examples, plan)
        network.learn(on_step)
    return examples, network


def _package(
    examples: Examples, network: "Network", arch: Arch, solver: str, learnt: Sequence[ConvProblem]
) -> Package:
    metadata = Metadata(
        arch=arch.name,
        solver=solver,
        input=CONV_SIDE,
        config=instance_side(examples.names, solver_requires(solver)),
        candidates=examples.known[arch.name, solver, False],
        domain=_domain(
            learnt, [w.problem for w in examples.wins if w.group[::2] == (arch.name, False)]
        ),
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


def _device(source: str, arch: Arch) -> Arch:
    named = arch_of_database(source)
    return named if named and named.name == arch.name and named.compute_units else arch


def _wins(records: Sequence[Record], solver: str, device: Arch) -> Iterator[Win]:
    for problem, candidates, times_ms, tuned in records:
        if tuned and are_twins(tuned, solver) and isinstance(problem, ConvProblem):
            best = times_ms.index(min(times_ms)) if times_ms else 0
            yield Win(problem, str(candidates[best]), tuned, device)


def _records(wins: Sequence[Win], held: int, *, inside: bool) -> list[Record]:
    chosen = (win for win in wins if (fold(win.problem) == held) == inside)
    return [Record(win.problem, (win.name,), None, win.solver) for win in chosen]


def _check_enough(solver: str, problems: Sequence[ConvProblem]) -> None:
    layers = set(map(layer, problems))
    if len(problems) < MIN_WINNERS or len(layers) < MIN_LAYERS:
        raise TooFewRecords(
            f"too few records to train a model of {solver}: {len(problems)} tuned winners, in "
            f"{len(layers)} layers. It needs {MIN_WINNERS} in {MIN_LAYERS} layers, and does well "
            "from a few hundred."
        )
    if len(set(map(fold, problems))) == 1:
        raise TooFewRecords(
            f"too few layers to train a model of {solver}: all {len(layers)} fall in one fifth of "
            "the split, so none can be held out. Add records of other layers."
        )
