"""A model's file, opened: its recipes and graphs, checked against each other."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from heurcache._runtime import gate
from heurcache._runtime.arrays import Floats
from heurcache.errors import ModelCorrupt
from heurcache.families import family_named
from heurcache.families.base import Candidate, candidate_text
from heurcache.families.conditions import Conditions, holds, violations
from heurcache.model.catalog import Catalog
from heurcache.model.limits import Edge
from heurcache.model.measured import Winners
from heurcache.model.package import (
    CONFIG_ENCODER,
    ENCODINGS,
    INPUT_ENCODER,
    MEASURED,
    OFFER_ENCODINGS,
    SCORER,
    TIME_ENCODINGS,
    Package,
)
from heurcache.model.recipes import config_recipe, input_recipe
from heurcache.model.regions import Regions
from heurcache.onnx_graph.cost import ROWS_AT_ONCE
from heurcache.onnx_graph.reading import adds_its_inputs, vet, with_head
from heurcache.onnx_graph.session import RowRunner, Session

# Bounds the scorer's input, however many problems and candidates there are.
_PAIRS_AT_ONCE = 4096


class Encodings(NamedTuple):
    """Candidates' encodings, one row each: for the score, and for the log of the time."""

    score: Floats
    time: Floats | None = None

    def take(self, rows: list[int]) -> "Encodings":
        return Encodings(self.score[rows], None if self.time is None else self.time[rows])


class Network:
    """Fully checked once built, and never changed.

    Its "values" for n candidates are a row of their n scores followed, where `has_times`, by the
    natural logs of their n times in milliseconds. Where the caller passes no candidates, nobody
    has said that they can run, and a model may then score them by other, `offered`, encodings.
    """

    def __init__(self, package: Package, path: str, digest: str) -> None:
        self.metadata, members = package
        self.path, self.digest = path, digest
        self.size_bytes = sum(map(len, members.values()))
        try:
            self.input = input_recipe(self.metadata.input)
            self.config = config_recipe(self.metadata.config)
            self.family = family_named(self.metadata.family or self.input.family.name)
        except ModelCorrupt as error:
            raise ModelCorrupt(f"{path}: {error}") from error
        self.catalog = Catalog(self.metadata.candidates)
        if len(self.catalog.index) < len(self.metadata.candidates):
            raise ModelCorrupt(f"{path}: it lists a candidate twice")
        self._open_graphs(members, len(self.metadata.candidates), path)
        rules = self.metadata.rules
        self._domain = Regions(self.metadata.domain, self.input)
        self._last_resort_wins = Regions(rules.last_resort_wins if rules else (), self.input)
        limits = self.metadata.limits
        self.edge = Edge(limits, self.config.params) if limits else None
        packing = self.input.family.packing
        self.marked_row = packing.row if packing else self.input.row  # What a mark is made from.
        self.winners: Winners | None = None
        if MEASURED in members:
            self.winners = Winners(members[MEASURED], len(self.catalog.names), path)

    def _open_graphs(self, members: Mapping[str, bytes], count: int, name: str) -> None:
        probes = (
            self.input.features(np.ones((2, len(self.input.params)), np.float32)),
            self.config.features(np.zeros((2, len(self.config.params)), np.float32)),
        )
        self._config_encoder = open_graph(members, CONFIG_ENCODER, name, probes[1])
        configs = self._probe(self._config_encoder, CONFIG_ENCODER, probes[1])
        self.known = Encodings(
            self._stored(members, ENCODINGS, count, configs[0].shape[1]),
            self._stored(members, TIME_ENCODINGS, count, configs[1].shape[1])
            if len(configs) > 1
            else None,
        )
        self.offered = self.known
        if OFFER_ENCODINGS in members:
            scores = self._stored(members, OFFER_ENCODINGS, count, configs[0].shape[1])
            self.offered = self.known._replace(score=scores)
        self._outputs = _vet(members, INPUT_ENCODER, name, probes[0])
        self._scorer: Session | None = None
        self._scores_one_row = False  # Whether the scorer takes one problem's row for all pairs.
        # With the known candidates' dot products in the graph, one run gives all their values.
        self.has_head = SCORER not in members and count > 0
        try:
            graph = self._with_head(members[INPUT_ENCODER])
            self.encoder = Session(graph, f"{name}: {INPUT_ENCODER}")
            self._check_fit(members, probes[0], configs)
        except ModelCorrupt:
            # Look again without the head, whose failure would hide the cause.
            self.encoder = Session(members[INPUT_ENCODER], f"{name}: {INPUT_ENCODER}")
            self._check_fit(members, probes[0], configs)
            raise
        width = count * (1 + self.has_times) if self.has_head else self.known.score.shape[1]
        self._one_row = RowRunner(self.encoder, self.encoder.outputs[-1:], (1, width))

    def accept(self, problem: object) -> Any:
        """Return the problem as its recipe reads it, or raise `InvalidProblem`."""
        if self.family is not self.input.family:
            problem = self.family.features(self.family.accept(problem))
        return self.input.accept(problem)

    def address(self, accepted: Any) -> tuple[str, str]:
        """Return where the problem's measured winner is kept."""
        return (self.family if self.family.is_tabular else self.input.family).address(accepted)

    def features(self, accepted: Sequence[Any]) -> Floats:
        return self.input.features(self.input.rows(accepted))

    def region_of(self, accepted: Any) -> int | None:
        """Return the first region of the domain that holds the problem."""
        return self._domain.first(accepted)

    def caveats(self, accepted: Any) -> list[str]:
        """Say how a problem differs from the nearest region of the domain."""
        return [f"unlike the training data: {miss}" for miss in self.misses(accepted).values()]

    def misses(self, accepted: Any) -> dict[str, str]:
        """Return each fact that keeps the problem out of the nearest region, and how it does."""
        if self.region_of(accepted) is not None:
            return {}
        if not self.metadata.domain:
            return {"domain": "the model states no domain"}
        facts = self.input.facts(accepted)

        def broken_in(region: Conditions) -> dict[str, Any]:
            return {fact: test for fact, test in region.items() if not holds(test, facts.get(fact))}

        def distance(broken: Conditions) -> tuple[bool, int]:
            # A region of another layout or dimension may differ in that alone, only because it
            # says nothing of the problem's other axes.
            return "layout" in broken or "spatial_dim" in broken, len(broken)

        nearest = min(map(broken_in, self.metadata.domain), key=distance)
        return dict(zip(nearest, violations(nearest, facts), strict=True))

    def last_resort_may_lead(self, accepted: Any) -> bool:
        """Say whether it was seen to win on such problems."""
        return self._last_resort_wins.first(accepted) is not None

    def kernel(self, candidate: Candidate) -> str:
        """Return the name by which the family knows a candidate, or a configuration's solver."""
        return self.metadata.solver or candidate_text(candidate)

    def encode_inputs(self, features: Floats) -> list[Floats]:
        return self.encoder.run(features, outputs=self._outputs)

    def encode_configs(self, features: Floats) -> Encodings:
        return Encodings(*self._config_encoder.run(features))

    def values(self, features: Floats, configs: Encodings) -> Floats:
        """Return each problem's values for these candidates."""
        if self.has_head and configs is self.offered:
            return self.encoder.run(features, outputs=self.encoder.outputs[-1:])[0]
        inputs = self.encode_inputs(features)
        # numpy's BLAS has locks that a fork must not catch held, too.
        with gate.Pass(), np.errstate(all="ignore"):
            if self._scorer is None:
                parts = [inputs[0] @ configs.score.T]
            else:
                parts = _score_pairs(self._scorer, inputs[0], configs.score)
            if len(parts) == 1 and configs.time is not None:
                parts.append(inputs[-1] @ configs.time.T)
        return np.concatenate(parts, axis=1)

    def valuer(self, configs: Encodings) -> Callable[[bytes], bytes]:
        """Return the quickest way from one row of features to its values. Both are float32."""
        encode, count = self._one_row.run, len(configs.score)
        if self.has_head and configs is self.offered:
            return encode
        if self._scorer and self._scores_one_row and 0 < count <= ROWS_AT_ONCE:
            score = RowRunner(self._scorer, self._scorer.outputs, (count, 1), [configs.score]).run
            return lambda row: score(encode(row))
        return lambda row: self.values(np.frombuffer(row, np.float32)[None], configs).tobytes()

    def _with_head(self, graph: bytes) -> bytes:
        if not self.has_head:
            return graph
        known = [matrix for matrix in self.offered if matrix is not None]
        if len(self._outputs) == 1:
            if known[0].shape != known[-1].shape:
                return graph  # `_check_fit` reports it.
            known = [np.concatenate(known)]
        return with_head(graph, [(o, m.T) for o, m in zip(self._outputs, known, strict=False)])

    def _check_fit(
        self, members: Mapping[str, bytes], probe: Floats, configs: list[Floats]
    ) -> None:
        inputs = self._probe(self.encoder, INPUT_ENCODER, probe, outputs=self._outputs)
        scored = 0
        if SCORER in members:
            self._scorer = open_graph(members, SCORER, self.path, inputs[0], configs[0])
            pairs = self._probe(self._scorer, SCORER, inputs[0], configs[0])
            if any(output.shape[1] != 1 for output in pairs):
                raise ModelCorrupt(f"{self.path}: {SCORER} must give one value a pair")
            scored = len(pairs)
            is_alone = len(inputs) == 1 and scored >= len(configs)
            self._scores_one_row = is_alone and adds_its_inputs(members[SCORER])
        for ours, theirs in list(zip((inputs[0], inputs[-1]), configs, strict=False))[scored:]:
            if ours.shape != theirs.shape:
                raise ModelCorrupt(
                    f"{self.path}: the encoders' widths disagree: {ours.shape[1]} for a problem, "
                    f"{theirs.shape[1]} for a candidate. Pack both from one training run."
                )
        self.has_times = max(scored, len(configs)) == 2

    def _probe(
        self, session: Session, member: str, *rows: Floats, outputs: list[str] | None = None
    ) -> list[Floats]:
        where = f"{self.path}: {member}"
        results = session.run(*rows, outputs=outputs)
        if len(results) > 2 or not all(
            getattr(one, "dtype", None) == np.float32 and one.ndim == 2 and len(one) == len(rows[0])
            for one in results
        ):
            raise ModelCorrupt(f"{where} must give one or two float32 matrices, a row an item")
        if not all(one.shape[1] for one in results):
            raise ModelCorrupt(f"{where} gives an empty encoding")
        return results

    def _stored(self, members: Mapping[str, bytes], member: str, count: int, width: int) -> Floats:
        data = members.get(member, b"")
        if len(data) != 4 * count * width:
            raise ModelCorrupt(
                f"{self.path}: widths disagree: {member} holds {len(data) // 4} values, not "
                f"{width} for each of {count} candidates"
            )
        matrix = np.frombuffer(data, "<f4").reshape(count, width)
        if not np.isfinite(matrix).all():
            raise ModelCorrupt(f"{self.path}: {member} holds values that are NaN or infinite")
        return matrix


def open_graph(members: Mapping[str, bytes], member: str, name: str, *like: Floats) -> Session:
    """Vet one member for matrices as wide as `like`, and open it. `name` is for messages."""
    _vet(members, member, name, *like)
    # The config encoder runs once a list of candidates, too seldom to repay optimising it.
    return Session(members[member], f"{name}: {member}", optimise=member != CONFIG_ENCODER)


def _vet(members: Mapping[str, bytes], member: str, name: str, *like: Floats) -> list[str]:
    try:
        return vet(members[member], [rows.shape[1] for rows in like])
    except ModelCorrupt as error:
        raise ModelCorrupt(f"{name}: {member}: {error}") from None


def _score_pairs(scorer: Session, inputs: Floats, configs: Floats) -> list[Floats]:
    total = len(inputs) * len(configs)
    if len(inputs) == 1 and total:
        return [output.T for output in scorer.run(inputs.repeat(total, axis=0), configs)]
    results = np.empty((len(scorer.outputs), total), np.float32)
    for start in range(0, total, _PAIRS_AT_ONCE):
        stop = min(total, start + _PAIRS_AT_ONCE)
        problem, config = np.divmod(np.arange(start, stop), len(configs))
        for row, output in zip(results, scorer.run(inputs[problem], configs[config]), strict=True):
            row[start:stop] = output[:, 0]
    return list(results.reshape(len(results), len(inputs), len(configs)))
