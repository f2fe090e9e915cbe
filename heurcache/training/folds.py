"""Splitting datasets into folds, so that a model can be scored on problems it has not seen.

Problems are split by group, not one by one. A group holds near-duplicates, such as one layer at
several batch sizes, which would flatter a model if some were trained on and the others scored.
"""

import hashlib
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from heurcache.families.base import Family, Problem
from heurcache.formats.base import Dataset
from heurcache.formats.records import is_usable
from heurcache.training.learners.base import Learner, TooFewRecords, TrainingJob

FOLDS = 5

# With fewer groups than this, the score on a single fold is mostly chance.
_FEW_GROUPS = 100


def fold(family: Family, problem: Problem) -> int:
    """Return the problem's fold, which is the same in every run and on every machine."""
    return _fold_of_group(family.group(problem))


def split(datasets: Sequence[Dataset], held: int) -> tuple[list[Dataset], list[Dataset]]:
    """Return the datasets without the records of fold `held`, and then with only those records."""
    training, held_out = [], []
    for dataset in datasets:
        training_records, held_out_records = [], []
        for record in dataset.records:
            if _fold_of_group(dataset.group(record.problem)) == held:
                held_out_records.append(record)
            else:
                training_records.append(record)
        training.append(dataset._replace(records=training_records))
        held_out.append(dataset._replace(records=held_out_records))
    return training, held_out


def folds_for(job: TrainingJob, own: Sequence[Dataset], learner: type[Learner]) -> list[int]:
    """Return the folds to hold out, one after another. Raises `TooFewRecords`.

    The result is empty if nothing can be held out and the learner accepts that.
    """
    group_sizes = Counter(
        dataset.group(record.problem)
        for dataset in own
        for record in dataset.records
        if is_usable(record)
    )
    records, groups = group_sizes.total(), len(group_sizes)
    noun = own[0].group_noun
    model = "a solver model" if job.solver is None else f"a model of {job.solver}"
    if records < learner.min_records or groups < learner.min_groups:
        raise TooFewRecords(
            f"too few records to train {model}: {records} with two or more times or a tuned "
            f"winner, in {groups} {noun}s. It needs {learner.min_records} in "
            f"{learner.min_groups} {noun}s, and does well from a few hundred."
        )

    folds = sorted(set(map(_fold_of_group, group_sizes)))
    if len(folds) < 2:
        if not learner.min_groups:
            return []
        raise TooFewRecords(
            f"too few {noun}s to train {model}: all {groups} fall in one fifth of the split, "
            f"so none can be held out. Add records of other {noun}s."
        )

    # A table that names only winners is quick to learn, so holding out every fold costs little.
    is_quick = own[0].family.is_tabular and all(
        record.times_ms is None for record in own[0].records
    )
    if records < learner.cross_validate_below or (is_quick and groups < _FEW_GROUPS):
        return folds
    return folds[:1]


@lru_cache(maxsize=2**14)
def _fold_of_group(group: str) -> int:
    return int.from_bytes(hashlib.sha256(group.encode()).digest()[:8], "big") % FOLDS
