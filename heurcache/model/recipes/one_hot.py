"""`one-hot-1`: candidates that are only names. The params are the names."""

from heurcache.model.metadata import Candidate, Side
from heurcache.model.recipes import ConfigRecipe, Unencodable


class OneHotConfig(ConfigRecipe):
    def __init__(self, side: Side) -> None:
        super().__init__(side)
        self._names = frozenset(self.params)

    def row(self, candidate: Candidate) -> list[float]:
        if not isinstance(candidate, str) or candidate not in self._names:
            raise Unencodable("the model does not know this candidate")
        return [float(name == candidate) for name in self.params]
