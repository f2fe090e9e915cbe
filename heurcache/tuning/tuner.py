"""A tuning run: choose the kernels, skip what the table holds, time the rest and append it."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

from heurcache._runtime.files import StrPath
from heurcache._runtime.text import brief
from heurcache.cluster import Setup, TaskFailed, open_pool
from heurcache.dispatch.kernel import Kernel
from heurcache.errors import InvalidInput
from heurcache.families.conv.problem import ConvProblem
from heurcache.formats.timings import OK, Device, Result, Table, appending
from heurcache.tuning.measure import Measurement, Step, load_kernels, measure, prepare

Plan = Mapping[ConvProblem, Sequence[str]]

_log = logging.getLogger("heurcache")


class Options(NamedTuple):
    """`source` is `module:name` of the kernels, or `None` for the built-in ones."""

    arch: str = "cpu"
    source: str | None = None
    repeats: int = 5
    timeout: float = 300.0
    retry: bool = False
    scheduler: str | None = None


class Tuned(NamedTuple):
    """`results` has one list for each planned problem and device that timed it, fastest first."""

    results: list[list[Result]]
    added: int
    lost: int


def plan(
    problems: Iterable[ConvProblem], source: str | None, only: Sequence[str] = ()
) -> dict[ConvProblem, list[str]]:
    """Return the kernels that apply to each problem, leaving out problems that have none."""
    kernels = load_kernels(source)
    for name in only:
        if name not in kernels:
            raise InvalidInput(f"no kernel is named {brief(name)}; there are {', '.join(kernels)}")
    chosen = [kernel for name, kernel in kernels.items() if name in only or not only]
    lists = {one: [k.name for k in chosen if _applies(k, one)] for one in problems}
    return {problem: names for problem, names in lists.items() if names}


def _applies(kernel: Kernel, problem: ConvProblem) -> bool:
    try:
        return kernel.applies is None or bool(kernel.applies(problem))
    except Exception as error:  # A user's rule can raise anything.
        raise InvalidInput(
            f"kernel {kernel.name}: its rule raised {error!r} on {problem}"
        ) from error


def tune(
    wanted: Plan,
    path: StrPath,
    options: Options,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Tuned:
    """Time what `path` lacks of `wanted`. `progress` counts results, those kept from before too."""
    names = frozenset(name for kernels in wanted.values() for name in kernels)
    setup = Setup(partial(prepare, options.source, options.arch, names), options.timeout)
    with closing(open_pool(options.scheduler, setup)) as pool, appending(path) as out:
        if out.table.skipped:
            _log.warning("%s: %s", path, out.table.damage())
        devices = dict.fromkeys(pool.survey())
        if others := [one for one in (*out.table.results, *devices) if one != next(iter(devices))]:
            known = "; ".join(map(str, dict.fromkeys([*devices, *others])))
            _log.warning("%s will hold unlike devices' timings, kept apart: %s", path, known)
        lacking = partial(_lacking, out.table, options.retry)
        batches = []
        for problem, kernels in wanted.items():
            # A batch may land on any device, and there it must complete the problem.
            missing = [lacking(device, problem, kernels) for device in devices]
            if all(missing):
                batches.append([Step(problem, k) for k in kernels if any(k in m for m in missing)])
        total = sum(map(len, wanted.values()))
        done, added, lost = total - sum(map(len, batches)), 0, 0
        progress(done, total)
        for (problem, kernel), value, error, device in pool.run(
            partial(measure, options.source, options.repeats), batches
        ):
            if error is not None and error.kind == "lost":  # No fault of the kernel's.
                lost += 1
            elif lacking(device, problem, [kernel]):
                out.append(Result(device, problem, kernel, *_measurement(value, error)))
                devices[device] = None
                added += 1
            done += 1
            progress(done, total)
    found = (out.table.of(device, problem) for problem in wanted for device in devices)
    by_time = [sorted(one.values(), key=lambda result: result.time_ms) for one in found if one]
    return Tuned(by_time, added, lost)


def _lacking(
    table: Table, retry: bool, device: Device, problem: ConvProblem, kernels: Sequence[str]
) -> list[str]:
    held = table.of(device, problem)
    return [name for name in kernels if name not in held or (retry and held[name].status != OK)]


def _measurement(value: Measurement, error: TaskFailed | None) -> Measurement:
    return value if error is None else Measurement(error.kind, note=str(error))
