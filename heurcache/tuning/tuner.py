"""A tuning run: choose the problems and kernels, skip those already timed, and time the rest."""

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
from heurcache.dispatch.kernel import Kernel, check_applies
from heurcache.errors import InvalidInput
from heurcache.families.conv.problem import ConvProblem
from heurcache.formats.timings import OK, Device, Result, Results, appending
from heurcache.tuning.measure import Measurement, Task, load_kernels, measure, prepare
from heurcache.tuning.pools import open_pool

_FLOAT32_BYTES = 4
_GIBIBYTE = 2**30

_log = logging.getLogger("heurcache")


class TuneOptions(NamedTuple):
    """The options of a tuning run.

    `source` names the kernels as `module:name`, or is None for the built-in ones. With `retry`,
    kernels that failed in an earlier run are timed again.
    """

    arch: str = "cpu"
    source: str | None = None
    repeats: int = 5
    timeout: float = 300.0
    retry: bool = False
    scheduler: str | None = None


class Tuned(NamedTuple):
    """The outcome of a tuning run.

    `results` has one list, fastest first, for each problem and each device that timed it. `added`
    counts the new results, and `lost` counts the tasks whose machine was lost.
    """

    results: list[list[Result]]
    added: int
    lost: int


def runnable(
    problems: Iterable[ConvProblem],
    *,
    max_batch: int | None = None,
    max_bytes: float = math.inf,
) -> tuple[list[ConvProblem], Counter[str]]:
    """Convert problems to the form in which they can be timed, and drop duplicates.

    That form is a forward convolution, channels first, in fp32 or fp16. The second result counts
    how many problems were changed or dropped for each reason.
    """
    found: dict[ConvProblem, None] = {}
    notes: Counter[str] = Counter()
    for problem in dict.fromkeys(problems):
        batch, *image = problem.input_shape
        converted = ConvProblem(
            (min(batch, max_batch or batch), *image),
            problem.weight_shape,
            problem.stride,
            problem.padding,
            problem.dilation,
            problem.groups,
            dtype="fp16" if problem.dtype == "fp16" else "fp32",
        )
        shapes = converted.input_shape, converted.weight_shape, converted.output_shape
        if _FLOAT32_BYTES * sum(map(math.prod, shapes)) > max_bytes:
            notes[f"passed over, with arrays above {max_bytes / _GIBIBYTE:g} GiB (--max-gib)"] += 1
            continue
        changes = {
            "backward, timed as the layer's forward convolution": problem.direction != "forward",
            "of another type, timed in fp32": problem.dtype != converted.dtype,
            "of another layout, timed channels first": problem.layout != converted.layout,
            f"timed at batch {max_batch}": batch != converted.input_shape[0],
            "then the same as another, timed once": converted in found,
        }
        notes.update(note for note, made in changes.items() if made)
        found[converted] = None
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
    applicable = {}
    for problem in problems:
        names = [kernel.name for kernel in chosen if _applies(kernel, problem)]
        if names:
            applicable[problem] = names
    return applicable


def _applies(kernel: Kernel, problem: ConvProblem) -> bool:
    try:
        return check_applies(kernel, problem)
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
    """Time the kernels in `wanted` that the table at `path` lacks, and append the results to it.

    `progress` receives the number of results so far and the total. Both include the results that
    the table already held.
    """
    names = frozenset(name for kernels in wanted.values() for name in kernels)
    setup = Setup(partial(prepare, options.source, options.arch, names), options.timeout)
    with closing(open_pool(options.scheduler, setup)) as pool, appending(path) as out:
        if out.table.skipped:
            _log.warning("%s: %s", path, out.table.damage())
        devices = dict.fromkeys(pool.survey())
        all_devices = dict.fromkeys([*devices, *out.table.results])
        if len(all_devices) > 1:
            listed = "; ".join(map(str, all_devices))
            _log.warning("%s will hold unlike devices' timings, kept apart: %s", path, listed)
        batches = _plan_batches(wanted, out.table, list(devices), options.retry)
        total = sum(map(len, wanted.values()))
        done = total - sum(map(len, batches))
        added = lost = 0
        progress(done, total)
        measure_task = partial(measure, options.source, options.repeats)
        for (problem, kernel), value, error, device in pool.run(measure_task, batches):
            if error is not None and error.kind == "lost":
                lost += 1  # The kernel is not at fault, so nothing is recorded against it.
            elif _untimed(out.table, options.retry, device, problem, [kernel]):
                out.append(Result(device, problem, kernel, *_measurement(value, error)))
                devices[device] = None
                added += 1
            done += 1
            progress(done, total)
    results = []
    for problem in wanted:
        for device in devices:
            if by_kernel := out.table.of(device, problem):
                results.append(sorted(by_kernel.values(), key=lambda result: result.time_ms))
    return Tuned(results, added, lost)


def _plan_batches(
    wanted: Mapping[ConvProblem, Sequence[str]], table: Results, devices: list[Device], retry: bool
) -> list[list[Task]]:
    """Return one batch of tasks for each problem that no device has timed completely."""
    batches = []
    for problem, kernels in wanted.items():
        untimed_by_device = [_untimed(table, retry, device, problem, kernels) for device in devices]
        if all(untimed_by_device):
            # The batch may run on any device, and it must complete the problem there.
            untimed = {kernel for names in untimed_by_device for kernel in names}
            batches.append([Task(problem, kernel) for kernel in kernels if kernel in untimed])
    return batches


def _untimed(
    table: Results, retry: bool, device: Device, problem: ConvProblem, kernels: Sequence[str]
) -> list[str]:
    """Return those of `kernels` that still have to be timed for this device and problem."""
    recorded = table.of(device, problem)
    return [
        name for name in kernels if name not in recorded or (retry and recorded[name].status != OK)
    ]


def _measurement(value: Measurement, error: TaskFailed | None) -> Measurement:
    return value if error is None else Measurement(error.kind, note=str(error))
