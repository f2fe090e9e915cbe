"""Measure how well `--measure` spends its timings, by replaying times in place of a GPU.

    python tools/bench/measure.py pipeweave DIR --models MODELS   # DIR: PipeWeave's sweeps
    python tools/bench/measure.py simulated

PipeWeave lists only the configurations within 1% of the fastest. Any other is replayed as 10%
slower than those, so a search gets no hint from a miss, and the share of hits is a lower bound.
MODELS should be trained without PipeWeave, or else the ranking has seen the answers.

The simulated times are made up. They show how the schedule behaves, and say nothing about a GPU.
"""

import argparse
import math
import random
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from heurcache._runtime.text import aligned
from heurcache.cache.model_cache import ModelCache, default_cache
from heurcache.export.measure.candidates import Candidates
from heurcache.export.measure.layer import MoeLayer, layer_for
from heurcache.export.measure.run import Request, measure
from heurcache.export.measure.timer import Config, Timing
from heurcache.export.serving import BATCH_SIZES
from heurcache.families.serving.launch import KEYS
from heurcache.families.serving.layer import VLLM, gpu_for
from heurcache.formats.base import ReadOptions
from heurcache.formats.reading import read_datasets
from heurcache.formats.serving.files import FileName
from tools import simulate_table

# The number of configurations that are tried for each token count, the default included.
BUDGETS = (2, 5, 15)
NEAR_BEST = 1.01
UNLISTED_TIME = 1.1
# No engine ships a file for this name, so no shipped row joins in.
UNSHIPPED_DEVICE = "replayed"

TimeOf = Callable[[int, Config], float]


class Case(NamedTuple):
    """A layer on a GPU, and the time of any configuration there. A failure takes `inf`."""

    device: str
    layer: MoeLayer
    token_counts: list[int]
    time_of: TimeOf


def plain_default(tokens: int) -> Config:
    """Return a default like vLLM's for 16-bit floats: a tile that grows with the batch."""
    rows = 16 if tokens <= 32 else 32 if tokens <= 96 else 64 if tokens <= 512 else 128
    columns, depth = (64, 128) if tokens <= 64 else (128, 64)
    warps, stages = 4 if tokens <= 128 else 8, 4 if tokens <= 32 else 3
    return dict(zip(KEYS, (rows, columns, depth, 1, warps, stages), strict=True))


class ReplayedTimer:
    """A `Timer` with known times. Its clock advances by a minute for each new configuration."""

    def __init__(self, time_of: TimeOf) -> None:
        self._time_of = time_of
        self.calls: list[tuple[int, Config]] = []
        self._tried: set[tuple[object, ...]] = set()

    def versions(self) -> Mapping[str, str]:
        return {"gpu": "replayed times"}

    def default_config(self, tokens: int) -> Config:
        return plain_default(tokens)

    def time(self, tokens: int, config: Config) -> Timing:
        self.calls.append((tokens, config))
        self._tried.add((tokens, *sorted(config.items())))
        time_ms = self._time_of(tokens, config)
        return Timing(time_ms) if time_ms < math.inf else Timing(failure="it did not compile")

    def clock(self) -> float:
        return 60.0 * len(self._tried)


def simulated_time(layer: MoeLayer, tokens: int, config: Config) -> float:
    """Make up a time, by treating the layer as one GEMM whose rows are padded for each expert."""
    rows, tile_rows = tokens * layer.top_k, config["BLOCK_SIZE_M"]
    active = min(rows, layer.experts)
    padded_rows = active * math.ceil(rows / active / tile_rows) * tile_rows
    problem = {"m": padded_rows, "n": 2 * layer.width, "k": layer.hidden, "dtype": "float16"}
    tile = [config[key] for key in (*KEYS[:3], "num_stages", "num_warps")]
    group_penalty = 0.01 * abs(math.log2(config["GROUP_SIZE_M"] / min(16, rows / active)))
    return float(simulate_table.times_ms(problem, [tile])[0]) * (1 + group_penalty)


def layer_of(experts: int, width: int, hidden: int, top_k: int) -> MoeLayer:
    return layer_for(FileName(VLLM, UNSHIPPED_DEVICE, width, experts), hidden, top_k, None)


def simulated_cases() -> Iterator[Case]:
    for sizes in [(48, 2560, 4096, 8), (128, 384, 2048, 8), (12, 5120, 6144, 2)]:
        layer = layer_of(*sizes)
        yield Case("H100", layer, list(BATCH_SIZES), partial(simulated_time, layer))


def pipeweave_cases(folder: Path, layers_per_gpu: int) -> Iterator[Case]:
    for path in sorted(folder.glob("*.csv*")):
        winners: dict[tuple[int, ...], dict[int, set[object]]] = defaultdict(dict)
        [dataset] = read_datasets([path], ReadOptions())
        for record in dataset.records:
            problem = record.problem
            sizes = tuple(problem[name] for name in ("experts", "n", "k", "top_k"))
            winners[sizes][problem["m"]] = set(map(_values, record.candidates))
        for sizes in random.Random(0).sample(sorted(winners), layers_per_gpu):
            time_of = partial(_listed_time, winners[sizes])
            yield Case(problem["device"], layer_of(*sizes), sorted(winners[sizes]), time_of)


def _listed_time(winners: Mapping[int, set[object]], tokens: int, config: Config) -> float:
    return 1.0 if _values(config) in winners[tokens] else UNLISTED_TIME


def _values(config: Config | str) -> object:
    return None if isinstance(config, str) else tuple(config.get(key) for key in KEYS)


def slowdowns(case: Case, cache: ModelCache) -> dict[tuple[str, int], list[float]]:
    """Return, by method and budget, each token count's time over the best of all candidates."""
    gpu = gpu_for(case.device)
    candidates = Candidates(case.layer, gpu, cache)
    timer = ReplayedTimer(case.time_of)
    found: dict[tuple[str, int], list[float]] = defaultdict(list)
    best_ms = {}
    for tokens in case.token_counts:
        ranked = [case.time_of(tokens, config) for config in candidates.ranking(tokens).names]
        best_ms[tokens] = 1.0 if UNLISTED_TIME in ranked else min(ranked)
        default_ms = case.time_of(tokens, plain_default(tokens))
        shuffled = random.Random(tokens).sample(ranked, len(ranked))
        for budget in BUDGETS:
            for method, times_ms in [("default", []), ("random", shuffled), ("ranking", ranked)]:
                fastest_ms = min([default_ms, *times_ms[: budget - 1]])
                found[method, budget].append(fastest_ms / best_ms[tokens])

    rows = {tokens: candidates.ranking(tokens).best for tokens in case.token_counts}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for budget in BUDGETS:  # Each run resumes from the one before.
            minutes = budget * len(case.token_counts) - timer.clock() / 60
            request = Request(
                case.layer, gpu, rows, minutes, folder, folder / "rows", token_counts=()
            )
            for outcome in measure(request, cache, timer, clock=timer.clock).outcomes:
                found["--measure", budget].append(outcome.winner.time_ms / best_ms[outcome.tokens])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("times", choices=["pipeweave", "simulated"])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--models", type=Path)
    parser.add_argument("--layers", type=int, default=2, help="PipeWeave's layers for each GPU")
    options = parser.parse_args()
    is_simulated = options.times == "simulated"
    if not is_simulated and options.folder is None:
        parser.error("give the folder of PipeWeave's sweeps")
    cache = ModelCache([options.models]) if options.models else default_cache()

    found: dict[tuple[str, int], list[float]] = defaultdict(list)
    cases = simulated_cases() if is_simulated else pipeweave_cases(options.folder, options.layers)
    for case in cases:
        for key, values in slowdowns(case, cache).items():
            found[key] += values

    def figure(values: list[float]) -> str:
        if is_simulated:
            return f"{statistics.geometric_mean(values) - 1:.1%}"
        return f"{statistics.fmean(value <= NEAR_BEST for value in values):.0%}"

    what = "Slower than the best by" if is_simulated else "Rows within 1% of the best"
    print(f"{what}, over {len(found['default', BUDGETS[0]])} problems:")
    header = ["tried per token count", *map(str, BUDGETS)]
    methods = dict.fromkeys(method for method, _ in found)
    rows = [[name, *(figure(found[name, budget]) for budget in BUDGETS)] for name in methods]
    print(aligned(header, rows, right=header[1:]))


if __name__ == "__main__":
    main()
