"""What the name of one of MIOpen's solvers tells."""

from heurcache.families.conv.form import DIRECTIONS

_MARKS = {"wrw": "backward_weights", "bwd": "backward_data", "fwd": "forward"}


def directions_of(solver: str) -> list[str]:
    """Return the directions that a solver may serve: all three, unless its name says otherwise."""
    name = solver.lower()
    if name in ("fft", "convocldirectfwd"):  # The second runs backward too, despite its name.
        return list(DIRECTIONS[:2])
    return next(([direction] for mark, direction in _MARKS.items() if mark in name), [*DIRECTIONS])
