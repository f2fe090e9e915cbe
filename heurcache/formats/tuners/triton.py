"""Reading the `<kernel>.autotune.json` files in Triton's cache.

The log that Triton's autotuner prints holds no times. It is recognised only so that the user can be
told what to give instead.
"""

import os
from collections.abc import Iterator
from typing import Any

from heurcache.families.table.values import element_bits
from heurcache.formats.tuners.base import DAMAGED, Run, Tuner, TunerFile


def _read_runs(file: TunerFile) -> Iterator[Run]:
    match file.parse_json(file.text()):
        case {"key": list(key), "configs_timings": list(entries)}:
            problem = _problem_of_key(key)
        case _:
            raise file.error('its "key" and "configs_timings" must be lists')
    kernel = os.path.basename(file.path).partition(".")[0]
    for entry in entries:
        match entry:
            # The time is a list of quantiles that starts with the median, or a single number.
            case [{"kwargs": dict(arguments), **launch_options}, [median, *_] | median]:
                config = {str(name): value for name, value in (arguments | launch_options).items()}
                config.pop("pre_hook", None)
                if (time_ms := file.time_ms(median)) is not None:
                    yield Run(kernel, problem, config, time_ms)
            case _:
                file.skipped[DAMAGED] += 1


def _problem_of_key(key: list[Any]) -> dict[str, Any]:
    """Name the parts of a cache key: first the unnamed key arguments, then each tensor's type.

    The first tensor's type is `dtype`. A later tensor's type is listed only if it differs.
    """
    argument_count = len(key)
    while argument_count > 0 and _is_dtype(key[argument_count - 1]):
        argument_count -= 1
    arguments, dtypes = key[:argument_count], key[argument_count:]
    problem = {f"key_{index}": value for index, value in enumerate(arguments)}
    for index, dtype in enumerate(dtypes):
        if index == 0:
            problem["dtype"] = dtype
        elif dtype != dtypes[0]:
            problem[f"dtype_{index}"] = dtype
    return problem


def _is_dtype(value: object) -> bool:
    return isinstance(value, str) and (value.startswith("torch.") or element_bits(value) > 0)


TRITON = Tuner(
    name="Triton autotune cache",
    signatures=(r'"configs_timings"\s*:',),
    read_runs=_read_runs,
    starts_with="{",
)
TRITON_LOG = Tuner(
    name="Triton printed log",
    signatures=(r"Triton autotuning for function |Autotuning kernel \w+ with config ",),
    read_runs=lambda _file: (),
    remedy="Triton prints only candidates and winners. Set TRITON_CACHE_AUTOTUNING=1 and give "
    "its cache folder, or use heurcache.triton.record",
)
