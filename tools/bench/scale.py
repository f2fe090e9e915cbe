"""Measure the time and memory for each item, at some size and at ten times that size.

    python tools/bench/scale.py

Each row is measured in a process of its own, so that the growth of resident memory is that row's
alone. This works only on Linux.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import heurcache as hc
from heurcache.model import package as hcm

SOLVER = "ConvHipImplicitGemmGroupFwdXdlops"
CK_INSTANCE = (
    "DeviceGroupedConvFwdMultipleABD_Xdl_CShuffle<256, {}, {}, 32, Default, 32, 32, 2, 2, 8, 8, 8, "
    "1, 1, 1>"
)
LOG_TAG = "MIOpen(HIP): Command [LogCmdConvolution] ./bin/"
RANK_FILE_LABEL = "Problems in `rank --file --json`, beyond start-up"
PRINT_RESIDENT = "print(open('/proc/self/statm').read().split()[1])"
LOAD_ALL = """
import heurcache as hc
from heurcache.cache.locate import available
cache = hc.default_cache()
for key in available(cache.folders):
    cache.get_model(str(key.arch), key.solver)
"""

# The work to measure. It returns whatever must stay alive for its memory to count.
Job = Callable[[], object]


def problem_numbered(number: int) -> hc.ConvProblem:
    channels = 8 * (1 + number % 97)
    shapes = (1 + number // 97, channels, 28, 28), (64, channels, 3, 3)
    return hc.ConvProblem(*shapes, padding=1, dtype="bf16")


def many_problems(count: int, _folder: Path) -> Job:
    problems = list(map(problem_numbered, range(count)))
    hc.rank_many("gfx942", problems[:300])  # This loads the model and warms it up.
    return lambda: [(ranking, ranking.best) for ranking in hc.rank_many("gfx942", problems)]


def many_candidates(count: int, _folder: Path) -> Job:
    tiles = ((16 * (1 + number % 71), 16 * (1 + number // 71)) for number in range(count + 1))
    names = [CK_INSTANCE.format(tile_m, tile_n) for tile_m, tile_n in tiles]
    # One candidate is used up to load the model, and to check that it scores such candidates.
    if hc.rank("gfx942", problem_numbered(0), SOLVER, [names.pop()]).reasons != [None]:
        raise SystemExit("the candidates are not being scored")
    return lambda: hc.rank("gfx942", problem_numbered(0), SOLVER, names).names


def many_models(count: int, folder: Path) -> Job:
    package = hcm.unpack(hc.get_model("gfx942").path.read_bytes())
    archs = [f"copy{number}" for number in range(count)]
    for arch in archs:
        renamed = package._replace(metadata=package.metadata._replace(arch=arch))
        (folder / f"{arch}.hcm").write_bytes(hcm.pack(renamed))
    cache = hc.ModelCache([folder])
    return lambda: [cache.rank(arch, problem_numbered(0)) for arch in archs]


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def measure(prepare: Callable[[int, Path], Job], count: int) -> tuple[float, float]:
    """Return the seconds and the bytes that a job takes for each item."""
    with tempfile.TemporaryDirectory() as folder:
        job = prepare(count, Path(folder))
        before, started = resident_bytes(), time.perf_counter()
        result = job()
        seconds, added_bytes = time.perf_counter() - started, resident_bytes() - before
        del result
    return seconds / count, added_bytes / count


def rank_file(count: int) -> tuple[float, float]:
    """Return the CPU seconds and peak bytes of `rank --file`, on `count` distinct problems."""
    with tempfile.NamedTemporaryFile("w") as log:
        log.writelines(
            f"{LOG_TAG}{problem_numbered(number).driver_line}\n" for number in range(count)
        )
        log.flush()
        command = ["-m", "heurcache", "rank", "--arch", "gfx942", "--json", "--file", log.name]
        child = subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE)
        printed = sum(1 for _ in child.stdout or ())
        _, child.returncode, usage = os.wait4(child.pid, 0)
    if child.returncode or printed != count:
        raise SystemExit(f"rank --file printed {printed} of {count} rankings")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def resident_after(code: str) -> int:
    """Return the resident bytes of a new Python process that has run this code."""
    pages = subprocess.check_output([sys.executable, "-c", f"{code}\n{PRINT_RESIDENT}"])
    return int(pages) * os.sysconf("SC_PAGE_SIZE")


def print_row(what: str, count: int, seconds: float, size_bytes: float) -> None:
    print(f"| {what} | {count:,} | {seconds * 1e6:,.1f} µs | {size_bytes:,.0f} B |", flush=True)


def main() -> None:
    print("| What | Count | Time each | Memory each |\n|---|--:|--:|--:|")
    for what, prepare, large_count in (
        ("Problems in `rank_many`", many_problems, 1_000_000),
        ("Unseen candidates in one ranking", many_candidates, 5_000),
        ("Models loaded into one cache", many_models, 100),
    ):
        for count in (large_count // 10, large_count):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                seconds, size = pool.apply(measure, (prepare, count))
            print_row(what, count, seconds, size)
    start_up_s, start_up_bytes = rank_file(1)
    for count in (20_000, 200_000):
        total_s, total_bytes = rank_file(count)
        seconds, size = (total_s - start_up_s) / count, (total_bytes - start_up_bytes) / count
        print_row(RANK_FILE_LABEL, count, seconds, size)
    extra = resident_after(LOAD_ALL) - resident_after("import onnxruntime")
    print(f"\nAll shipped models loaded: {extra / 1e6:.0f} MB more than `import onnxruntime`.")


if __name__ == "__main__":
    main()
