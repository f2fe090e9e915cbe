"""Time and memory per item at the usual size and at ten times that. Linux only.

    python tools/bench_scale.py

Each row is measured in a process of its own, so that resident memory tells what it added.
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
INSTANCE = (
    "DeviceGroupedConvFwdMultipleABD_Xdl_CShuffle<256, {}, {}, 32, Default, 32, 32, 2, 2, 8, 8, 8, "
    "1, 1, 1>"
)
PRINT_RESIDENT = "print(open('/proc/self/statm').read().split()[1])"
LOAD_ALL = """
import heurcache as hc
from heurcache.cache.locate import available
cache = hc.default_cache()
for key in available(cache.folders):
    cache.get_model(str(key.arch), key.solver)
"""

Job = Callable[[], object]


def problem(number: int) -> hc.ConvProblem:
    channels = 8 * (1 + number % 97)
    shapes = (1 + number // 97, channels, 28, 28), (64, channels, 3, 3)
    return hc.ConvProblem(*shapes, padding=1, dtype="bf16")


def many_problems(count: int, _folder: Path) -> Job:
    problems = list(map(problem, range(count)))
    hc.rank_many("gfx942", problems[:300])
    return lambda: [(one, one.best) for one in hc.rank_many("gfx942", problems)]


def many_candidates(count: int, _folder: Path) -> Job:
    names = [INSTANCE.format(16 * (1 + i % 71), 16 * (1 + i // 71)) for i in range(count + 1)]
    if hc.rank("gfx942", problem(0), SOLVER, [names.pop()]).reasons != [None]:
        raise SystemExit("the candidates are not being scored")
    return lambda: hc.rank("gfx942", problem(0), SOLVER, names).names


def many_models(count: int, folder: Path) -> Job:
    package = hcm.unpack(hc.get_model("gfx942").path.read_bytes())
    archs = [f"copy{number}" for number in range(count)]
    for arch in archs:
        renamed = package._replace(metadata=package.metadata._replace(arch=arch))
        (folder / f"{arch}.hcm").write_bytes(hcm.pack(renamed))
    cache = hc.ModelCache([folder])
    return lambda: [cache.rank(arch, problem(0)) for arch in archs]


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def measure(prepare: Callable[[int, Path], Job], count: int) -> tuple[float, float]:
    """Return seconds and bytes per item."""
    with tempfile.TemporaryDirectory() as folder:
        job = prepare(count, Path(folder))
        before, started = resident_bytes(), time.perf_counter()
        held = job()
        took, grew = time.perf_counter() - started, resident_bytes() - before
        del held
    return took / count, grew / count


def resident_after(code: str) -> int:
    pages = subprocess.check_output([sys.executable, "-c", f"{code}\n{PRINT_RESIDENT}"])
    return int(pages) * os.sysconf("SC_PAGE_SIZE")


def main() -> None:
    print("| What | Count | Time each | Memory each |\n|---|--:|--:|--:|")
    for what, prepare, most in (
        ("Problems in `rank_many`", many_problems, 1_000_000),
        ("Unseen candidates in one ranking", many_candidates, 5_000),
        ("Models loaded into one cache", many_models, 100),
    ):
        for count in (most // 10, most):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                seconds, size = pool.apply(measure, (prepare, count))
            print(f"| {what} | {count:,} | {seconds * 1e6:,.1f} µs | {size:,.0f} B |", flush=True)
    extra = resident_after(LOAD_ALL) - resident_after("import onnxruntime")
    print(f"\nAll shipped models loaded: {extra / 1e6:.0f} MB more than `import onnxruntime`.")


if __name__ == "__main__":
    main()
