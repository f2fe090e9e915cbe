"""`autotune`: Triton's autotuner, timing only what a `Search` asks for.

Each new key gets an autotuner of Triton's own, so hooks, failures, logs and the listener behave as
usual. Two public hooks steer it: pruning hands it a list whose items are chosen as they are read,
and `do_bench` hears each time.
"""

import hashlib
import inspect
import math
import os
import re
import sys
import threading
import zlib
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

from heurcache.cache.model_cache import ModelCache
from heurcache.errors import HeurcacheError, ModelNotFound
from heurcache.formats.tables.rows import FORMAT_VERSION
from heurcache.ranking.ranking import Ranking, unencodable_reasons
from heurcache.search import Search
from heurcache.search.priors import Prior
from heurcache.triton.history import History, default_folder
from heurcache.triton.launch import (
    Arguments,
    Describe,
    Row,
    Warnings,
    check_count,
    device_name,
    log,
    problem_of,
    row_of,
    time_of,
    values_of,
)
from heurcache.triton.pruning import Adviser, why_unencodable

_Steps = Generator[tuple[Any, float | None], None, None]

_NEAREST_KEYS = 3
_HOOKS = ("reset_to_zero", "restore_value", "pre_hook", "post_hook")

# One search at a time in a process, since two would spoil each other's timings. It guards every
# kernel's `_template` and `_histories`, and is taken before a history's lock on a file.
_tuning = threading.RLock()


def _unlock_in_child() -> None:
    global _tuning
    _tuning = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)


def autotune(
    configs: Sequence[Any],
    key: Sequence[str],
    *positional: Any,
    budget: int = 30,
    solver: str | None = None,
    arch: str | None = None,
    problem: Describe | None = None,
    cache: ModelCache | None = None,
    folder: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Callable[[Any], "GuidedKernel"]:
    """Stand in for `triton.autotune`, whose arguments it takes, timing `budget` for a new key.

    The search starts from the keys already tuned, and from the model of `solver`, by default the
    kernel's name; `arch`, `problem` and `cache` are as for `prune`. Timings are kept in `folder`.
    Threads and processes that meet a key together wait for one of them to tune it.
    """
    import triton

    check_count("budget", budget)
    adviser = Adviser(solver or "kernel", arch, problem, cache)
    adviser.check()
    given = inspect.signature(triton.autotune).bind(configs, key, *positional, **options).arguments
    hooks = {name: given[name] for name in _HOOKS if name in given}

    def decorate(fn: Any) -> GuidedKernel:
        template = triton.autotune(**given)(fn)
        named = adviser._replace(solver=solver or template.base_fn.__name__)
        return GuidedKernel(template, hooks, budget, named, folder)

    return decorate


class GuidedKernel:
    """Launched as `kernel[grid](...)`, by any number of threads. A tuned key takes no lock.

    It is no subclass of Triton's autotuner, from which torch.compile would take every configuration
    to time. `cache` holds each key's winner, and `listeners` hear of each new timing.
    """

    def __init__(
        self,
        template: Any,
        hooks: dict[str, Any],
        budget: int,
        adviser: Adviser,
        folder: str | os.PathLike[str] | None,
    ) -> None:
        self._template, self._hooks, self._budget, self._adviser = template, hooks, budget, adviser
        self._folder = None if folder is None else Path(folder).expanduser().absolute()
        self.fn, self.base_fn, self.arg_names = template.fn, template.base_fn, template.arg_names
        self.configs, self.keys = list(template.configs), template.keys
        self.cache: dict[Hashable, Any] = {}
        self.listeners: list[Callable[[Arguments, Any, float], None]] = []
        self.best_config: Any = None
        self.configs_timings: dict[Any, list[float]] = {}
        self.table: Path | None = None
        self._histories: dict[Path, History] = {}
        self._warn = Warnings(self.base_fn.__name__)

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return partial(self.run, grid=grid, warmup=False)

    def run(self, *positional: Any, **keywords: Any) -> Any:
        run = _uncompiled_run() if "torch._dynamo" in sys.modules else _run
        return run(self, positional, keywords)

    def warmup(self, *positional: Any, **keywords: Any) -> Any:
        """Compile every configuration, as Triton's autotuner does."""
        with _tuning:
            return self._template.warmup(*positional, **keywords)

    def launch(self, positional: Sequence[Any], keywords: dict[str, Any]) -> Any:
        given = {**dict(zip(self.arg_names, positional, strict=False)), **keywords}
        arguments = {name: given[name] for name in self.arg_names if name in given}
        # As Triton's own key, with a descriptor's type too.
        key = (
            *(arguments[name] for name in self.keys if name in arguments),
            *(str(one.dtype) for one in map(_tensor, arguments.values()) if one is not None),
        )
        if (config := self.cache.get(key)) is None:
            if keywords.get("warmup"):  # It would time launches that do nothing, and keep that.
                others = {name: one for name, one in keywords.items() if name != "warmup"}
                return self.warmup(*positional, **others)
            with _tuning:
                if (config := self.cache.get(key)) is None:
                    self._template.nargs = dict(zip(self.arg_names, positional, strict=False))
                    allowed = self.configs
                    if len(allowed) > 1:
                        allowed = list(self._template.prune_configs(keywords))
                    if len(allowed) > 1:
                        return self._tune(key, allowed, arguments, positional, keywords)
                    self.cache[key] = config = allowed[0]
        self.best_config = config
        if config.pre_hook is not None:
            config.pre_hook({**given, **config.all_kwargs()})
        return self.fn.run(*positional, **keywords, **config.all_kwargs())

    def _tune(
        self,
        key: Hashable,
        allowed: list[Any],
        arguments: Arguments,
        positional: Sequence[Any],
        keywords: dict[str, Any],
    ) -> Any:
        """Have an autotuner of Triton's time what is asked for, and launch the fastest."""
        import triton

        self._template.nargs = None  # It would keep the tensors alive.
        problem = problem_of(arguments, self.keys, self._adviser.problem)
        history = self._history(problem)
        trials = _Trials(self._template.do_bench)
        trials.steps = self._steps(trials, history, problem, arguments, allowed)
        pruning, bench = {"early_config_prune": lambda *_, **__: trials}, trials.bench
        tuner = triton.autotune(allowed, self.keys, pruning, do_bench=bench, **self._hooks)(self.fn)
        tuner.do_bench = bench  # Triton 3.2 drops the argument.
        tuner.cache_results = False  # Triton's own cache would read the list before any timing.
        try:
            result = tuner.run(*positional, **keywords)
        finally:
            trials.steps.close()  # Frees the key for others, even while a traceback is kept.
        self.configs_timings = tuner.configs_timings
        self.cache[key] = self.best_config = tuner.best_config
        return result

    def _steps(
        self,
        trials: "_Trials",
        history: History,
        problem: Row,
        arguments: Arguments,
        allowed: list[Any],
    ) -> _Steps:
        """Give each configuration for Triton to time, and with it any time already known."""
        configs: dict[int, Any] = {}
        for config in allowed:
            configs.setdefault(history.place(values_of(config)), config)
        ranking = self._ranking(arguments, configs)
        known = history.times(problem)

        def is_done() -> bool:
            times = [time for place, time in known.items() if place in configs]
            is_spent = len(times) >= self._budget and min(times) < math.inf
            return is_spent or len(times) == len(configs)

        with nullcontext() if is_done() else history.claim(problem):
            earlier = {place: time for place, time in known.items() if place in configs}
            yield from ((configs[place], time) for place, time in earlier.items())
            if is_done():
                return
            rows = {place: values_of(config) for place, config in configs.items()}
            priors: list[Prior] = [] if ranking is None else [ranking]
            priors += [list(map(one.get, rows)) for one in history.nearest(problem, _NEAREST_KEYS)]
            search = Search(rows.values(), priors, zlib.crc32(repr(problem).encode()))
            for place, time in earlier.items():
                search.tell(rows[place], time)
            while not is_done() and (row := search.ask()) is not None:
                config = configs[history.place(row)]
                yield config, None
                search.tell(row, time := trials.last_time())
                history.add(row_of(problem, self.configs, config, time))
                for listener in self.listeners:
                    listener(arguments, config, time)

    def _ranking(self, arguments: Arguments, configs: dict[int, Any]) -> Ranking | None:
        """Return the model's ranking, if any, and drop from `configs` what errata rule out."""
        places, candidates = list(configs), list(map(values_of, configs.values()))
        try:
            ranking, _ = self._adviser.rank(arguments, candidates)
        except ModelNotFound as error:
            log.info("%s: searching without a model: %s", self._adviser.solver, error)
            return None
        except HeurcacheError as error:
            self._warn(type(error), f"searching without its model: {error}")
            return None
        if unknown := unencodable_reasons(ranking):
            self._warn(
                "unencodable", f"its model is no guide: {why_unencodable(unknown, candidates)}"
            )
        scored = zip(ranking.order, ranking.scores, strict=True)
        ruled_out = [i for i, score in scored if score == -math.inf and i not in unknown]
        for index in ruled_out if len(ruled_out) < len(places) else ():
            del configs[places[index]]
        return ranking

    def _history(self, problem: Row) -> History:
        """Whatever would make stored times stale is in the file's name."""
        import triton

        source = self.fn
        while not hasattr(source, "cache_key") and hasattr(source, "fn"):
            source = source.fn
        # The interpreter's kernels have no digest of their own.
        code = getattr(source, "cache_key", None) or inspect.getsource(self.base_fn)
        candidates = list(map(values_of, self.configs))
        facts = (FORMAT_VERSION, triton.__version__, code, list(problem), candidates)
        digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:12]
        words = (re.sub(r"\W+", "_", one)[:80] for one in (self.base_fn.__name__, device_name()))
        self.table = path = (self._folder or default_folder()) / ".".join([*words, digest, "csv"])
        if path not in self._histories:
            self._histories[path] = History(path, problem, candidates, self._warn)
        return self._histories[path]


class _Trials:
    """Stands for a list of configurations, each chosen once the one before has been timed."""

    steps: _Steps

    def __init__(self, bench: Callable[..., Any]) -> None:
        self._bench = bench
        self._known: float | None = None
        self._time: float | None = None

    def __len__(self) -> int:
        return 2  # Triton asks only whether there is a choice.

    def __iter__(self) -> Iterator[Any]:
        for config, known in self.steps:
            self._known, self._time = known, None
            yield config
            self.last_time()

    def bench(self, call: Callable[[], None], quantiles: Sequence[float]) -> list[float]:
        if self._known is not None:
            self._time = self._known
        else:
            self._time = math.inf  # It stands if Triton catches what the benchmark raises.
            timing = self._bench(call, quantiles=quantiles)
            self._time = time_of(timing)
            if isinstance(timing, Sequence) and self._time < math.inf:
                return [self._time, *timing[1:]]
        return [self._time] * len(quantiles)

    def last_time(self) -> float:
        if self._time is None:
            raise HeurcacheError(
                "this Triton lists its configurations before it times any, so a search cannot "
                "guide it. Use triton.autotune with heurcache.triton.prune."
            )
        return self._time


def _tensor(value: Any) -> Any:
    found = value if hasattr(value, "dtype") else getattr(value, "base", None)
    return found if hasattr(found, "dtype") else None


def _run(kernel: GuidedKernel, positional: Sequence[Any], keywords: dict[str, Any]) -> Any:
    return kernel.launch(positional, keywords)


@cache
def _uncompiled_run() -> Any:
    """Dynamo skips our files, but would still compile what they call: Triton, hooks and timers."""
    return sys.modules["torch"].compiler.disable(_run)
