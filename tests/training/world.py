"""A made-up device whose best solver follows a simple rule, and helpers to train on it."""

import itertools

from heurcache import ConvProblem
from heurcache.devices.names import arch_of_database
from heurcache.evaluation.judging import judge
from heurcache.evaluation.scoring import summarise
from heurcache.families.base import Record
from heurcache.families.conv import CONV
from heurcache.formats.base import Dataset
from heurcache.ranking.ranker import Ranker

# Settings that train a tiny network in a moment.
QUICK = {"hidden": (24, 15), "steps": 120, "batch": 64, "rate": 0.02}
NAMES = {"forward": "Fwd", "backward_data": "Bwd", "backward_weights": "Wrw"}


def conv(channels=64, batch=8, side=3, **options):
    return ConvProblem((batch, channels, 28, 28), (64, channels, side, side), **options)


def records(direction="forward", channels=range(16, 400, 16), slow=1.0):
    """`Small` wins up to a batch of 8 and `Large` above it; `Gemm...1x1` wins where it applies."""
    name, found = NAMES[direction], []
    for count, batch, side in itertools.product(channels, (1, 4, 32, 128), (1, 3)):
        work = slow * count * batch / 1000
        times = {f"ConvSmall{name}": work * batch / 10, f"ConvLarge{name}": work}
        if side == 1:
            times[f"Gemm{name}1x1"] = min(times.values()) / 2
        problem = conv(count, batch, side, direction=direction)
        found.append(Record(problem, tuple(times), tuple(times.values())))
    return found


def dataset(found, name="db", solver=None):
    return Dataset(CONV, (name,), solver, found, arch_of_database(name))


def score_model(model, found):
    return summarise(judge(Ranker(model), found))


def write_find_db(path, found):
    path.parent.mkdir(exist_ok=True)
    lines = (
        f"{problem.key}=" + ";".join(f"{n}:{t},0,algo" for n, t in zip(names, times, strict=True))
        for problem, names, times in found
    )
    path.write_text("\n".join(lines) + "\n")
    return path
