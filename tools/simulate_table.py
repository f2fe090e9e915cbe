"""Write a made-up table of tiled matmul timings, for tests and for checks of time and memory.

Do not report a model's accuracy on this table, and do not ship a model that was trained on it.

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

_ELEMENT_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4}
_TILE_SIDES = (16, 32, 64, 128, 256)

# The limits of one compute unit of the imaginary GPU.
_SHARED_BYTES = 227 * 1024
_REGISTERS = 65536
_MAX_REGISTERS_PER_THREAD = 255
_MAX_RESIDENT_BLOCKS = 12
_WARP_SIZE = 32

_LAUNCH_MS = 0.004
# This share of the runs are slow outliers, by this many standard deviations of the noise.
_OUTLIER_SHARE, _OUTLIER_DEVIATIONS = 0.005, 20


def problems(count: int, seed: int = 0) -> list[dict[str, Any]]:
    """Return problems with sizes from 16 to 16,384.

    Some sizes are powers of two, some are multiples of 8, 16 or 64, and some are neither.
    """
    random = np.random.default_rng(seed)
    real_sizes = 2 ** random.uniform(4, 14, (count, 3))
    multiples = random.choice([0, 1, 8, 16, 64], (count, 3))  # 0 stands for a power of two.
    rounded_up = np.ceil(real_sizes / np.maximum(multiples, 1)) * multiples
    powers_of_two = 2 ** np.log2(real_sizes).round()
    sizes = np.where(multiples == 0, powers_of_two, rounded_up).astype(int).tolist()
    dtypes = random.choice(list(_ELEMENT_BYTES), count).tolist()
    return [
        {"m": m, "k": k, "n": n, "dtype": dtype}
        for (m, k, n), dtype in zip(sizes, dtypes, strict=True)
    ]


def configs(count: int, seed: int = 0) -> list[dict[str, Any]]:
    """Return a random choice of plausible configurations. There are 1,340 in all."""
    space = product(_TILE_SIDES, _TILE_SIDES, _TILE_SIDES[:4], (1, 2, 3, 4, 5), (2, 4, 8))
    plausible = [
        (tile_m, tile_n, tile_k, stages, warps)
        for tile_m, tile_n, tile_k, stages, warps in space
        if 4 <= _accumulators_per_thread(tile_m, tile_n, warps) <= 256
    ]
    chosen = np.random.default_rng(seed).permutation(plausible)[:count].tolist()
    return [dict(zip(CONFIG, values, strict=True)) for values in chosen]


def _accumulators_per_thread(tile_m: Any, tile_n: Any, warps: Any) -> Any:
    return tile_m * tile_n / (_WARP_SIZE * warps)


def times_ms(problem: dict[str, Any], candidates: Any, units: int = 132) -> Any:
    """Return the time without noise of each candidate, on a GPU of `units` compute units.

    `candidates` has a row of `CONFIG`'s values for each. The time is infinite for a candidate that
    needs too much shared memory. All constants are invented, to give the usual trade-offs.
    """
    m, k, n = problem["m"], problem["k"], problem["n"]
    element_bytes = _ELEMENT_BYTES[problem["dtype"]]
    tile_m, tile_n, tile_k, stages, warps = np.asarray(candidates, float).T
    unaligned_sizes = sum(size % 16 != 0 for size in (k, n))

    # Shared memory and registers limit how many blocks a compute unit runs at once.
    stage_bytes = (tile_m + tile_n) * tile_k * element_bytes
    shared_bytes = stage_bytes * stages
    accumulators = _accumulators_per_thread(tile_m, tile_n, warps)
    wanted_registers = accumulators + 40 + unaligned_sizes * tile_k / 2
    block_registers = np.minimum(wanted_registers, _MAX_REGISTERS_PER_THREAD) * _WARP_SIZE * warps
    fitting_blocks = np.minimum(_SHARED_BYTES // shared_bytes, _REGISTERS // block_registers)
    resident_blocks = np.clip(fitting_blocks, 1, _MAX_RESIDENT_BLOCKS)

    # One step of the loop over k takes a little longer than the slower of computing and loading.
    flops_per_ms = 11e9 / element_bytes * np.where((tile_m >= 64) & (warps >= 4), 1, 0.55)
    spill_penalty = np.where(accumulators > 200, 4, 1)
    compute_ms = 2 * tile_m * tile_n * tile_k / flops_per_ms * spill_penalty
    load_ms = stage_bytes / 6e7 * (1 + unaligned_sizes * (0.3 + 3 / warps))
    step_ms = (compute_ms**3 + load_ms**3) ** (1 / 3) * np.where(k % tile_k, 1.08, 1)
    # More stages hide more of the memory's latency, but hardly so for unaligned loads.
    latency_ms = 5e-4 / (np.minimum(stages, 1.5) if unaligned_sizes else stages)

    def wave_ms(blocks: Any) -> Any:
        """Return the time for which a compute unit is busy with this many blocks at once."""
        loop_ms = np.hypot(blocks * step_ms, latency_ms + step_ms) * np.ceil(k / tile_k)
        return np.where(blocks > 0, loop_ms + 4e-4 + 1e-5 * accumulators + 1e-4 * stages, 0)

    blocks_per_unit = np.ceil(np.ceil(m / tile_m) * np.ceil(n / tile_n) / units)
    full_waves, last_wave_blocks = np.divmod(blocks_per_unit, resident_blocks)
    busy_ms = full_waves * wave_ms(resident_blocks) + wave_ms(last_wave_blocks)
    memory_ms = (m * k + k * n + m * n) * element_bytes / 2.5e9

    # Each configuration also has repeatable quirks of a few percent, which no formula predicts.
    quirks = np.sin(np.outer([1.3, 2.1, 3.7], tile_m + 3 * tile_n + 7 * tile_k + stages * warps))
    log_quirk = (
        0.06 * quirks[0]
        + 0.04 * quirks[1] * (element_bytes - 3)
        + 0.04 * quirks[2] * np.sin(np.log(k * n))
    )
    total_ms = _LAUNCH_MS + np.hypot(busy_ms, memory_ms) * np.exp(log_quirk)
    return np.where(shared_bytes > _SHARED_BYTES, np.inf, total_ms)


def rows(
    shapes: list[dict[str, Any]], candidates: list[dict[str, Any]], noise: float = 0.02
) -> Iterator[list[Any]]:
    """Yield the header and then the rows. A run that failed has the time -1."""
    random = np.random.default_rng(0)
    config_values = [list(candidate.values()) for candidate in candidates]
    matrix = np.array(config_values, float)
    yield [*PROBLEM, *CONFIG, "time_ms"]
    for shape in shapes:
        log_errors = random.normal(0, noise, len(candidates))
        is_outlier = random.random(len(candidates)) < _OUTLIER_SHARE
        log_errors[is_outlier] += _OUTLIER_DEVIATIONS * noise
        noisy_ms = times_ms(shape, matrix) * np.exp(log_errors)
        for values, time_ms in zip(config_values, noisy_ms, strict=True):
            yield [*shape.values(), *values, f"{time_ms:.6g}" if time_ms < np.inf else -1]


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
