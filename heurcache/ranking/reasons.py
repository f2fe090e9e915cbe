"""Why a candidate is marked down in a ranking, and how much that costs it."""

import math
from enum import Enum
from typing import NamedTuple


class ReasonKind(Enum):
    """The causes for which a candidate is marked down. Code tests these, and never the text."""

    OUTSIDE_MEASURED = "its parameters lie outside the ranges that the model's table measured"
    CANNOT_RUN = "it cannot run the problem, or it needs too much workspace"
    UNSCORED = "it may run the problem, but the model never saw it do so"
    UNENCODABLE = "the model cannot turn it into features"
    ERRATUM = "an erratum forbids it"


class Reason(NamedTuple):
    """The kind of cause for which one candidate is marked down, and the text that users see."""

    kind: ReasonKind
    text: str


# The reason beside a kernel that is offered although the model cannot score it.
UNSCORED = Reason(ReasonKind.UNSCORED, "the model has no score for it, and it may be faster")

# This is far beyond the spread of any model's scores, so a candidate that cannot run follows
# every candidate that can.
CANNOT_RUN_PENALTY = 1000.0
# A candidate whose score is only a guess goes between those two groups.
GUESS_PENALTY = CANNOT_RUN_PENALTY / 2

# What each kind of reason subtracts from a candidate's score.
PENALTIES = {
    ReasonKind.OUTSIDE_MEASURED: GUESS_PENALTY,
    ReasonKind.CANNOT_RUN: CANNOT_RUN_PENALTY,
    ReasonKind.UNSCORED: math.inf,
    ReasonKind.UNENCODABLE: math.inf,
    ReasonKind.ERRATUM: math.inf,
}


def reasons_of_kind(kind: ReasonKind, texts: dict[int, str]) -> dict[int, Reason]:
    """Attach one kind to the texts of several candidates, which are given by index."""
    return {index: Reason(kind, text) for index, text in texts.items()}
