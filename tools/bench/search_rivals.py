"""Fully timed search spaces, and other tuners replayed on them, for `search.py`.

A run is the list of the candidates that a tuner timed, as indexes and in order. Only the first
timing of a candidate counts, so a rival pays nothing for a repeat or for a combination of values
that lies outside the space.
"""

import json
import math
import random
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from heurcache.formats.tables.table import read_mappings

KERNEL_TUNER_STRATEGIES = (
    *("bayes_opt", "genetic_algorithm", "diff_evo", "dual_annealing", "pso"),
    *("simulated_annealing", "greedy_ils", "hybrid_vndx", "adaptive_tabu_greywolf"),
)
_TIE_BREAK = 1e-6

Run = list[int]


class Space(NamedTuple):
    """Every configuration of a kernel, with its time on one device, or `inf` if it failed."""

    kernel: str
    device: str
    candidates: list[dict[str, Any]]
    times_ms: NDArray[np.float64]

    def values(self) -> dict[str, list[Any]]:
        """Return the distinct values of each parameter, in ascending order."""
        return {
            name: sorted({candidate[name] for candidate in self.candidates})
            for name in self.candidates[0]
        }


def read_space(path: Path) -> Space:
    """Read `KERNEL.DEVICE.csv.xz`. Its columns are parameters, unless their names end in `_ms`."""
    rows = read_mappings(path)
    names = [name for name in rows[0] if not name.endswith("_ms")]
    rows.sort(key=lambda row: [row[name] for name in names])
    candidates = [{name: row[name] for name in names} for row in rows]
    times_ms = [math.inf if isinstance(row["time_ms"], str) else row["time_ms"] for row in rows]
    kernel, device = path.name.split(".")[:2]
    return Space(kernel, device, candidates, np.array(times_ms))


def tpe(space: Space, seeds: Sequence[int], budget: int) -> list[Run]:
    """Replay Optuna's TPE, once for each seed.

    TPE proposes the position of a value for each parameter. That combination may be no candidate,
    or may have been timed already, so the nearest untimed candidate is timed in its place.
    """
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    varying = {name: values for name, values in space.values().items() if len(values) > 1}
    ranges = {
        name: optuna.distributions.IntDistribution(0, len(values) - 1)
        for name, values in varying.items()
    }
    positions = np.array(
        [
            [values.index(candidate[name]) for name, values in varying.items()]
            for candidate in space.candidates
        ]
    )
    weights = 1 / positions.max(axis=0)
    runs = []
    for seed in seeds:
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
        tie_breaks = np.random.default_rng(seed).random(len(positions)) * _TIE_BREAK
        run: Run = []
        for _ in range(budget):
            proposal = study.ask(dict(ranges))
            # The proposal itself is discarded, and the study is told what was really timed.
            study.tell(proposal, state=optuna.trial.TrialState.FAIL)
            proposed = [proposal.params[name] for name in varying]
            distances = np.abs(positions - proposed) @ weights + tie_breaks
            distances[run] = np.inf
            index = int(distances.argmin())
            run.append(index)
            timed = optuna.create_trial(
                params=dict(zip(varying, positions[index].tolist(), strict=True)),
                distributions=dict(ranges),
                value=float(space.times_ms[index]),
            )
            study.add_trial(timed)
        runs.append(run)
    return runs


def kernel_tuner(strategy: str, space: Space, seeds: Sequence[int], budget: int) -> list[Run]:
    """Replay one of Kernel Tuner's strategies with its default options, once for each seed."""
    from kernel_tuner import interface, util

    names = list(space.candidates[0])
    index_of = {tuple(config.values()): index for index, config in enumerate(space.candidates)}
    runs: list[Run] = []

    class EverySeed:
        """Runs all the seeds in one call, since building the space costs more than a run does."""

        def tune(self, searchspace: Any, runner: Any, options: Any) -> list[Any]:
            for seed in seeds:
                random.seed(seed)
                np.random.seed(seed)
                runner.visited_results.clear()
                options["budget"] = util.TuningBudget(None, budget)
                results: list[Any] = []
                # Some strategies stop early. They are started again, as a user would do.
                while not options["budget"].is_done():
                    results += interface.strategy_map[strategy].tune(searchspace, runner, options)
                timed = [index_of[tuple(result[name] for name in names)] for result in results]
                runs.append(list(dict.fromkeys(timed)))
            return []

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        simulate(space, Path(folder), strategy=EverySeed(), strategy_options={"max_fevals": budget})
    return runs


def simulate(space: Space, folder: Path, **options: Any) -> Any:
    """Call `tune_kernel` with `options`, in the mode in which it replays the times of `space`."""
    from constraint import FunctionConstraint
    from kernel_tuner import tune_kernel

    values = space.values()
    records = {}
    for candidate, time_ms in zip(space.candidates, space.times_ms.tolist(), strict=True):
        result = time_ms if time_ms < math.inf else "RuntimeFailedConfig"
        records[",".join(map(str, candidate.values()))] = {**candidate, "time": result}
    cache = {
        "device_name": space.device,
        "kernel_name": space.kernel,
        "problem_size": [1],
        "tune_params_keys": list(values),
        "tune_params": values,
        "cache": records,
    }
    cache_path = folder / "cache.json"
    cache_path.write_text(json.dumps(cache, indent=0))
    combinations = {tuple(candidate.values()) for candidate in space.candidates}
    return tune_kernel(
        kernel_name=space.kernel,
        kernel_source="",
        problem_size=(1,),
        arguments=[],
        tune_params=values,
        restrictions=[FunctionConstraint(lambda *given: given in combinations)],
        cache=str(cache_path),
        lang="CUDA",
        simulation_mode=True,
        quiet=True,
        **options,
    )
