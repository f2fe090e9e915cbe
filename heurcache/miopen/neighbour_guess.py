"""A guess from the problems that this MIOpen has measured, with a model's help if there is one."""

import math
from collections.abc import Callable, Collection, Sequence
from itertools import chain

from heurcache.families.conv import CONV
from heurcache.miopen import neighbours as regression
from heurcache.miopen.measurements import Measurements
from heurcache.miopen.model_guess import ModelGuesser
from heurcache.miopen.neighbours import Location, Neighbour
from heurcache.miopen.records import Guess, NoSafeGuess, RecordBuilder

# A guess is written if its pick is expected to lose at most this share of time. Most guesses are
# far surer, so on average they lose much less.
MAX_EXPECTED_LOSS = 0.045
# A fall-back is listed if it is expected to take at most 1.35 times as long as the pick.
_MAX_FALL_BACK_LOG_RATIO = 0.3
# A model is not consulted until this many neighbours can show its errors.
MIN_NEIGHBOURS_FOR_MODEL = 2


def guess_from_neighbours(
    builder: RecordBuilder,
    location: Location,
    neighbours: Sequence[Neighbour],
    measurements: Measurements,
    model: ModelGuesser | None,
    forbidden_among: Callable[[list[str]], Collection[str]],
) -> Guess:
    """Return the record for the builder's problem, or raise `NoSafeGuess`.

    `forbidden_among` gives those of some solvers that the user's errata forbid for the problem.
    """
    problem, can_run = builder.problem, measurements.can_run
    timed = dict.fromkeys(chain.from_iterable(neighbour.times_ms for neighbour in neighbours))
    untimed = [solver for solver in measurements.possible_solvers(problem) if solver not in timed]
    forbidden = forbidden_among([*timed, *untimed])

    def competes(solver: str) -> bool:
        return solver not in forbidden and can_run(solver, problem) and builder.may_fit(solver)

    # Where Find could have tried a solver and never listed it, this build lacks it or it is slow.
    for solver in untimed:
        has_had_a_chance = any(neighbour.could_run(solver, can_run) for neighbour in neighbours)
        if not has_had_a_chance and competes(solver):
            raise NoSafeGuess(f"{solver} may win, and no problem that it can run has been measured")
    competitors = list(filter(competes, timed))
    comparable, competitor_set = [], set(competitors)
    for neighbour in neighbours:
        unlisted = competitor_set - neighbour.times_ms.keys()
        lists_any = len(unlisted) < len(competitors)
        if lists_any and all(neighbour.could_run(solver, can_run) for solver in unlisted):
            comparable.append(neighbour)
    if not comparable:
        raise NoSafeGuess("no measured problem is run by the same solvers")
    predicted_ms = []
    if model is not None and len(comparable) >= MIN_NEIGHBOURS_FOR_MODEL:
        problems = [*(neighbour.problem for neighbour in comparable), problem]
        predicted_ms = list(map(model.predicted_ms, problems))
    estimate = regression.estimate(location, competitors, comparable, predicted_ms)
    if estimate.expected_loss > MAX_EXPECTED_LOSS:
        raise NoSafeGuess("the nearest measured problems do not tell which solver wins")
    nearest = comparable[0]
    pick_ms = min(nearest.times_ms.values()) * CONV.flops(problem) / CONV.flops(nearest.problem)
    order = [
        (solver, pick_ms * math.exp(log_ratio))
        for solver, log_ratio in estimate.log_ratios.items()
        if log_ratio <= _MAX_FALL_BACK_LOG_RATIO
    ]
    source = "the model and the" if estimate.uses_model else "the"
    return builder.build(order, f"{source} nearest measured problems pick")
