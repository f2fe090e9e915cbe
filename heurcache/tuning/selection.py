"""Choosing what a tuning run times, and which kernels won it."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from heurcache._runtime.files import StrPath, open_text, write_atomically
from heurcache.cache.model_cache import ModelCache
from heurcache.cache.view import CacheView
from heurcache.errors import InvalidInput
from heurcache.families.conv import CONV
from heurcache.families.conv.keys import is_find_key
from heurcache.families.conv.problem import ConvProblem
from heurcache.formats.timings import Result
from heurcache.tuning import tuner

_MAX_WINNERS_CHARS = 2**26


def kernels_to_time(
    workload: Iterable[ConvProblem],
    source: str | None,
    view: CacheView,
    *,
    only: Sequence[str] = (),
    max_batch: int | None = None,
    max_bytes: float = math.inf,
) -> tuple[dict[ConvProblem, list[str]], Counter[str]]:
    """Return the problems to time, each with the names of the kernels that apply to it.

    The second result counts, by cause, the problems that were changed or passed over. `source` is
    the "module:name" of the user's kernels, or `None` for the built-in ones. Kernels that the
    errata in `view` forbid are left out, since they may hang the device.
    """
    problems, notes = tuner.runnable(workload, max_batch=max_batch, max_bytes=max_bytes)
    kernels = tuner.applicable_kernels(problems, source, only)
    if unserved := len(problems) - len(kernels):
        notes["passed over, as no kernel applies"] = unserved
    allowed = {}
    for problem, names in kernels.items():
        forbidden = view.forbidden_kernels(CONV, problem.facts(), names)
        notes.update(f"not timed with {name}, which errata forbid" for name in forbidden)
        if len(forbidden) < len(names):
            allowed[problem] = [name for name in names if name not in forbidden]
    return allowed, notes


def top_kernels(
    kernels: Mapping[ConvProblem, Sequence[str]], cache: ModelCache, arch: str, count: int
) -> dict[ConvProblem, list[str]]:
    """Keep, for each problem, only the `count` kernels that the arch's model ranks first."""
    return {
        problem: list(map(str, cache.rank(arch, problem, candidates=names).names[:count]))
        for problem, names in kernels.items()
    }


def winners_of(results: Iterable[Sequence[Result]]) -> list[Result]:
    """Given lists of results sorted by time, return the first of each, unless it failed."""
    return [fastest for fastest, *_ in results if fastest.time_ms < math.inf]


def write_winners(path: StrPath, winners: Sequence[Result]) -> None:
    """Write a JSON object that maps each problem's key to the name of its fastest kernel."""
    if len({result.device for result in winners}) > 1:
        raise InvalidInput("--winners holds one device's, and this cluster has unlike devices")
    document = {result.problem.key: result.kernel for result in winners}
    write_atomically(path, json.dumps(document, indent=1) + "\n")


def is_file_of_winners(path: StrPath) -> bool:
    """Say whether a file holds what `write_winners` writes."""
    with open_text(path) as stream:
        text = stream.read(_MAX_WINNERS_CHARS)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return False
    return isinstance(document, dict) and all(
        is_find_key(key) and isinstance(kernel, str) for key, kernel in document.items()
    )
