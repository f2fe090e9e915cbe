"""Training models that rank a convolution's solvers, from their measured times."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from heurcache._runtime.text import brief
from heurcache.devices.names import Arch, arch_of_database
from heurcache.errors import InvalidInput
from heurcache.evaluation.judging import Outcome, is_usable
from heurcache.evaluation.scoring import held_out_entry, judge_held_out
from heurcache.families.base import Record
from heurcache.families.conv.domain import conv_domain
from heurcache.families.conv.problem import ConvProblem
from heurcache.model.build import assemble, open_package, with_checks
from heurcache.model.metadata import Metadata, Side
from heurcache.model.model import Model, metadata_of
from heurcache.model.package import Package
from heurcache.model.recipes.conv import CONV_SIDE
from heurcache.training.learners.conv_features import GEMM_TERMS, MIRRORED_TERMS
from heurcache.training.learners.solver.examples import examples_of
from heurcache.training.learners.solver.network import Network, standardised
from heurcache.training.learners.solver.plan import Plan, plan_for
from heurcache.training.learners.solver.rules import known_solvers
from heurcache.training.learners.solver.start import rehearsal, starting_network
from heurcache.training.split import FOLDS, fold, layer
from heurcache.training.torch_setup import Progress, TooFewRecords, require_torch, seeded

Sources = Mapping[str, Sequence[Record]]

MIN_RECORDS = 20
MIN_LAYERS = 5
MAX_SOLVERS = 1000  # MIOpen has about 200.

# With fewer records than this, one fold says little, and every fold is held out in turn.
_CROSS_VALIDATE_BELOW = 20_000
# A source is drawn from by its size to this power, so that a large one does not drown a small one.
_SOURCE_POWER = 0.7
_RELATED_SHARE = 0.5
_CHECKS = 3


def train_solver_model(
    sources: Sources,
    *,
    arch: Arch,
    seed: int = 0,
    start: Model | None = None,
    progress: Progress | None = None,
    related: Sources | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Package:
    """Score a model on held-out layers of each source, then train it on all of them.

    `related` are another device's records. They teach what `sources` lack but do not widen the
    domain, and lose the held-out layers too. `settings` override fields of the `Plan`.
    """
    require_torch()
    own = _timed(sources)
    _check_enough(own)
    others = [record for records in _timed(related or {}).values() for record in records]
    count = sum(map(len, own.values()))
    folds = folds_for(own)
    plan = plan_for(count + len(others), from_start=start is not None)
    if unknown := set(settings or ()) - set(Plan._fields):
        raise InvalidInput(
            f"settings: {brief(min(unknown))} is not one of {', '.join(Plan._fields)}"
        )
    plan = plan._replace(**settings or {})
    steps, total = itertools.count(1), (len(folds) + 1) * plan.steps
    trainer = _Trainer(arch, seed, plan, start, lambda: progress and progress(next(steps), total))

    judged: dict[str, tuple[list[Outcome], list[Outcome]]] = {name: ([], []) for name in own}
    for held in folds:
        kept = {name: _outside(held, records) for name, records in own.items()}
        model = open_package(trainer.train(kept, _outside(held, others)))
        for name, records in own.items():
            test = [record for record in records if fold(record.problem) == held]
            learnt = kept[name] or [record for part in kept.values() for record in part]
            ours, fixed = judge_held_out(model, learnt, test)
            judged[name][0].extend(ours)
            judged[name][1].extend(fixed)

    package = trainer.train(own, others, resume=len(folds) == 1)
    method = "each fifth of the layers held out in turn"
    if len(folds) == 1:
        method = "a fifth of the layers held out"
    provenance: dict[str, Any] = {"data": list(own), "records": count, "seed": seed}
    if related:
        provenance["related_data"] = list(related)
    if start is not None:
        method += f"; {start.path.name}, the starting point, may have seen them"
        provenance["started_from"] = {"file": start.path.name, "sha256": start.digest}
        if credit := metadata_of(start).provenance.get("credit"):
            provenance["credit"] = str(credit)
    metadata = package.metadata._replace(
        trained_compute_units=_compute_units(arch, own),
        provenance=provenance,
        held_out=[held_out_entry(name, *both, method) for name, both in judged.items() if both[0]],
    )
    problems = [record.problem for records in own.values() for record in records]
    checked = problems[:: math.ceil(len(problems) / _CHECKS)]
    return with_checks(package._replace(metadata=metadata), checked)


def folds_for(sources: Sources) -> list[int]:
    """Return the folds that are held out, one after another."""
    sizes = Counter(fold(r.problem) for part in sources.values() for r in part if is_usable(r))
    folds = [number for number in range(FOLDS) if sizes[number]]
    return folds if sizes.total() < _CROSS_VALIDATE_BELOW else folds[:1]


class _Trainer:
    """What all the fits of one run share."""

    def __init__(
        self, arch: Arch, seed: int, plan: Plan, start: Model | None, on_step: Callable[[], Any]
    ) -> None:
        self._arch, self._seed, self._plan = arch, seed, plan
        self._start, self._on_step = start, on_step
        if start is not None:  # Refuse an unfit one before asking it anything.
            starting_network(start, np.ones((1, len(CONV_SIDE.params)), np.float32))
        self._last: Network | None = None
        self._rehearsal = [] if start is None else rehearsal(start)

    def train(
        self, sources: Sources, related: Sequence[Record], *, resume: bool = False
    ) -> Package:
        """With `resume`, go on from the last fit's weights."""
        from heurcache.training.learners.solver.fit import fit

        parts = [part for part in sources.values() if part]
        own = [record for part in parts for record in part]
        records = [*own, *related, *self._rehearsal]
        known = known_solvers(records)
        names = [str(one.name) for one in known]
        examples = examples_of(records, known)
        weights = np.concatenate([np.full(len(p), len(p) ** (_SOURCE_POWER - 1)) for p in parts])
        each_related = _RELATED_SHARE * weights.sum() / max(1, len(records) - len(own))
        start = self._last if resume else None
        if start is None and self._start is not None:
            start = starting_network(self._start, examples.rows)
        terms = GEMM_TERMS if self._plan.gemm_features else MIRRORED_TERMS
        features = start.features if start else standardised(examples.rows, terms)
        with seeded(self._seed):
            self._last = network = fit(
                examples,
                names,
                weights=np.append(weights, np.full(len(records) - len(own), each_related)),
                related=np.arange(len(records))
                >= len(parts[0] if self._plan.favour_first else own),
                features=features,
                plan=self._plan,
                start=start,
                on_step=self._on_step,
            )
        metadata = Metadata(
            arch=self._arch.name,
            solver=None,
            input=CONV_SIDE,
            config=Side("one-hot-1", names),
            candidates=known,
            domain=conv_domain(r.problem for r in own if isinstance(r.problem, ConvProblem)),
            compute_units=self._arch.compute_units,
        )
        return assemble(metadata, network.input_encoder(), network.config_encoder())


def _timed(sources: Sources) -> dict[str, list[Record]]:
    """Keep the records in which some solver ran, and the sources that have any."""
    kept = {
        name: [r for r in records if r.solver is None and min(r.times_ms or [math.inf]) < 1e30]
        for name, records in sources.items()
    }
    return {name: records for name, records in kept.items() if records}


def _outside(held: int, records: Sequence[Record]) -> list[Record]:
    return [record for record in records if fold(record.problem) != held]


def _check_enough(sources: Sources) -> None:
    usable = [record for part in sources.values() for record in part if is_usable(record)]
    layers = {layer(record.problem) for record in usable}
    if len(usable) < MIN_RECORDS or len(layers) < MIN_LAYERS:
        raise TooFewRecords(
            f"too few records to train a solver model: {len(usable)} with two or more times, in "
            f"{len(layers)} layers. It needs {MIN_RECORDS} such records in {MIN_LAYERS} layers, "
            "and does well from a few hundred."
        )
    if len({fold(record.problem) for record in usable}) == 1:
        raise TooFewRecords(
            f"too few layers to train a solver model: all {len(layers)} fall in one fifth of the "
            "split, so none can be held out. Add records of other layers."
        )
    solvers = {name for part in sources.values() for record in part for name in record.candidates}
    if len(solvers) > MAX_SOLVERS:
        raise InvalidInput(f"the records name {len(solvers)} solvers; the limit is {MAX_SOLVERS}")


def _compute_units(arch: Arch, sources: Sources) -> list[int]:
    devices = [arch, *map(arch_of_database, sources)]
    return sorted(
        {d.compute_units for d in devices if d and d.name == arch.name and d.compute_units}
    )
