"""Fully timed search spaces, and other tuners replayed on them, for `search.py`.

A run is the indexes of the candidates that it timed, in order. Only a first timing of a listed
candidate counts, so a rival pays nothing for a repeat or for a combination outside the space.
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

KERNEL_TUNER = (
    *("bayes_opt", "genetic_algorithm", "diff_evo", "dual_annealing", "pso"),
    *("simulated_annealing", "greedy_ils", "hybrid_vndx", "adaptive_tabu_greywolf"),
)


class Space(NamedTuple):
    """`times_ms` is inf where a run failed."""

    kernel: str
    device: str
    candidates: list[dict[str, Any]]
    times_ms: NDArray[np.float64]

    def values(self) -> dict[str, list[Any]]:
        return {n: sorted({one[n] for one in self.candidates}) for n in self.candidates[0]}


def read_space(path: Path) -> Space:
    """Read `KERNEL.DEVICE.csv.xz`: parameters, then columns that end in `_ms`."""
    rows = read_mappings(path)
    names = [name for name in rows[0] if not name.endswith("_ms")]
    rows.sort(key=lambda row: [row[name] for name in names])
    times = [math.inf if isinstance(row["time_ms"], str) else row["time_ms"] for row in rows]
    kernel, device = path.name.split(".")[:2]
    return Space(kernel, device, [{n: row[n] for n in names} for row in rows], np.array(times))


def tpe(space: Space, seeds: Sequence[int], budget: int) -> list[list[int]]:
    """Optuna's TPE over each value's place. A proposal goes to the nearest untimed candidate."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    values = {name: listed for name, listed in space.values().items() if len(listed) > 1}
    ranges = {n: optuna.distributions.IntDistribution(0, len(v) - 1) for n, v in values.items()}
    places = np.array([[v.index(one[n]) for n, v in values.items()] for one in space.candidates])
    spans = places.max(axis=0)
    runs = []
    for seed in seeds:
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
        ties = np.random.default_rng(seed).random(len(places)) * 1e-6
        run: list[int] = []
        for _ in range(budget):
            trial = study.ask(dict(ranges))
            study.tell(trial, state=optuna.trial.TrialState.FAIL)  # Told below as what was timed.
            distances = np.abs(places - [trial.params[n] for n in values]) @ (1 / spans) + ties
            distances[run] = np.inf
            run.append(index := int(distances.argmin()))
            timed = dict(zip(values, places[index].tolist(), strict=True))
            study.add_trial(
                optuna.create_trial(
                    params=timed, distributions=dict(ranges), value=float(space.times_ms[index])
                )
            )
        runs.append(run)
    return runs


def kernel_tuner(name: str, space: Space, seeds: Sequence[int], budget: int) -> list[list[int]]:
    """One of Kernel Tuner's strategies, with its default options, in its simulation mode."""
    from kernel_tuner import interface, util

    index_of = {tuple(one.values()): index for index, one in enumerate(space.candidates)}
    runs: list[list[int]] = []

    class EverySeed:
        """Reading the cache and building the space cost more than a run, so seeds share them."""

        def tune(self, searchspace: Any, runner: Any, options: Any) -> list[Any]:
            for seed in seeds:
                random.seed(seed)
                np.random.seed(seed)
                runner.visited_results.clear()
                options["budget"] = util.TuningBudget(None, budget)
                results: list[Any] = []
                # Some strategies stop early. They start again, as a user would have them.
                while not options["budget"].is_done():
                    results += interface.strategy_map[name].tune(searchspace, runner, options)
                timed = (index_of[tuple(one[n] for n in space.candidates[0])] for one in results)
                runs.append(list(dict.fromkeys(timed)))
            return []

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        simulate(space, Path(folder), strategy=EverySeed(), strategy_options={"max_fevals": budget})
    return runs


def simulate(space: Space, folder: Path, **options: Any) -> Any:
    """Return what `tune_kernel` does with `options`, when it replays `space`."""
    from constraint import FunctionConstraint
    from kernel_tuner import tune_kernel

    values = space.values()
    records = {
        ",".join(map(str, one.values())): {
            **one,
            "time": time if time < math.inf else "RuntimeFailedConfig",
        }
        for one, time in zip(space.candidates, space.times_ms.tolist(), strict=True)
    }
    header: dict[str, Any] = {"device_name": space.device, "kernel_name": space.kernel}
    header |= {"problem_size": [1], "tune_params_keys": list(values), "tune_params": values}
    (folder / "cache.json").write_text(json.dumps({**header, "cache": records}, indent=0))
    listed = {tuple(one.values()) for one in space.candidates}
    return tune_kernel(
        *(space.kernel, "", (1,), [], values),
        restrictions=[FunctionConstraint(lambda *given: given in listed)],
        cache=str(folder / "cache.json"),
        lang="CUDA",
        simulation_mode=True,
        quiet=True,
        **options,
    )
