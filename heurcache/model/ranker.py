"""Ranking with one model. All per-call state is in locals."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice, repeat
from typing import TYPE_CHECKING, Any

import numpy as np

from heurcache._runtime.text import brief
from heurcache.errors import InvalidProblem, ModelCorrupt
from heurcache.families.conv.problem import ConvProblem
from heurcache.model.catalog import remember
from heurcache.model.graph import Floats
from heurcache.model.metadata import MAX_CANDIDATES, Candidate
from heurcache.model.model import Model
from heurcache.model.pool import Pool
from heurcache.model.ranking import Ranking
from heurcache.model.recipes.conv import ConvInput, ConvRecipe
from heurcache.model.slate import Slate

if TYPE_CHECKING:
    from heurcache.model.errata import Erratum

# A batch's activations then stay within the processor's second-level cache.
_BATCH = 256


class Ranker:
    """A model as one device sees it: with that device's caveats and errata."""

    def __init__(
        self, model: Model, caveats: Sequence[str] = (), errata: Sequence[Erratum] = ()
    ) -> None:
        self.model = model
        self.caveats = tuple(caveats)
        self._errata = errata
        self._catalog = catalog = model._catalog
        network = model._network
        self._by_kind = (
            isinstance(model._input, ConvRecipe) and catalog.kind_mask is not None and not errata
        )
        self._direct = self._by_kind and isinstance(model._input, ConvInput) and network.has_head
        self._mask = catalog.kind_mask or 0
        self._slates = catalog.by_kind
        self._run_one = network.input.run_one
        self._width = network.known_width

    def rank(self, problem: Any, candidates: Iterable[Candidate] | None = None) -> Ranking:
        """Rank one problem."""
        if candidates is None and self._direct and type(problem) is ConvProblem:
            slate = self._slates.get(problem._kind & self._mask) or self._own_slate(problem)
            values = self._run_one(problem._row, self._width)
            if slate.unpack:
                scores = slate.unpack(values)
                if not sum(scores) * 0.0:  # Zero, unless a score is NaN or infinite.
                    best = slate.shown_names[scores.index(max(scores))]
                    return Ranking(best, problem, slate, self, values, None)
            return self._choose([problem], [slate], np.frombuffer(values, np.float32)[None])[0]
        return self.rank_many([problem], candidates)[0]

    def rank_many(
        self, problems: Iterable[Any], candidates: Iterable[Candidate] | None = None
    ) -> list[Ranking]:
        """Rank each problem, a batch at a time."""
        if isinstance(problems, (str, bytes, Mapping)) or not isinstance(problems, Iterable):
            raise InvalidProblem(f"problems must be a sequence of problems, not {brief(problems)}")
        model, accept = self.model, self.model._input.accept
        given = () if candidates is None else _listed(candidates)
        pool = model._pool(given) if given else None
        rankings: list[Ranking] = []
        remaining = iter(problems)
        reusable: dict[object, Slate] = {}
        while batch := list(islice(remaining, _BATCH)):
            if not (self._by_kind and set(map(type, batch)) == {ConvProblem}):
                batch = [accept(problem) for problem in batch]
            if pool is None:
                slates = self._own_slates(batch)
                values = model._network.known_values(model._features(batch))
            else:
                slates = [self._given_slate(one, given, pool, reusable) for one in batch]
                values = pool.values(model._features(batch))
            rankings += self._choose(batch, slates, values)
        return rankings

    def _choose(self, problems: list[Any], slates: list[Slate], values: Floats) -> list[Ranking]:
        if not np.isfinite(values).all():
            problem = problems[int(np.isfinite(values).all(axis=1).argmin())]
            raise ModelCorrupt(f"{self.model.path}: its scores for {problem} are not finite")
        candidates = slates[0].candidates
        offsets = np.frombuffer(b"".join([slate.offset_bytes for slate in slates]), np.float32)
        scores = values[:, : len(candidates)] + offsets.reshape(len(slates), -1)
        tops = scores.argmax(axis=1)
        if self._errata:  # They may have ruled out everything that is shown.
            for row in np.flatnonzero(scores.max(axis=1) == -np.inf):
                tops[row] = slates[row].shown[0]
        bests = [candidates[top] for top in tops.tolist()]
        rows = range(len(problems))
        return list(map(Ranking, bests, problems, slates, repeat(self), repeat(values), rows))

    def _own_slates(self, problems: list[Any]) -> list[Slate]:
        if not self._by_kind:
            return [self._own_slate(problem) for problem in problems]
        find, mask = self._slates.get, self._mask
        return [find(problem._kind & mask) or self._own_slate(problem) for problem in problems]

    def _own_slate(self, problem: Any) -> Slate:
        facts = self.model._input.facts(problem)
        slate = self._catalog.slate(problem, facts)
        if self._by_kind:
            return remember(self._slates, problem._kind & self._mask, slate, self._catalog.limit)
        ruled_out = self._ruled_out(problem, facts, slate.candidates)
        if ruled_out:
            return Slate(slate.candidates, slate.shown.tolist(), misfits={}, ruled_out=ruled_out)
        return slate

    def _given_slate(
        self, problem: Any, given: Sequence[Candidate], pool: Pool, reusable: dict[object, Slate]
    ) -> Slate:
        facts = self.model._input.facts(problem)
        misfits = pool.misfits(facts)
        ruled_out = self._ruled_out(problem, facts, given)
        key = (tuple(misfits.items()), tuple(ruled_out.items()))
        if key not in reusable:
            ruled_out = pool.unencodable | ruled_out
            reusable[key] = Slate(given, range(len(given)), misfits=misfits, ruled_out=ruled_out)
        return reusable[key]

    def _ruled_out(
        self, problem: Any, facts: Mapping[str, Any], candidates: Sequence[Candidate]
    ) -> dict[int, str]:
        found: dict[int, str] = {}
        for erratum in self._errata:
            found = erratum.rules_out(problem, facts, self.model.solver, candidates) | found
        return found


def _listed(candidates: object) -> tuple[Candidate, ...]:
    if isinstance(candidates, (str, bytes, Mapping)) or not isinstance(candidates, Iterable):
        raise InvalidProblem(f"candidates must be a list of candidates, not {brief(candidates)}")
    listed = tuple(islice(candidates, MAX_CANDIDATES + 1))
    if not listed:
        raise InvalidProblem("nothing to rank: the list of candidates is empty")
    if len(listed) > MAX_CANDIDATES:
        raise InvalidProblem(f"one ranking holds at most {MAX_CANDIDATES} candidates")
    return listed
