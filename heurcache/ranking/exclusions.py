"""What must never be launched for one problem, whether or not its ranking lists it."""

from collections.abc import Sequence
from typing import NamedTuple

from heurcache.families.base import Candidate, Rules
from heurcache.families.conditions import Facts
from heurcache.model.errata import Erratum, forbidden


class Exclusions(NamedTuple):
    """The errata and the launch rules that apply to one problem. It can be pickled.

    A ranking only moves such configurations down, or leaves them out. Code that goes on to launch
    more than the first pick must skip them, since one that gives wrong numbers may well be the
    fastest. What a model merely estimates, such as a limit learnt from a table, excludes nothing.
    """

    solver: str | None
    errata: Sequence[Erratum]
    # `None` if the problem's family has no rules for configurations.
    rules: Rules | None
    arch: str
    # The features of the problem that the rules read.
    features: Facts

    def among(self, configs: Sequence[Candidate]) -> dict[int, str]:
        """Return the position of each configuration that is excluded, with the reason."""
        reasons = {}
        if self.rules is not None:
            for position, config in enumerate(configs):
                if isinstance(verdict := self.rules.screen(self.arch, config, self.features), str):
                    reasons[position] = verdict
        return reasons | forbidden(self.errata, self.solver, configs)
