"""Combining single runs into one record for each problem."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from heurcache.families.base import Record


def combine_runs(
    problems: Sequence[Mapping[str, Any]],
    configs: Sequence[Mapping[str, Any]],
    problem_of_run: ArrayLike,
    config_of_run: ArrayLike,
    times_ms: NDArray[np.float64] | None,
) -> list[Record]:
    """Return a record for each problem that has a run.

    Run `i` tried `configs[config_of_run[i]]` on `problems[problem_of_run[i]]` and took
    `times_ms[i]`, which is infinite for a failure. If `times_ms` is `None`, each run is a winner.
    Runs of the same configuration on the same problem are combined. The records keep the order of
    `problems`, and their candidates keep the order of `configs`.
    """
    pair_numbers = np.multiply(problem_of_run, len(configs)) + np.asarray(config_of_run)
    pairs, pair_of_run = np.unique(pair_numbers, return_inverse=True)
    problem_of_pair, config_of_pair = np.divmod(pairs, len(configs))
    candidates = [configs[index] for index in config_of_pair.tolist()]
    medians = None if times_ms is None else _median_times(pair_of_run, times_ms)

    # The pairs are sorted by problem, so each problem's pairs are one slice.
    boundaries = np.searchsorted(problem_of_pair, np.arange(len(problems) + 1)).tolist()
    records = []
    for problem, (start, stop) in zip(problems, pairwise(boundaries), strict=True):
        if start < stop:
            times = None if medians is None else tuple(medians[start:stop].tolist())
            records.append(Record(problem, tuple(candidates[start:stop]), times))
    return records


def describe_counts(records: Sequence[Record]) -> str:
    """Count the problems, configurations and timings in records that `combine_runs` returned."""
    # Such records share one object for each distinct configuration.
    config_count = len({id(config) for record in records for config in record.candidates})
    pair_count = sum(len(record.candidates) for record in records)
    text = f"{len(records)} problems, {config_count} configurations, {pair_count}"
    if all(record.times_ms is None for record in records):
        return f"{text} winners"
    failures = sum((record.times_ms or ()).count(math.inf) for record in records)
    return f"{text} timings ({failures} failed)" if failures else f"{text} timings"


def _median_times(
    pair_of_run: NDArray[np.intp], times_ms: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return each pair's median over its successful runs, or infinity if most of them failed."""
    # Sorting by pair and then by time puts each pair's successes before its failures.
    sorted_times = times_ms[np.lexsort((times_ms, pair_of_run))]
    run_counts = np.bincount(pair_of_run)
    success_counts = np.bincount(pair_of_run[np.isfinite(times_ms)], minlength=len(run_counts))
    starts = np.cumsum(run_counts) - run_counts
    lower_middle = sorted_times[starts + np.maximum(success_counts - 1, 0) // 2]
    upper_middle = sorted_times[starts + success_counts // 2]
    return np.where(2 * success_counts >= run_counts, lower_middle / 2 + upper_middle / 2, np.inf)
