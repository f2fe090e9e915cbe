"""Which candidates a problem's ranking shows, and which of them it marks down.

Of the model's own candidates, a ranking leaves out those that cannot run. Of a caller's
candidates it shows every one, and marks down those that cannot run.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from heurcache._runtime.arrays import Floats
from heurcache.devices.names import ANY, gpu_of
from heurcache.errors import NothingToRank
from heurcache.families.base import Candidate, Test
from heurcache.families.conditions import Facts
from heurcache.model.errata import Erratum, forbidden
from heurcache.model.pair_scorer import Indexes
from heurcache.model.recipes.base import Unencodable
from heurcache.ranking.candidates import CandidateList, PassedCandidates
from heurcache.ranking.exclusions import Exclusions
from heurcache.ranking.reasons import PENALTIES, UNSCORED, Reason, ReasonKind, reasons_of_kind


@dataclass(frozen=True, slots=True, eq=False)
class Eligibility:
    """What the rules and the errata say about a list of candidates, for one kind of problem.

    All problems of that kind share it, as do threads, so nothing in it is ever changed. Every
    index is an index into `names`.
    """

    candidates: CandidateList
    # The names in the list, followed by any kernels that may run but that the model never heard
    # of. A row of the model's values has no columns for those.
    names: Sequence[Candidate]
    # The kernel that each name stands for. It is empty if the model does not go by kernel rules.
    kernels: Sequence[str]
    # The candidates that the ranking shows, in the order that breaks ties.
    shown: Sequence[int]
    # Those of `shown` that the model has to score.
    to_score: Indexes
    # For each candidate that is marked down, why, and what is subtracted from its score.
    reasons: dict[int, Reason]
    penalties: dict[int, float]
    # The model's own candidates that a rule keeps from being shown, each with the cause.
    barred: dict[int, str]
    # The rules that depend on a problem's sizes, which each problem must therefore still pass.
    tests: dict[int, Test]
    # The candidates that may run, but for which the model has no score.
    unknown: list[int]
    # The shown kernels that should lead only where they are known to win, like the naive solver.
    last_resorts: list[int]
    # The errata that apply to this kind of problem.
    errata: Sequence[Erratum]
    # Whether the model's marks can be trusted for these candidates. See `may_hide_winner`.
    winner_filter_is_valid: bool = False

    def measured_winner(self, problem: Any) -> int | None:
        """Return the candidate that won when this very problem was measured, if it is listed."""
        candidates = self.candidates
        network, arch = candidates.network, candidates.device.arch
        if network.winners is None or network.metadata.arch not in (arch.name, ANY.name):
            return None
        index = network.winners.find(network.address(problem), arch.compute_units)
        if index is None or candidates.passed is None:
            return index
        return candidates.passed.positions.get(index)

    def exclusions(self, problem: Any) -> Exclusions:
        """Return what must not be launched for a problem of this kind."""
        network = self.candidates.network
        rules, facts = network.family.rules, network.input.facts(problem)
        return Exclusions(
            solver=network.metadata.solver,
            errata=self.errata,
            rules=rules if rules.config_features else None,
            arch=self.candidates.device.arch.name,
            features={name: facts[name] for name in rules.config_features if name in facts},
        )

    def may_hide_winner(self, problem: Any) -> bool:
        """Say whether the problem may have a measured winner that lacks the top score.

        Looking a winner up is slow. A model therefore stores a mark for each measured problem on
        which its scores pick another candidate, and a problem without a mark needs no look-up.
        """
        network = self.candidates.network
        if network.winners is None:
            return False
        if not self.winner_filter_is_valid:
            return True
        return network.winners.is_marked(network.marked_row(problem))


class _Findings(NamedTuple):
    """What each source of rules says about the candidates, by index."""

    cannot_run: dict[int, str]
    # These seem too large for the GPU's shared memory. That is only an estimate, so they are
    # marked down and never left out.
    too_large: dict[int, str]
    forbidden: dict[int, str]
    tests: dict[int, Test]


class Screening:
    """Works out the `Eligibility` of one list of candidates. Threads may share it."""

    def __init__(self, candidates: CandidateList) -> None:
        self._candidates = candidates
        self._network = network = candidates.network
        self._rules = candidates.rules
        self._arch = candidates.device.arch.name
        self._gpu = gpu_of(candidates.device.arch)
        self._kernels: list[str] = []
        self._screened_kernels: dict[int, str] = {}
        self._last_resorts: list[int] = []
        self._absent: dict[int, str] = {}
        if network.metadata.rules is not None:
            self._kernels = list(map(network.kernel, candidates.catalog.names))
            for index, kernel in enumerate(self._kernels):
                if kernel in network.metadata.rules.absent:
                    self._absent[index] = "this build of the library never lists it"
                # A kernel that ran in training where the rules said it could not is exempt.
                elif kernel not in network.metadata.rules.overruled:
                    self._screened_kernels[index] = kernel
                if self._rules.is_last_resort(kernel):
                    self._last_resorts.append(index)
        self._config_rows = self._rows_for_shared_memory()

    def facts_read(self) -> list[str]:
        """Name the facts that the result depends on, apart from the kernel rules and errata."""
        network = self._network
        facts = [*self._candidates.catalog.tested, *network.family.rules.config_features]
        limits = network.metadata.limits
        if self._config_rows is not None and limits and limits.bits:
            facts.append(limits.bits)
        return facts

    def screen(self, problem: Any, facts: Facts, errata: Sequence[Erratum]) -> Eligibility:
        """Return a problem's eligibility under `errata`, which are those that apply to it.

        Raises `NothingToRank` if the ranking would be empty.
        """
        findings = self._apply_rules(problem, facts, errata)
        passed = self._candidates.passed
        if passed is None:
            return self._of_own_candidates(problem, facts, errata, findings)
        return self._of_passed_candidates(passed, facts, errata, findings)

    def _apply_rules(self, problem: Any, facts: Facts, errata: Sequence[Erratum]) -> _Findings:
        network, names = self._network, self._candidates.catalog.names
        cannot_run = dict(self._absent)
        tests: dict[int, Test] = {}
        for index, kernel in self._screened_kernels.items():
            verdict = self._rules.screen(self._arch, kernel, problem)
            if isinstance(verdict, str):
                cannot_run[index] = verdict
            elif verdict is not None:
                tests[index] = verdict
        config_rules = network.family.rules
        if config_rules.config_features:
            for index, config in enumerate(names):
                if isinstance(verdict := config_rules.screen(self._arch, config, facts), str):
                    cannot_run[index] = verdict
        too_large: dict[int, str] = {}
        if network.measured_range and self._gpu and self._config_rows is not None:
            too_large = network.measured_range.too_large(self._gpu, self._config_rows, facts)
        ruled_out = forbidden(errata, network.metadata.solver, names)
        return _Findings(cannot_run, too_large, ruled_out, tests)

    def _of_own_candidates(
        self, problem: Any, facts: Facts, errata: Sequence[Erratum], findings: _Findings
    ) -> Eligibility:
        catalog = self._candidates.catalog
        scored = catalog.offered(facts, findings.cannot_run, self._last_resorts)
        if not scored:
            cause = catalog.why_none(facts, findings.cannot_run)
            raise NothingToRank(f"nothing to rank for {problem}: {cause}")
        tests = {index: findings.tests[index] for index in scored if index in findings.tests}

        unscored = self._unscored_kernels(problem, scored, errata)
        for index, kernel in unscored.items():
            if callable(test := self._rules.screen(self._arch, kernel, problem)):
                tests[index] = test
        new_names = [kernel for index, kernel in unscored.items() if index >= len(catalog.names)]

        too_large = {i: findings.too_large[i] for i in scored if i in findings.too_large}
        # Where a candidate has several reasons, the last one counts.
        reasons = {
            **reasons_of_kind(ReasonKind.CANNOT_RUN, too_large),
            **reasons_of_kind(ReasonKind.ERRATUM, findings.forbidden),
            **dict.fromkeys(unscored, UNSCORED),
        }
        return Eligibility(
            candidates=self._candidates,
            names=(*catalog.names, *new_names) if new_names else catalog.names,
            kernels=[*self._kernels, *new_names] if new_names else self._kernels,
            shown=[*scored, *unscored],
            to_score=np.array(scored, np.intp),
            reasons=reasons,
            penalties=_penalties(reasons),
            barred=findings.cannot_run,
            tests=tests,
            unknown=list(unscored),
            last_resorts=[index for index in self._last_resorts if index in scored],
            errata=errata,
        )

    def _of_passed_candidates(
        self, passed: PassedCandidates, facts: Facts, errata: Sequence[Erratum], findings: _Findings
    ) -> Eligibility:
        catalog = self._candidates.catalog
        cannot_run = findings.too_large | catalog.misfits(facts) | findings.cannot_run
        # That a kernel cannot run tells the user more than that the model cannot encode it.
        unencodable = {
            index: text
            for index, text in passed.unencodable.items()
            if index not in findings.cannot_run
        }
        # Where a candidate has several reasons, the last one counts.
        reasons = {
            **reasons_of_kind(ReasonKind.OUTSIDE_MEASURED, passed.outside),
            **reasons_of_kind(ReasonKind.CANNOT_RUN, cannot_run),
            **reasons_of_kind(ReasonKind.UNENCODABLE, unencodable),
            **reasons_of_kind(ReasonKind.ERRATUM, findings.forbidden),
        }
        unknown = [
            index
            for index in unencodable
            if index in self._screened_kernels and index not in findings.forbidden
        ]
        return Eligibility(
            candidates=self._candidates,
            names=catalog.names,
            kernels=self._kernels,
            shown=list(range(len(catalog.names))),
            to_score=np.arange(len(catalog.names)),
            reasons=reasons,
            # A candidate without an encoding has no score, whichever reason is shown for it.
            penalties=_penalties(reasons) | dict.fromkeys(passed.unencodable, math.inf),
            barred={},
            tests=findings.tests,
            unknown=unknown,
            last_resorts=self._last_resorts,
            errata=errata,
        )

    def _unscored_kernels(
        self, problem: Any, scored: Sequence[int], errata: Sequence[Erratum]
    ) -> dict[int, str]:
        """Find the kernels that may run, although the model never saw them run such a problem.

        They are returned by index. One that the model does not hold gets the next unused index.
        """
        metadata, indexes = self._network.metadata, self._candidates.catalog.index
        if metadata.rules is None or metadata.solver is not None:
            return {}
        kernels = self._rules.kernels_for(self._arch, problem, self._kernels)
        kernels = [kernel for kernel in kernels if kernel not in metadata.rules.absent]
        ruled_out = forbidden(errata, None, kernels)
        unscored: dict[int, str] = {}
        unused_index = len(indexes)
        for position, kernel in enumerate(kernels):
            index = indexes.get(kernel)
            if index in scored or position in ruled_out or self._rules.is_last_resort(kernel):
                continue
            if index is None:
                index = unused_index
                unused_index += 1
            unscored[index] = kernel
        return unscored

    def _rows_for_shared_memory(self) -> Floats | None:
        """Return each candidate's parameters, if the model can estimate shared memory from them."""
        limits, recipe = self._network.metadata.limits, self._network.config
        names = self._candidates.catalog.names
        if not (limits and limits.slack and self._gpu and names):
            return None
        rows: list[Sequence[float]] = []
        for name in names:
            try:
                rows.append(recipe.row(name))
            except Unencodable:
                rows.append([0] * len(recipe.params))
        return np.array(rows, np.float32)


def _penalties(reasons: dict[int, Reason]) -> dict[int, float]:
    return {index: PENALTIES[reason.kind] for index, reason in reasons.items()}
