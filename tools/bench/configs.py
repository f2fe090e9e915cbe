"""Score the configuration models on unseen layers beside two rivals, and check what they offer.

    python tools/bench/configs.py --data DIR [--train] [PATTERN ...]

It reads the held-out scores that the packaging run left in models/, or with --train holds out
every fifth of the layers in turn, afresh. Then it ranks each recorded winner's problem with the
shipped model. Exit status: 0 done, 1 a winner breaks a rule read from its name or does not come
back first, 2 bad input.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

import numpy as np

from heurcache.cli._output import BAD_INPUT, CHECK_FAILED, complain, say
from heurcache.errors import HeurcacheError, InvalidInput
from heurcache.evaluation.judging import rank_each
from heurcache.families.base import Candidate, Record
from heurcache.families.conditions import all_hold
from heurcache.families.conv.convolution import conv_rows, form_of
from heurcache.formats.base import Dataset
from heurcache.model.model import load_model, metadata_of
from heurcache.model.package import unpack
from heurcache.model.recipes.instance import demands
from heurcache.ranking.ranker import Ranker
from heurcache.training.folds import folds_for, split
from heurcache.training.learners.base import TrainingJob
from heurcache.training.learners.config import ConfigLearner
from heurcache.training.learners.config.winner_table import solver_requires
from heurcache.training.manifest import Entry, build, read_manifest

ROOT = Path(__file__).resolve().parents[2]

_NEIGHBOURS = 100
_AT_ONCE = 512


def nearest_winners(learnt: Sequence[Record], asked: Sequence[Record]) -> Iterator[list[Candidate]]:
    """Yield for each asked problem the winners of the nearest ones, by the logs of their sizes."""
    known, wanted = (
        np.log2(np.maximum(conv_rows([one.problem for one in some]), 0.5))
        for some in (learnt, asked)
    )
    norms, count = np.square(known).sum(axis=1), min(_NEIGHBOURS, len(learnt))
    for start in range(0, len(wanted), _AT_ONCE):
        for distances in norms - 2 * wanted[start : start + _AT_ONCE] @ known.T:
            near = np.argpartition(distances, count - 1)[:count]
            yield [learnt[i].candidates[0] for i in near[np.argsort(distances[near])].tolist()]


def nearest_places(ranker: Ranker, learnt: Sequence[Record], asked: Sequence[Record]) -> list[int]:
    """Return each winner's place, up to 6, among its neighbours' winners that the model offers.

    Neighbours have the same direction and type, where any problem has.
    """
    forms: dict[object, tuple[list[Record], list[Record]]] = defaultdict(lambda: ([], []))
    for side, records in enumerate((learnt, asked)):
        for record in records:
            form = form_of(record.problem)
            forms[form.direction, form.dtypes][side].append(record)
    places = []
    for alike, some in (pair for pair in forms.values() if pair[1]):
        rankings = rank_each(ranker, [record.problem for record in some])
        neighbours = nearest_winners(alike or learnt, some)
        for record, ranking, winners in zip(some, rankings, neighbours, strict=True):
            offered, winner = set(ranking.names if ranking else ()), record.candidates[0]
            five = [one for one in dict.fromkeys(winners) if one in offered][:5]
            places.append(five.index(winner) + 1 if winner in five else 6)
    return places


def faults(ranker: Ranker, own: Sequence[Dataset]) -> tuple[int, int, int]:
    """Count the winners, those that their own name rules out, and those not given back first."""
    requires, read = solver_requires(str(own[0].solver)), cache(demands)
    records = [record for dataset in own for record in dataset.records]
    broken = sum(
        not all_hold({**requires, **read(names[0])}, problem.facts())
        for problem, names, _ in records
    )
    newest = {problem: names[0] for problem, names, _ in reversed(records)}
    lost = sum(
        not (ranking and ranking.measured and ranking.best == winner)
        for winner, ranking in zip(newest.values(), rank_each(ranker, list(newest)), strict=True)
    )
    return len(records), broken, lost


def report(entries: Sequence[Entry], afresh: bool) -> int:
    say("| model | database | winners | model | nearest | popular | in domain |")
    say("|---|---|--:|--:|--:|--:|--:|")
    totals = np.zeros(3, int)
    for entry in entries:
        model = load_model(ROOT / "models" / entry.name)
        ranker = Ranker(model)
        own = [one for one in entry.read(entry.data) if one.solver == entry.solver]
        places: dict[str, list[int]] = defaultdict(list)
        for held in folds_for(TrainingJob(entry.arch, entry.solver), own, ConfigLearner):
            kept, tests = split(own, held)
            learnt = [record for one in kept for record in one.records]
            for test in tests:
                places[test.name] += nearest_places(ranker, learnt, test.records)
        for score in (unpack(build(entry)).metadata if afresh else metadata_of(model)).held_out:
            ours, popular, near = score["model"], score["fixed_order"], places[score["data"]]
            pairs = (
                (ours["top1"], ours["top5"]),
                (np.mean(np.less_equal(near, 1)), np.mean(np.less_equal(near, 5))),
                (popular["top1"], popular["top5"]),
            )
            cells = " | ".join(f"{first:.1%}, {five:.1%}" for first, five in pairs)
            say(
                f"| {entry.arch} {entry.solver} | {score['data']} | {ours['records']:,} | {cells} "
                f"| {ours['in_domain']:.0%} |"
            )
        totals += faults(ranker, own)
    winners, broken, lost = totals
    say(f"\nOf {winners:,} winners, {broken} break a rule read from their name.")
    say(f"{lost} measured problems do not get their newest winner first.")
    return CHECK_FAILED if broken or lost else 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help="as in 'gfx950.*Fwd*'")
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--train", action="store_true", help="takes minutes a model")
    options = parser.parse_args(arguments)
    if options.train:
        ConfigLearner.cross_validate_below = sys.maxsize
    try:
        entries = [
            entry
            for entry in read_manifest(ROOT / "tools" / "models.toml", options.data)
            if entry.solver
            and entry.solver.startswith("Conv")
            and any(fnmatchcase(entry.name, f"*{one}*") for one in options.patterns or [""])
        ]
        if not entries:
            raise InvalidInput(f"no configuration model matches {' or '.join(options.patterns)}")
        return report(entries, options.train)
    except HeurcacheError as error:
        complain(f"error: {error}")
        return BAD_INPUT


if __name__ == "__main__":
    sys.exit(main())
