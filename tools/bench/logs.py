"""Time `read_problems` on large generated logs, against Python's plain loop over their lines.

Example: python tools/bench/logs.py --megabytes 1000
"""

import argparse
import itertools
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from heurcache import read_problems

LAYERS = 100
# The same lines over and over, each line with a different timestamp, or no line breaks at all.
KINDS = ("repeated", "timestamped", "one line")


def training_step() -> Iterator[str]:
    """Yield what MIOpen logs for one step: three convolutions and a batch norm for each layer."""
    for layer in range(1, LAYERS + 1):
        shape = f"-n 128 -c {8 * layer} -H 56 -W 56"
        for direction in (1, 2, 4):
            yield (
                f": Command [LogCmdConvolution] ./bin/MIOpenDriver convfp16 {shape} -k 64 -y 3 "
                f"-x 3 -p 1 -q 1 -u 1 -v 1 -l 1 -j 1 -m conv -g 1 -F {direction} -t 1"
            )
        yield f": Command [LogCmdBNorm] ./bin/MIOpenDriver bnormfp16 {shape} -m 1 --forw 1 -b 0"
        yield ": Info [GetSolutions] Found a record in the find-db; using the fastest solution"


def write_log(path: Path, kind: str, size_bytes: int) -> None:
    lines, clock = list(training_step()), itertools.count()
    end = " " if kind == "one line" else "\n"
    with path.open("w") as stream:
        while stream.tell() < size_bytes:
            for line in lines:
                timestamp = f" {next(clock)}" if kind == "timestamped" else ""
                stream.write(f"MIOpen(HIP){timestamp}{line}{end}")


def measure(path: Path) -> tuple[float, float]:
    """Return the CPU seconds of one read, and by how many megabytes it raised the peak memory."""
    before_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    started = time.process_time()
    if (found := len(read_problems(path))) != 3 * LAYERS:
        raise SystemExit(f"read {found} problems, not {3 * LAYERS}")
    seconds = time.process_time() - started
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kb) / 1000


def plain_loop(path: Path) -> float:
    """Return the CPU seconds that it takes just to go through the lines."""
    started = time.process_time()
    with path.open() as stream:
        for _ in stream:
            pass
    return time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--kind", choices=KINDS, action="append")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.log")
        write_log(path, KINDS[0], options.megabytes * 10**6)
        baseline = plain_loop(path)
        print(f"plain loop: {baseline:.1f} CPU s for {options.megabytes} MB")
        for kind in options.kind or KINDS:
            write_log(path, kind, options.megabytes * 10**6)
            # Peak memory never falls, so each kind is measured in a process of its own.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as new_process:
                seconds, grown_mb = new_process.submit(measure, path).result()
            print(
                f"{kind}: {seconds:.1f} CPU s, {seconds / baseline:.1f} times the plain loop, "
                f"{grown_mb:.0f} MB more memory"
            )


if __name__ == "__main__":
    main()
