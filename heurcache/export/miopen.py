"""Picks as MIOpen's user databases, with which it skips Find.

This follows MIOpen's and PyTorch's source, and has not met a running MIOpen.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from heurcache.cache.model_cache import ModelCache
from heurcache.devices.names import Arch, arch_of_database
from heurcache.errors import ModelNotFound, NothingToRank
from heurcache.export.miopen_folders import (
    base_name,
    has_only_sqlite,
    is_device,
    open_folder,
    system_databases,
)
from heurcache.families.conv import CONV, solvers
from heurcache.families.conv.convolution import MAX_SIZE
from heurcache.families.conv.keys import format_perf_key
from heurcache.families.conv.problem import ConvProblem
from heurcache.formats.miopen.databases import records_in
from heurcache.formats.miopen.guesses import spell_guess
from heurcache.formats.miopen.perf_db import perf_db_lines
from heurcache.model.ranking import Ranking, rows_of
from heurcache.workload.calls import changed

MAX_ITEMS = 10  # With more, PyTorch's immediate mode raises an error.

# These often win on gfx942 and gfx950, and a record would keep Find from trying them.
_LATE_SOLVERS = [
    f"ConvHipImplicitGemm{kind}Xdlops" for kind in ("GroupWrw", "3DGroupWrw", "3DGroupBwd")
]
_LATE_ARCHS = ("gfx942", "gfx950")
# PyTorch runs a tensor of 2**31 elements or more in batches of at most these many elements.
_PART_ELEMENTS = {"forward": 2**28, "backward_data": 2**27, "backward_weights": 2**29}


class Options(NamedTuple):
    """Each is the command line's option of the same name."""

    name: str | None = None
    system_db: Sequence[Path] = ()
    out_of_domain: bool = False
    no_immediate: bool = False
    borrow: str | None = None


class Export(NamedTuple):
    """`written` are the problems that now have a guess in `path`, of which `new` had none or
    another. `left` says why each other has none; `withdrawn` of those had one before.
    """

    path: Path
    written: list[ConvProblem]
    new: int
    withdrawn: int
    configured: int
    left: dict[ConvProblem, str]
    system: list[Path]
    notes: list[str]


class _Left(Exception):
    """Why a problem is left to Find."""


def export(
    problems: Iterable[ConvProblem],
    folder: Path,
    device: Arch | None,
    cache: ModelCache,
    options: Options,
) -> Export:
    """Write the picks that hide no measurement. Raises `InvalidInput`, and the cache's errors."""
    base, device = base_name(folder, device, options.name)
    given = list(dict.fromkeys(CONV.as_run_on(device.name, one) for one in problems))
    wanted = list(dict.fromkeys([*given, *(part for one in given for part in _parts(one))]))
    find_keys, perf_keys = {one.key for one in wanted}, set(map(format_perf_key, wanted))
    system = system_databases(device, options.system_db)
    measured = {
        (key, item.partition(":")[0].strip() if key in perf_keys else None)
        for path in system
        for key, items in records_in(path)
        if key in find_keys or key in perf_keys
        for item in items
    }
    picker, sqlite = _Picker(cache, device, options), has_only_sqlite(folder, base)
    lines, left, configurations = {}, {}, []
    with open_folder(folder) as user:
        find_db, perf_db = (user.database(f"{base}.{kind}.txt") for kind in ("ufdb", "udb"))
        for problem in wanted:
            try:
                if problem.key in find_db.other_keys:
                    raise _Left("the user find-db has it")
                if (problem.key, None) in measured:
                    raise _Left("the system find-db has it")
                pick, lines[problem] = picker.record(problem)
            except _Left as reason:
                left[problem] = str(reason)
                continue
            key = format_perf_key(problem)
            is_tuned = key in perf_db.other_keys or (key, pick) in measured
            if not (sqlite or is_tuned) and (found := picker.configuration(problem, pick)):
                configurations.append((problem, pick, found))
        perf_lines = perf_db_lines(configurations)
        user.write({find_db: (find_keys, list(lines.values())), perf_db: (perf_keys, perf_lines)})
    new = sum(find_db.guesses.get(problem.key) != line for problem, line in lines.items())
    withdrawn = sum(problem.key in find_db.guesses for problem in left)
    notes = {
        f"added {len(wanted) - len(given)} problems: the smaller batches in which PyTorch runs a "
        "tensor of 2^31 elements or more": len(wanted) > len(given),
        "no system find-db was found. If MIOpen has one, give --system-db, or a guess may hide "
        "one of its measurements.": not any("fdb" in path.name for path in system),
        "this MIOpen's perf-db is SQLite, so no configuration was written": sqlite,
        "PyTorch gives MIOpen channels-last tensors only with PYTORCH_MIOPEN_SUGGEST_NHWC=1": any(
            one.layout in ("NHWC", "NDHWC") for one in lines
        ),
    }
    said = [note for note, applies in notes.items() if applies]
    return Export(find_db.path, list(lines), new, withdrawn, len(perf_lines), left, system, said)


def undo(folder: Path, device: Arch | None) -> dict[Path, tuple[int, int]]:
    """Remove the exported lines. Return each file's count of them, and of those MIOpen changed."""
    with open_folder(folder) as user:
        listed = {
            user.database(name): len(exported.lines)
            for name, exported in user.ledger.items()
            if is_device(arch_of_database(name), device)
        }
        user.write({one: (one.guesses, []) for one in listed})
    return {one.path: (len(one.guesses), all_ - len(one.guesses)) for one, all_ in listed.items()}


class _Picker:
    def __init__(self, cache: ModelCache, device: Arch, options: Options) -> None:
        self._cache, self._device, self._options = cache, device, options
        known = cache.get_model(str(device), borrow=options.borrow).candidates
        self._unseen = [
            one for one in _LATE_SOLVERS if device.name in _LATE_ARCHS and one not in known
        ]

    def record(self, problem: ConvProblem) -> tuple[str, str]:
        """Return the pick and the find-db's line, or raise `_Left`."""
        try:
            ranking = self._rank(problem, None)
        except NothingToRank:
            raise _Left("the model knows no solver that can run it") from None
        if not (ranking.in_domain or self._options.out_of_domain):
            raise _Left(f"not in the model's domain (see --out-of-domain): {ranking.caveats[0]}")
        for solver in self._unseen:
            if self._can_run(solver, problem):
                raise _Left(f"{solver} may win, and the model has not seen it")
        rows = [row for row in rows_of(ranking) if self._can_run(row.name, problem)]
        rows = [row for row in rows if row.reason is None]
        if not rows:
            raise _Left(f"every solver is ruled out: {ranking.reasons[0]}")
        items, time_ns = {}, 0
        for row in rows:
            workspace = solvers.workspace_bytes(row.name, problem)
            if workspace is None and self._options.no_immediate:
                workspace = 0  # Find works out the true size, and only drops one that is too large.
            algorithm = solvers.algorithm(row.name, problem)
            if workspace is not None and algorithm is not None:
                # MIOpen sorts by time as a 32-bit float, so each is clearly above the last.
                time_ns = max(round((row.time_ms or 0) * 1e6), time_ns + time_ns // 1000 + 1)
                items[row.name] = f"{row.name}:{spell_guess(time_ns)},{workspace},{algorithm}"
            elif not items:
                unknown = "workspace (see --no-immediate)" if algorithm else "algorithm"
                raise _Left(f"the pick, {row.name}, has an unknown {unknown}")
        kept = list(items)[:MAX_ITEMS]
        if not any(map(solvers.is_sure, kept)):  # MIOpen takes the first that it finds applicable.
            kept[MAX_ITEMS - 1 :] = (
                list(filter(solvers.is_sure, items))[:1] or kept[MAX_ITEMS - 1 :]
            )
        return kept[0], f"{problem.key}={';'.join(items[name] for name in kept)}"

    def configuration(self, problem: ConvProblem, solver: str) -> str | None:
        try:
            ranking = self._rank(problem, solver)
        except (ModelNotFound, NothingToRank):
            return None
        usable = isinstance(ranking.best, str) and ranking.reasons[0] is None
        return ranking.best if usable and ranking.in_domain else None

    def _rank(self, problem: ConvProblem, solver: str | None) -> Ranking:
        return self._cache.rank(str(self._device), problem, solver, borrow=self._options.borrow)

    def _can_run(self, solver: str, problem: ConvProblem) -> bool:
        return solvers.why_not(self._device.name, solver, problem) is None


def _parts(problem: ConvProblem) -> Iterator[ConvProblem]:
    batch = problem.input_shape[0]
    elements = max(math.prod(problem.input_shape), math.prod(problem.output_shape))
    each = elements // batch
    size = max(1, _PART_ELEMENTS[problem.direction] // each)
    if elements > MAX_SIZE > size * each:
        yield from (changed(problem, batch=one) for one in (size, batch % size) if one)
