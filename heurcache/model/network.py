"""`Network`: an opened model file, with its recipes and graphs checked against each other.

A model has two towers. The input encoder turns a problem's features into an encoding, and the
config encoder does the same for a candidate. A candidate's score is the dot product of the two
encodings, unless the model has a third graph, the scorer, which computes it from them.

The *values* of n candidates for one problem are a row of their n scores. If the model predicts
times, the natural logs of their n times in milliseconds follow in the same row.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from heurcache._runtime import gate
from heurcache._runtime.arrays import Floats
from heurcache.errors import ModelCorrupt
from heurcache.families import family_named
from heurcache.families.base import Candidate, candidate_text
from heurcache.families.conditions import Conditions, holds, violations
from heurcache.model.catalog import Catalog
from heurcache.model.limits import MeasuredRange
from heurcache.model.measured import Winners
from heurcache.model.members import check_member, open_graph, stored_encodings, trial_run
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
from heurcache.model.pair_scorer import Indexes, PairScorer
from heurcache.model.recipes import config_recipe, input_recipe
from heurcache.model.regions import Regions
from heurcache.onnx_graph.head import with_head
from heurcache.onnx_graph.reading import adds_its_inputs, max_rows_in_a_run
from heurcache.onnx_graph.session import RowRunner, Session
from heurcache.onnx_graph.shapes import ROWS_AT_ONCE

# From one problem's features, and the candidates that are needed, to its values. All are float32.
RowScorer = Callable[[bytes, Indexes], bytes]


class Encodings(NamedTuple):
    """Candidates' encodings, with a row for each: those for the score, and for the log time."""

    score: Floats
    time: Floats | None = None

    def take(self, rows: list[int]) -> "Encodings":
        return Encodings(self.score[rows], None if self.time is None else self.time[rows])


class Network:
    """The package's own view of a model. It is checked in full when built, and never changed."""

    # The stored encodings of the candidates that the model holds.
    known: Encodings
    # The encodings that are used if the caller passes no candidates. Nobody has then said that the
    # candidates can run, so a model may score them differently. Otherwise this is `known` itself.
    offered: Encodings
    # The input encoder. If `has_head`, its last output is the *head*: the dot products with
    # `offered`, which were added to the graph so that one run gives all the values.
    encoder: Session
    has_head: bool
    has_times: bool

    def __init__(self, package: Package, path: str, digest: str) -> None:
        self.metadata, members = package
        self.path = path
        self.file_name = os.path.basename(path)
        self.digest = digest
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

        sample_configs = self._open_config_encoder(members)
        self._open_input_encoder(members, sample_configs)

        rules, limits = self.metadata.rules, self.metadata.limits
        self._domain = Regions(self.metadata.domain, self.input)
        self._last_resort_wins = Regions(rules.last_resort_wins if rules else (), self.input)
        self.measured_range = MeasuredRange(limits, self.config.params) if limits else None
        self.winners: Winners | None = None
        if MEASURED in members:
            self.winners = Winners(members[MEASURED], len(self.catalog.names), path)
        # Returns the bytes from which a problem's mark among the measured winners is computed.
        packing = self.input.family.packing
        self.marked_row = packing.row if packing else self.input.row

    # Problems and candidates.

    def accept(self, problem: object) -> Any:
        """Return the problem as the input recipe reads it, or raise `InvalidProblem`."""
        if self.family is not self.input.family:
            problem = self.family.features(self.family.accept(problem))
        return self.input.accept(problem)

    def features(self, accepted: Sequence[Any]) -> Floats:
        """Return the input encoder's row for each accepted problem."""
        return self.input.features(self.input.rows(accepted))

    def address(self, accepted: Any) -> tuple[str, str]:
        """Return the address under which the problem's measured winner is stored."""
        family = self.family if self.family.is_tabular else self.input.family
        return family.address(accepted)

    def kernel(self, candidate: Candidate) -> str:
        """Return the name by which the rules know a candidate. A configuration has its solver's."""
        return self.metadata.solver or candidate_text(candidate)

    # The domain: which problems are like the training data.

    def region_of(self, accepted: Any) -> int | None:
        """Return the number of the first region of the domain that holds the problem."""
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
            # A region of another layout or dimension can seem near only because it says nothing
            # about the problem's other axes. It therefore counts as farther than any other.
            return "layout" in broken or "spatial_dim" in broken, len(broken)

        nearest = min(map(broken_in, self.metadata.domain), key=distance)
        return dict(zip(nearest, violations(nearest, facts), strict=True))

    def last_resort_may_lead(self, accepted: Any) -> bool:
        """Say whether the last resort was seen to win on such problems."""
        return self._last_resort_wins.first(accepted) is not None

    # Running the graphs.

    def encode_inputs(self, features: Floats) -> list[Floats]:
        """Return the problems' encodings for the score, and for the time if those differ."""
        return self.encoder.run(features, outputs=self._encoding_outputs)

    def encode_configs(self, features: Floats) -> Encodings:
        return Encodings(*self._config_encoder.run(features))

    def values(
        self, features: Floats, configs: Encodings, needed: Iterable[Indexes] | None = None
    ) -> Floats:
        """Return a row of the candidates' values for each row of features.

        `needed` may name, for each problem, the only candidates whose values will be read.
        """
        if self.has_head and configs is self.offered:
            return self.encoder.run(features, outputs=self.encoder.outputs[-1:])[0]
        inputs = self.encode_inputs(features)
        # Like onnxruntime, numpy's BLAS has locks that must not be held during a fork.
        with gate.Pass(), np.errstate(all="ignore"):
            if self._scorer is None:
                parts = [inputs[0] @ configs.score.T]
            else:
                parts = list(self._scorer.score_batch(inputs[0], configs.score, needed))
            if len(parts) == 1 and configs.time is not None:
                parts.append(inputs[-1] @ configs.time.T)
        return np.concatenate(parts, axis=1)

    def row_scorer(self, configs: Encodings) -> RowScorer:
        """Return the fastest function that does for one problem what `values` does for many."""
        run_encoder, scorer = self._one_row.run, self._scorer

        def by_head(features: bytes, _needed: Indexes) -> bytes:
            return run_encoder(features)

        def by_broadcasting(features: bytes, _needed: Indexes) -> bytes:
            return run_scorer(run_encoder(features))

        def by_pairs(features: bytes, needed: Indexes) -> bytes:
            assert scorer is not None
            return scorer.score_one(run_encoder(features), configs.score, needed)

        def as_a_batch(features: bytes, needed: Indexes) -> bytes:
            matrix = np.frombuffer(features, np.float32)[np.newaxis]
            return self.values(matrix, configs, [needed]).tobytes()

        if self.has_head and configs is self.offered:
            return by_head
        if scorer is None or not self._scorer_gives_all_values:
            return as_a_batch
        count = len(configs.score)
        if self._scorer_broadcasts and 0 < count <= ROWS_AT_ONCE:
            session = scorer.session
            run_scorer = RowRunner(session, session.outputs, (count, 1), [configs.score]).run
            return by_broadcasting
        return by_pairs

    # Opening the graphs. Each is tried on two sample rows, which shows the widths of its outputs.

    def _open_config_encoder(self, members: Mapping[str, bytes]) -> list[Floats]:
        """Open the config encoder and the stored encodings. Return the sample's encodings."""
        path, count = self.path, len(self.catalog.names)
        sample = self.config.features(np.zeros((2, len(self.config.params)), np.float32))
        self._config_encoder = open_graph(members, CONFIG_ENCODER, path, sample)
        encodings = trial_run(self._config_encoder, CONFIG_ENCODER, path, sample)
        width = encodings[0].shape[1]
        # `_replace` is avoided because torch.compile would trace it, and fail on the arrays.
        self.known = Encodings(stored_encodings(members, ENCODINGS, path, count, width))
        if len(encodings) > 1:
            time = stored_encodings(members, TIME_ENCODINGS, path, count, encodings[1].shape[1])
            self.known = Encodings(self.known.score, time)
        self.offered = self.known
        if OFFER_ENCODINGS in members:
            score = stored_encodings(members, OFFER_ENCODINGS, path, count, width)
            self.offered = Encodings(score, self.known.time)
        return encodings

    def _open_input_encoder(self, members: Mapping[str, bytes], configs: list[Floats]) -> None:
        """Open the input encoder, with a head if it can have one, and then any scorer."""
        graph, name = members[INPUT_ENCODER], f"{self.path}: {INPUT_ENCODER}"
        sample = self.input.features(np.ones((2, len(self.input.params)), np.float32))
        self._encoding_outputs = check_member(members, INPUT_ENCODER, self.path, sample)
        self.has_head = SCORER not in members and len(self.catalog.names) > 0
        try:
            self.encoder = Session(self._add_head(graph) if self.has_head else graph, name)
            inputs = self._join_towers(members, sample, configs)
        except ModelCorrupt:
            # A fault in the file also breaks the head, whose error would hide the real cause.
            self.encoder = Session(graph, name)
            self._join_towers(members, sample, configs)
            raise
        if self.has_head:
            last_output_width = len(self.catalog.names) * (2 if self.has_times else 1)
        else:
            last_output_width = inputs[-1].shape[1]
        self._one_row = RowRunner(self.encoder, self.encoder.outputs[-1:], (1, last_output_width))

    def _add_head(self, graph: bytes) -> bytes:
        matrices = [matrix for matrix in self.offered if matrix is not None]
        if len(self._encoding_outputs) == 1:
            # One encoding of the problem serves both the scores and the times.
            if matrices[0].shape != matrices[-1].shape:
                return graph  # `_join_towers` reports this.
            matrices = [np.concatenate(matrices)]
        products = zip(self._encoding_outputs, matrices, strict=False)
        return with_head(graph, [(output, matrix.T) for output, matrix in products])

    def _join_towers(
        self, members: Mapping[str, bytes], sample: Floats, configs: list[Floats]
    ) -> list[Floats]:
        """Open any scorer, and check that the encodings fit. Return the sample's encodings."""
        path = self.path
        inputs = trial_run(
            self.encoder, INPUT_ENCODER, path, sample, outputs=self._encoding_outputs
        )
        self._scorer: PairScorer | None = None
        scorer_output_count = 0
        if SCORER in members:
            session = open_graph(members, SCORER, path, inputs[0], configs[0])
            outputs = trial_run(session, SCORER, path, inputs[0], configs[0])
            if any(output.shape[1] != 1 for output in outputs):
                raise ModelCorrupt(f"{path}: {SCORER} must give one value a pair")
            widths = [inputs[0].shape[1], configs[0].shape[1]]
            self._scorer = PairScorer(session, max_rows_in_a_run(members[SCORER], widths))
            scorer_output_count = len(outputs)
        self._scorer_gives_all_values = len(inputs) == 1 and scorer_output_count >= len(configs)
        # A scorer that only adds its inputs can take one problem's row for all the candidates.
        self._scorer_broadcasts = SCORER in members and adds_its_inputs(members[SCORER])

        # Whichever of the score and the time no scorer gives is a dot product of equal widths.
        factors = list(zip((inputs[0], inputs[-1]), configs, strict=False))
        for problem, config in factors[scorer_output_count:]:
            if problem.shape != config.shape:
                raise ModelCorrupt(
                    f"{path}: the encoders' widths disagree: {problem.shape[1]} for a problem, "
                    f"{config.shape[1]} for a candidate. Pack both from one training run."
                )
        self.has_times = max(scorer_output_count, len(configs)) == 2
        return inputs
