"""A caller's own list of candidates, encoded once and reused."""

from collections.abc import Hashable, Sequence

import numpy as np

from heurcache.families.conditions import Conditions, Facts, violations
from heurcache.model.catalog import Catalog, group_equal, misfit
from heurcache.model.graph import Floats
from heurcache.model.metadata import Candidate
from heurcache.model.network import Encodings, Network
from heurcache.model.recipes import ConfigRecipe, Unencodable


class Pool:
    """Never changed once built. Positions are those in the caller's list."""

    def __init__(
        self,
        candidates: Sequence[Candidate],
        keys: Sequence[Hashable],
        catalog: Catalog,
        recipe: ConfigRecipe,
        network: Network,
    ) -> None:
        self._network = network
        self.size = len(candidates)
        self.unencodable: dict[int, str] = {}
        held: dict[int, int] = {}
        novel: dict[int, Sequence[float]] = {}
        rules: list[Conditions] = [{}] * self.size
        for position, (candidate, key) in enumerate(zip(candidates, keys, strict=True)):
            index = catalog.index.get(key)
            if index is not None:
                held[position] = index
                rules[position] = catalog.known[index].requires
                continue
            try:
                novel[position] = recipe.row(candidate)
                rules[position] = recipe.requires(candidate)
            except Unencodable as error:
                self.unencodable[position] = f"cannot be encoded: {error}"
        self._rules = [group for group in group_equal(rules) if group[0]]
        # Known candidates alone can be read out of the head's values, bit for bit the same.
        self._columns: list[int] | None = None
        if network.has_head and not novel:
            columns = [held.get(position, 0) for position in range(self.size)]
            starts = range(0, network.known_width, len(catalog.names))
            self._columns = [start + column for start in starts for column in columns]
        else:
            self._encodings = self._encode(held, novel, recipe)

    def values(self, features: Floats) -> Floats:
        """Return each problem's values for these candidates, as `Network` defines them."""
        if self._columns is None:
            values = self._network.values(features, self._encodings)
        elif len(features) == 1:
            row = self._network.input.run_one(features.tobytes(), self._network.known_width)
            values = np.frombuffer(row, np.float32).take(self._columns)[None]
        else:
            values = self._network.known_values(features).take(self._columns, axis=1)
        if self.unencodable:
            values.reshape(len(values), -1, self.size)[:, :, list(self.unencodable)] = 0
        return values

    def misfits(self, facts: Facts) -> dict[int, str]:
        """Return the candidates whose own requirements the problem breaks, with the reason."""
        found: dict[int, str] = {}
        for requires, positions in self._rules:
            if broken := violations(requires, facts):
                found.update(dict.fromkeys(positions, misfit(broken)))
        return found

    def _encode(
        self, held: dict[int, int], novel: dict[int, Sequence[float]], recipe: ConfigRecipe
    ) -> Encodings:
        known = self._network.known
        parts = [(list(held), known.take(list(held.values())))]
        if novel:
            with np.errstate(all="ignore"):
                features = recipe.features(np.array(list(novel.values()), np.float32))
            parts.append((list(novel), self._network.encode_configs(features)))
        tables = [np.zeros((self.size, m.shape[1]), np.float32) for m in known if m is not None]
        for positions, encodings in parts:
            for table, rows in zip(tables, encodings, strict=False):
                table[positions] = rows
        for table in tables:
            for position in np.flatnonzero(~np.isfinite(table).all(axis=1)).tolist():
                self.unencodable[position] = "cannot be encoded: its values overflow the encoder"
                table[position] = 0
        return Encodings(*tables)
