"""Measure `heurcache adapt` on a GPU that it has never heard of, and across versions of MIOpen.

    python tools/bench/adapt.py --data DIR [disguised] [configs] [versions]

disguised: November's find-db gets another arch's name, some solvers are renamed, and a fifth of its
layers is held back. After `adapt`, those layers are exported and compared with their real records.
configs: the same with the perf-db too. versions: a model of October's database is adapted with some
of November's records. Each `adapt` is a child process, whose time and peak memory are measured.
"""

import argparse
import hashlib
import math
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from heurcache import ConvProblem, HeurcacheError, ModelCache
from heurcache.devices.names import Arch
from heurcache.evaluation.fixed_order import best_fixed_order
from heurcache.evaluation.judging import judge
from heurcache.evaluation.scoring import summarise
from heurcache.families.base import Record
from heurcache.families.conv import CONV
from heurcache.families.conv.problem import from_key
from heurcache.formats.miopen.databases import parse_timing, records_in
from heurcache.miopen import Advisor
from heurcache.miopen.adaptation import adapted_folders
from heurcache.miopen.installation import Installation
from heurcache.ranking.ranker import Ranker
from heurcache.ranking.verification import save
from heurcache.training.manifest import Entry
from heurcache.training.pipeline import train

_NOVEMBER = "system-db-2024-11/gfx942130.HIP.fdb.txt*"
_NOVEMBER_PERF = "system-db-2024-11/gfx942130.db*"
_OCTOBER = "system-db/gfx942130.HIP.fdb.txt*"
_DISGUISE = "gfx1310c0"
_RENAMED = {
    "ConvAsmImplicitGemmGTCDynamicFwdXdlopsNHWC": "ConvAlpha",
    "ConvHipImplicitGemmGroupBwdXdlops": "ConvBeta",
    "ConvBinWinogradRxSf3x2": "ConvGamma",
    "GemmWrwUniversal": "ConvDelta",
}


class Measured(NamedTuple):
    problem: ConvProblem
    items: Mapping[str, str]  # By solver.

    @property
    def record(self) -> Record:
        timings = [timing for timing in map(parse_timing, self.items.values()) if timing]
        names, times_ms = zip(*((t.solver, t.time_ms) for t in timings), strict=True)
        return Record(self.problem, names, times_ms)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=["disguised", "configs", "versions"])
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--seed", type=int, default=0, help="chooses the layers that are held back")
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory() as scratch:
            if part == "versions":
                _versions(options.data, Path(scratch), options.seed)
            else:
                _disguised(options.data, Path(scratch), options.seed, part == "configs")


def _disguised(data: Path, scratch: Path, seed: int, with_configs: bool) -> None:
    kept, held_back = _split(next(data.glob(_NOVEMBER)), seed, _RENAMED)
    system, user = scratch / "system", scratch / "user"
    _write(system / f"{_DISGUISE}.HIP.fdb.txt", kept)
    _write(user / f"{_DISGUISE}.HIP.3_9_0_bench.ufdb.txt", [])
    if with_configs:
        lines = (
            f"{key}={';'.join(items)}" for key, items in records_in(next(data.glob(_NOVEMBER_PERF)))
        )
        (system / f"{_DISGUISE}.db.txt").write_text(
            "".join(_renamed(line, _RENAMED) for line in lines)
        )
    print(f"{len(kept):,} records: {_adapt(user, system)}")
    print(f"a second run: {_adapt(user, system)}")
    advisor, order = Advisor(user, system), best_fixed_order(r.record for r in kept[::5])
    losses, fixed_losses, wrong, too_large, too_small = [], [], 0, 0, 0
    for measured in held_back:
        advice = advisor.advise(measured.problem)
        items = advice.guess.record.partition("=")[2].split(";") if advice.guess else []
        written = {item.partition(":")[0]: item.split(",") for item in items}
        times_ms = dict(
            zip(measured.record.candidates, measured.record.times_ms or (), strict=True)
        )
        runnable = [solver for solver in written if solver in times_ms]
        if not runnable:
            continue
        best_ms = min(times_ms.values())
        losses.append(math.log(times_ms[runnable[0]] / best_ms))
        first_in_order = next((s for s in order if s in times_ms), runnable[0])
        fixed_losses.append(math.log(times_ms[first_in_order] / best_ms))
        for solver in runnable:
            _, real_bytes, real_algorithm, *_ = measured.items[solver].split(",")
            _, written_bytes, written_algorithm = written[solver]
            wrong += written_algorithm != real_algorithm
            too_large += int(written_bytes) > int(real_bytes)
            too_small += int(written_bytes) < int(real_bytes)
    print(f"{len(losses) / len(held_back):.1%} of {len(held_back):,} problems get a usable record")
    ours, fixed = (math.expm1(fmean(values)) for values in (losses, fixed_losses))
    print(f"slowdown of the first item that can run: {ours:.2%} (a fixed order: {fixed:.2%})")
    model = ModelCache(adapted_folders(advisor.installation)).get_model(_DISGUISE[:-2])
    told = summarise(judge(Ranker(model), [measured.record for measured in held_back])).slowdown
    print(f"the model on all of them, when it is told which solvers can run: {told:.2%}")
    print(f"wrong algorithms: {wrong}; workspaces too large: {too_large}, too small: {too_small}")


def _versions(data: Path, scratch: Path, seed: int) -> None:
    kept, held_back = _split(next(data.glob(_NOVEMBER)), seed, {})
    tested = [measured.record for measured in held_back]
    entry, october = Entry(data, Arch("gfx942"), [_OCTOBER]), scratch / "october"
    save(train(entry.job, entry.read(entry.data)), october)
    (scratch / "system").mkdir()

    def slowdown(folders: Sequence[Path]) -> str:
        model = ModelCache([*folders, october]).get_model("gfx942")
        return f"slowdown {summarise(judge(Ranker(model), tested)).slowdown:.1%}"

    print(f"October's model: {slowdown([])}", flush=True)
    for count in (100, 1000, len(kept) // 4, len(kept)):
        user = scratch / str(count)
        _write(user / "gfx942130.HIP.3_4_0_bench.ufdb.txt", random.Random(0).sample(kept, count))
        variables = {"HEURCACHE_MODEL_PATH": str(october), "MIOPEN_SYSTEM_DB_PATH": str(scratch)}
        cost = _adapt(user, None, variables)
        folders = adapted_folders(Installation.find(user))
        print(f"adapted with {count:,} records: {slowdown(folders)}; {cost}", flush=True)


def _split(
    path: Path, seed: int, names: Mapping[str, str]
) -> tuple[list[Measured], list[Measured]]:
    """The split differs from the one by which `adapt` scores itself."""
    parts: tuple[list[Measured], list[Measured]] = ([], [])
    for key, items in records_in(path):
        timed = [item.strip() for item in items if (t := parse_timing(item)) and t.is_measured]
        by_solver = {item.partition(":")[0]: item for item in (_renamed(i, names) for i in timed)}
        with suppress(HeurcacheError):
            problem = from_key(key)
            digest = hashlib.md5(f"{seed}{CONV.group(problem)}".encode()).digest()
            if by_solver:
                parts[digest[0] % 5 == 0].append(Measured(problem, by_solver))
    return parts


def _renamed(text: str, names: Mapping[str, str]) -> str:
    return re.sub(r"\w+(?=:)", lambda match: names.get(match[0], match[0]), text)


def _write(path: Path, records: Iterable[Measured]) -> None:
    path.parent.mkdir()
    path.write_text("".join(f"{r.problem.key}={';'.join(r.items.values())}\n" for r in records))


def _adapt(user: Path, system: Path | None, variables: Mapping[str, str] = {}) -> str:
    command = [sys.executable, "-m", "heurcache", "adapt", "--db", str(user)]
    command += ["--system-db", str(system)] if system else []
    start = time.monotonic()
    with subprocess.Popen(command, env=os.environ | variables, stderr=subprocess.PIPE) as process:
        errors = process.stderr.read() if process.stderr else b""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(errors.decode())
    seconds, cpu_seconds = time.monotonic() - start, usage.ru_utime + usage.ru_stime
    return f"{seconds:.0f} s ({cpu_seconds:.0f} s of CPU), {usage.ru_maxrss / 2**20:.2f} GiB"


if __name__ == "__main__":
    main()
