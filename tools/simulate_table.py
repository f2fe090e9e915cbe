"""Write a made-up table of tiled matmul timings, for tests and for checks of time and memory.

No figure of quality may come from it, and no model trained on it may be shipped.

    python tools/simulate_table.py timings.csv --problems 1000 --configs 30
"""

import argparse
import csv
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

PROBLEM = ("m", "k", "n", "dtype")
CONFIG = ("block_m", "block_n", "block_k", "num_stages", "num_warps")

_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4}
_SHARED_BYTES = 227 * 1024
_TILES = (16, 32, 64, 128, 256)


def problems(count: int, seed: int = 0) -> list[dict[str, Any]]:
    """Sizes from 16 to 16,384: some powers of two, some aligned, some neither."""
    random = np.random.default_rng(seed)
    sizes = 2 ** random.uniform(4, 14, (count, 3))
    steps = random.choice([0, 1, 8, 16, 64], (count, 3))
    aligned = np.ceil(sizes / np.maximum(steps, 1)) * steps
    whole = np.where(steps == 0, 2 ** np.log2(sizes).round(), aligned).astype(int).tolist()
    types = random.choice(list(_BYTES), count).tolist()
    return [dict(zip(PROBLEM, (*s, t), strict=True)) for s, t in zip(whole, types, strict=True)]


def configs(count: int, seed: int = 0) -> list[dict[str, Any]]:
    """Up to 1,000 configurations."""
    space = list(product(_TILES, _TILES, _TILES[:4], (1, 2, 3, 4, 5), (2, 4, 8)))
    plausible = [one for one in space if 4 <= one[0] * one[1] / (32 * one[4]) <= 256]
    chosen = np.random.default_rng(seed).permutation(plausible)[:count].tolist()
    return [dict(zip(CONFIG, one, strict=True)) for one in chosen]


def times_ms(problem: dict[str, Any], candidates: Any, units: int = 132) -> Any:
    """Return noiseless times for rows of `CONFIG`; inf where shared memory is too small."""
    m, k, n, size = problem["m"], problem["k"], problem["n"], _BYTES[problem["dtype"]]
    tile_m, tile_n, tile_k, stages, warps = np.asarray(candidates, float).T
    quirk = np.sin(np.outer([1.3, 2.1, 3.7], tile_m + 3 * tile_n + 7 * tile_k + stages * warps))
    aligned = (k % 16 == 0) + (n % 16 == 0)
    shared = (tile_m + tile_n) * tile_k * size * stages
    held = tile_m * tile_n / (32 * warps)
    registers = np.minimum(held + 40 + (2 - aligned) * tile_k / 2, 255) * 32 * warps
    resident = np.clip(np.minimum(_SHARED_BYTES // shared, 65536 // registers), 1, 12)
    blocks = np.ceil(m / tile_m) * np.ceil(n / tile_n)
    rate = 11e9 / size * np.where((tile_m >= 64) & (warps >= 4), 1, 0.55)
    compute = 2 * tile_m * tile_n * tile_k / rate * np.where(held > 200, 4, 1)
    load = (tile_m + tile_n) * tile_k * size / 6e7 * (1 + (2 - aligned) * (0.3 + 3 / warps))
    step = (compute**3 + load**3) ** (1 / 3) * np.where(k % tile_k, 1.08, 1)
    latency = 5e-4 / (stages if aligned == 2 else np.minimum(stages, 1.5))

    def wave(together: Any) -> Any:
        loop = np.hypot(together * step, latency + step) * np.ceil(k / tile_k)
        return np.where(together > 0, loop + 4e-4 + 1e-5 * held + 1e-4 * stages, 0)

    full, rest = np.divmod(np.ceil(blocks / units), resident)
    busy = full * wave(resident) + wave(rest)
    memory = (m * k + k * n + m * n) * size / 2.5e9
    drift = 0.06 * quirk[0] + 0.04 * quirk[1] * (size - 3) + 0.04 * quirk[2] * np.sin(np.log(k * n))
    total = 0.004 + np.hypot(busy, memory) * np.exp(drift)
    return np.where(shared > _SHARED_BYTES, np.inf, total)


def rows(
    shapes: list[dict[str, Any]], candidates: list[dict[str, Any]], noise: float = 0.02
) -> Iterator[list[Any]]:
    """Give the header and then the rows, with -1 for a failed run and a few slow outliers."""
    random = np.random.default_rng(0)
    values = [list(one.values()) for one in candidates]
    matrix = np.array(values, float)
    yield [*PROBLEM, *CONFIG, "time_ms"]
    for shape in shapes:
        errors = random.normal(0, noise, len(values)) + 20 * noise * (
            random.random(len(values)) < 0.005
        )
        for config, time in zip(values, times_ms(shape, matrix) * np.exp(errors), strict=True):
            yield [*shape.values(), *config, f"{time:.6g}" if time < np.inf else -1]


def write(path: Path, problem_count: int, config_count: int) -> Path:
    with open(path, "w", newline="") as stream:
        csv.writer(stream).writerows(rows(problems(problem_count), configs(config_count)))
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--problems", type=int, default=1000)
    parser.add_argument("--configs", type=int, default=30)
    arguments = parser.parse_args()
    write(arguments.path, arguments.problems, arguments.configs)
