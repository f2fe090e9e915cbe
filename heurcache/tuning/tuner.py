"""A tuning run: choose the problems and kernels, skip what the table holds, and time the rest."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

from heurcache._runtime.files import StrPath
from heurcache._runtime.process import Setup, TaskFailed
from heurcache._runtime.text import brief
from heurcache.dispatch.kernel import Kernel, ask
from heurcache.errors import InvalidInput
from heurcache.families.conv.problem import ConvProblem
from heurcache.formats.timings import OK, Device, Result, Results, appending
from heurcache.tuning.measure import Measurement, Task, load_kernels, measure, prepare
from heurcache.tuning.pools import open_pool

_log = logging.getLogger("heurcache")


class TuneOptions(NamedTuple):
    """`source` is `module:name` of the kernels, or `None` for the built-in ones."""

    arch: str = "cpu"
    source: str | None = None
    repeats: int = 5
    timeout: float = 300.0
    retry: bool = False
    scheduler: str | None = None


class Tuned(NamedTuple):
    """`results` has one list for each problem and device that timed it, fastest first."""

    results: list[list[Result]]
    added: int
    lost: int


def runnable(
    problems: Iterable[ConvProblem],
    *,
    max_batch: int | None = None,
    max_bytes: float = math.inf,
) -> tuple[list[ConvProblem], Counter[str]]:
    """Return distinct forward, channels-first fp32 or fp16 problems, and counts of the changes."""
    found: dict[ConvProblem, None] = {}
    notes: Counter[str] = Counter()
    for problem in dict.fromkeys(problems):
        batch, *image = problem.input_shape
        plain = ConvProblem(
            (min(batch, max_batch or batch), *image),
            problem.weight_shape,
            *(problem.stride, problem.padding, problem.dilation, problem.groups),
            dtype="fp16" if problem.dtype == "fp16" else "fp32",
        )
        shapes = plain.input_shape, plain.weight_shape, plain.output_shape
        if 4 * sum(map(math.prod, shapes)) > max_bytes:
            notes[f"passed over, with arrays above {max_bytes / 2**30:g} GiB (--max-gib)"] += 1
            continue
        changes = {
            "backward, timed as the layer's forward convolution": problem.direction != "forward",
            "of another type, timed in fp32": problem.dtype != plain.dtype,
            "of another layout, timed channels first": problem.layout != plain.layout,
            f"timed at batch {max_batch}": batch != plain.input_shape[0],
            "then the same as another, timed once": plain in found,
        }
        notes.update(note for note, made in changes.items() if made)
        found[plain] = None
    return list(found), notes


def applicable_kernels(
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
        return ask(kernel, problem)
    except Exception as error:  # A user's rule can raise anything.
        raise InvalidInput(
            f"kernel {kernel.name}: its rule raised {error!r} on {problem}"
        ) from error


def tune(
    wanted: Mapping[ConvProblem, Sequence[str]],
    path: StrPath,
    options: TuneOptions,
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
                batches.append([Task(problem, k) for k in kernels if any(k in m for m in missing)])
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
    table: Results, retry: bool, device: Device, problem: ConvProblem, kernels: Sequence[str]
) -> list[str]:
    held = table.of(device, problem)
    return [name for name in kernels if name not in held or (retry and held[name].status != OK)]


def _measurement(value: Measurement, error: TaskFailed | None) -> Measurement:
    return value if error is None else Measurement(error.kind, note=str(error))
