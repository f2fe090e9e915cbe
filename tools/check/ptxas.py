"""Compare heurcache.gemm with what CUTLASS and ptxas do. This needs nvcc and CUTLASS, but no GPU.

    pip install --no-deps nvidia-cutlass
    python tools/check/ptxas.py [256x208:cooperative ...]

The exit status is 0 if every prediction holds, 1 if one does not, and 2 if a tile does not compile.
"""

import argparse
import importlib.util
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from heurcache.errors import HeurcacheError, InvalidInput
from heurcache.gemm import Tile, sm90_registers, sm90_stages

# For each schedule, these tiles lie on both sides of two sizes: that at which CUTLASS divides the
# registers differently between producer and consumers, and that at which they first spill.
TILES = (
    *(f"{size}:cooperative" for size in ("256x192", "256x208", "256x224", "256x256", "128x256")),
    *(f"{size}:pingpong" for size in ("128x192", "128x208", "192x144", "128x224", "64x256")),
)
# For any other width, CUTLASS needs an option to use a single MMA instruction. That option slows
# the compilation, so we give it only where it is needed.
_USUAL_WIDTHS = (8, 16, 32, 64, 96, 128, 192, 256)
# The names of each schedule in CUTLASS, for the kernel and for its epilogue.
_SCHEDULES = {
    "cooperative": ("KernelTmaWarpSpecializedCooperative", "TmaWarpSpecializedCooperative"),
    "pingpong": ("KernelTmaWarpSpecializedPingpong", "TmaWarpSpecialized"),
}
_TILE_K = 64
_COMPILE_TIMEOUT_S = 1800


class Compiled(NamedTuple):
    """What the compiler made of a tile. `producer` and `consumer` count a thread's registers."""

    producer: int
    consumer: int
    stages: int
    epilogue_bytes: int
    spill_bytes: int


def parse_tile(text: str) -> Tile:
    match = re.fullmatch(r"([0-9]{1,4})x([0-9]{1,4}):(cooperative|pingpong)", text)
    if match is None:
        raise InvalidInput(f"{text!r} is not a tile such as 256x208:cooperative")
    return Tile(int(match[1]), int(match[2]), _TILE_K, match[3])


def find_headers() -> Path:
    package = importlib.util.find_spec("cutlass_library")
    if package is None or package.origin is None:
        raise InvalidInput("no CUTLASS: pass --include, or pip install --no-deps nvidia-cutlass")
    return Path(package.origin).parent / "source" / "include"


def compile_tile(tile: Tile, nvcc: str, include: Path) -> str:
    """Compile ptxas.cu for one tile, and return what `ptxas -v` prints."""
    kernel, epilogue = _SCHEDULES[tile.schedule]
    options = ["-std=c++17", "-O3", "-arch=sm_90a", "-cubin", "--expt-relaxed-constexpr"]
    options += ["-Xptxas=-v", f"-I{include}", "-DNDEBUG"]
    options += [f"-DTILE_M={tile.m}", f"-DTILE_N={tile.n}", f"-DTILE_K={tile.k}"]
    options += [f"-DKERNEL_SCHEDULE={kernel}", f"-DEPILOGUE_SCHEDULE={epilogue}"]
    if tile.n not in _USUAL_WIDTHS:
        options.append("-DCUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED")
    source = Path(__file__).with_suffix(".cu")
    with tempfile.TemporaryDirectory() as scratch:
        command = [nvcc, *options, "-o", str(Path(scratch, "gemm.cubin")), str(source)]
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, timeout=_COMPILE_TIMEOUT_S, check=False
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise InvalidInput(f"{nvcc} did not run: {error}") from error
    output = done.stdout + done.stderr
    if done.returncode:
        cause = next((line for line in output.splitlines() if "error" in line), output)
        raise InvalidInput(f"{tile} does not compile: {cause[:500]}")
    return output


def read_report(output: str) -> Compiled:
    # ptxas.cu makes CUTLASS's constants the template arguments of a function, so that they show in
    # the mangled name that ptxas prints.
    constants = re.search(r"constantsIJLi(\d+)ELi(\d+)ELi(\d+)ELi(\d+)E", output)
    spill = re.search(r"properties for \S*device_kernel\S*\s+.*?(\d+) bytes spill stores", output)
    if constants is None or spill is None:
        raise InvalidInput(f"ptxas printed no report of the kernel: {output[:500]}")
    return Compiled(*map(int, (*constants.groups(), spill[1])))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tiles", nargs="*", default=TILES)
    parser.add_argument("--nvcc", default="nvcc")
    parser.add_argument("--include", type=Path, help="CUTLASS's include folder")
    options = parser.parse_args(arguments)
    wrong = 0
    try:
        tiles = list(map(parse_tile, options.tiles))
        predictions = [sm90_registers(tile.m, tile.n, tile.schedule) for tile in tiles]
        include = options.include or find_headers()
        for tile, registers in zip(tiles, predictions, strict=True):
            real = read_report(compile_tile(tile, options.nvcc, include))
            stages = sm90_stages(*tile)
            predicted = (registers.producer, registers.consumer, stages, registers.spills)
            agrees = predicted == (real.producer, real.consumer, real.stages, real.spill_bytes > 0)
            if not agrees:
                wrong += 1
            print(
                f"{tile.m}x{tile.n} {tile.schedule}: registers {real.producer}/{real.consumer}, "
                f"{real.stages} stages, epilogue {real.epilogue_bytes} bytes, "
                f"spills {real.spill_bytes} bytes:",
                "as predicted" if agrees else f"PREDICTED {predicted}",
                flush=True,
            )
    except HeurcacheError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"{len(tiles) - wrong} of {len(tiles)} tiles as predicted")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
