"""A guess from a model alone, and the configuration that goes with any guess."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from heurcache.cache.model_cache import ModelCache
from heurcache.cache.view import CacheView
from heurcache.errors import ModelNotFound, NothingToRank
from heurcache.families.conditions import all_hold
from heurcache.families.conv import ConvFamily
from heurcache.families.conv.convolution import SIZE_FIELDS
from heurcache.families.conv.problem import ConvProblem
from heurcache.families.conv.solvers.versions import spell_configuration
from heurcache.miopen.adaptation import OWN_NAMES_KEY
from heurcache.miopen.installation import Installation
from heurcache.miopen.measurements import CLEAR_LOSS, Measurements
from heurcache.miopen.neighbours import Neighbour
from heurcache.miopen.records import Guess, NoSafeGuess, Policy, RecordBuilder
from heurcache.miopen.rivals import Rival, RivalFinder
from heurcache.model.recipes.instance import demands
from heurcache.model.versions import learnt_versions
from heurcache.ranking.explanation import Row
from heurcache.ranking.ranking import rows_of
from heurcache.ranking.reasons import ReasonKind

# Even where doubtful picks are wanted, none is written that is expected to take this many times as
# long as a rival.
_MAX_LOSS_TO_A_RIVAL = 2.0
# The measurements contradict a model whose picks, on the four nearest measured problems, lose more
# than 40% in all. One loss counts as at most 30%, so that a single odd record is not enough.
_NEIGHBOURS_CHECKED, _MAX_TOTAL_LOSS, _MAX_COUNTED_LOSS = 4, 0.4, 0.3
_REMEMBERED_PREDICTIONS = 4096

_demands = lru_cache(maxsize=4096)(demands)


class ModelGuesser:
    """Guesses by one installation's solver model. Building it loads the model.

    `has_learnt_this_build` is true if the model learnt from this version of MIOpen.
    """

    def __init__(
        self,
        installation: Installation,
        measurements: Measurements,
        cache: ModelCache,
        policy: Policy,
    ) -> None:
        self._installation, self._measurements = installation, measurements
        self._cache, self._policy, self._arch = cache, policy, installation.device.name
        self.build = measurements.build
        rules = ConvFamily(self.build)  # The cache's own ranker knows no version.
        view = CacheView(cache, str(installation.device))
        self._ranker = view.ranker_with_rules(rules, policy.borrow)
        metadata = self._ranker.network.metadata
        self._rival_finder = RivalFinder(
            self._arch,
            self._ranker.model,
            measurements,
            cache,
            out_of_domain=policy.out_of_domain,
            absent_solvers=metadata.rules.absent if metadata.rules else (),
        )
        self.has_learnt_this_build = installation.version in learnt_versions(metadata)
        self.predicted_ms = lru_cache(_REMEMBERED_PREDICTIONS)(self._predicted_ms)

    def guess(self, builder: RecordBuilder, max_expected_loss: float | None = None) -> Guess:
        """Return the record for the builder's problem, or raise `NoSafeGuess`."""
        problem = builder.problem
        scored, forbidden = self._rank(problem)
        if not self._policy.out_of_domain:
            self._check_domain(problem)
        if max_expected_loss is not None:
            self._check_expected_loss(problem, scored, max_expected_loss)
        rivals = self._rival_finder.rivals(problem, scored, forbidden)
        rivals = [rival for rival in rivals if builder.may_fit(rival.solver)]

        def order() -> Iterator[tuple[str, float]]:
            for row in scored:
                if builder.may_fit(row.name):
                    self._check_rivals(row, rivals)
                    yield row.name, row.time_ms or 0

        return builder.build(order(), "the model picks")

    def is_contradicted_by(self, neighbours: Sequence[Neighbour]) -> bool:
        """Say whether the model's picks are clearly too slow on the nearest measured problems."""
        losses = []
        for neighbour in neighbours[:_NEIGHBOURS_CHECKED]:
            times_ms = neighbour.times_ms
            listed = [name for name in self.predicted_ms(neighbour.problem) if name in times_ms]
            loss = times_ms[listed[0]] / min(times_ms.values()) - 1 if listed else 1
            losses.append(min(loss, _MAX_COUNTED_LOSS))
        return sum(losses) > _MAX_TOTAL_LOSS

    def configuration(self, problem: ConvProblem, solver: str) -> str | None:
        """Return the solver's best configuration that this build takes, if a model can tell."""
        device, version = str(self._installation.device), self._installation.version
        try:
            ranking = self._cache.rank(device, problem, solver, borrow=self._policy.borrow)
        except (ModelNotFound, NothingToRank):
            return None
        if not ranking.in_domain:
            return None
        facts = problem.facts()
        network = CacheView(self._cache, device).ranker(solver, self._policy.borrow).network
        is_spelt_right = OWN_NAMES_KEY in network.metadata.provenance
        for name, reason in zip(ranking.names, ranking.reasons, strict=True):
            # The model's file may be older than our latest rule for what a configuration can run.
            is_usable = isinstance(name, str) and reason is None and all_hold(_demands(name), facts)
            if is_usable and is_spelt_right:
                return str(name)
            if is_usable and (spelt := spell_configuration(solver, name, version)):
                return spelt
        return None

    def _predicted_ms(self, problem: ConvProblem) -> dict[str, float]:
        """Return the model's time for each solver that it scores, the best first."""
        try:
            ranking = self._ranker.rank(problem)
        except NothingToRank:
            return {}
        rows = zip(ranking.names, ranking.times_ms or (), ranking.reasons, strict=False)
        return {name: time_ms for name, time_ms, reason in rows if time_ms and reason is None}

    def _check_expected_loss(
        self, problem: ConvProblem, scored: Sequence[Row], max_expected_loss: float
    ) -> None:
        """Only the scored solvers count here, since `_check_rivals` judges the others."""
        expected_loss = self._ranker.rank(problem).expected_slowdown
        if expected_loss is None:
            names = [row.name for row in scored]
            expected_loss = self._ranker.rank(problem, names).expected_slowdown
        if (expected_loss or 0) > max_expected_loss:
            raise NoSafeGuess("the model is not sure which solver wins")

    def _rank(self, problem: ConvProblem) -> tuple[list[Row], set[str]]:
        """Return the scored solvers that can run, best first, and those in the user's errata."""
        try:
            rows = rows_of(self._ranker.rank(problem))
        except NothingToRank:
            rows = []
        # Some models, such as MIOpen's own TunaNet, also rank solvers that cannot run.
        rows = [row for row in rows if self._measurements.can_run(row.name, problem)]
        forbidden = {
            row.name: row.reason
            for row in rows
            if row.reason_kind not in (None, ReasonKind.UNSCORED)
        }
        distrusted = self._rival_finder.distrusted_solvers
        scored = [row for row in rows if row.reason is None and row.name not in distrusted]
        if scored:
            return scored, set(forbidden)
        if forbidden:
            raise NoSafeGuess(
                f"every solver that the model knows is ruled out: {next(iter(forbidden.values()))}"
            )
        raise NoSafeGuess("the model knows no solver that can run it")

    def _check_domain(self, problem: ConvProblem) -> None:
        """Refuse a device, or a problem, that is unlike those that the model learnt from."""
        causes = list(self._ranker.device.caveats)
        for fact, miss in self._ranker.network.misses(problem).items():
            if fact in SIZE_FIELDS:  # Without the size itself, so that problems share the reason.
                causes.append(f"{fact} is unlike the training data")
            elif fact == "grouped" and problem.groups > 1:
                causes.append("the training data has no such problem with groups")
            else:
                causes.append(miss)
        if causes:
            raise NoSafeGuess(f"not in the model's domain (see --out-of-domain): {causes[0]}")

    def _check_rivals(self, row: Row, rivals: Sequence[Rival]) -> None:
        for rival in rivals:
            loss = row.time_ms / rival.time_ms if row.time_ms and rival.time_ms else None
            if self._policy.out_of_domain:
                is_safe = loss is None or loss < _MAX_LOSS_TO_A_RIVAL
            else:
                is_safe = loss is not None and loss <= 1 / CLEAR_LOSS
            if not is_safe:
                raise NoSafeGuess(f"{rival.solver} may win, and the model has not seen it")
