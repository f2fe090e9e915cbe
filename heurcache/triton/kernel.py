"""`GuidedKernel`: an autotuner that times only the configurations that a search asks for."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from triton.runtime.autotuner import Autotuner

from heurcache.model.errata import Erratum
from heurcache.triton import pytorch
from heurcache.triton.guidance import Guidance
from heurcache.triton.history import History
from heurcache.triton.history_file import exact_value
from heurcache.triton.history_path import HistoryPaths, heuristics_below
from heurcache.triton.key_search import KeySearch
from heurcache.triton.launch import (
    Arguments,
    WarnOnce,
    dtype_of,
    log,
    parameter_names,
    problem_of,
)
from heurcache.triton.recording import TimingListener, listen_to_triton
from heurcache.triton.timing import SteeredCache, SteeredTimings
from heurcache.triton.turns import thread_turns

Pruner = Callable[..., Sequence[Any]]


class Settings(NamedTuple):
    """The arguments of `autotune` that say how to tune."""

    budget: int
    folder: Path | None
    collective: bool | None
    has_own_bench: bool


class _Launch(NamedTuple):
    positional: Sequence[Any]
    keywords: dict[str, Any]
    arguments: Arguments  # The kernel's own arguments by name, without options such as `grid`.
    errata: Sequence[Erratum]  # Those that apply to this launch.


class GuidedKernel(Autotuner):  # type: ignore[misc]
    """Triton's autotuner, with a guided search in place of timing every configuration.

    It has the attributes of its base class, and a program may reassign them in the same way. Any
    number of threads may launch it, because the state of a launch is never kept on this object:
    each search gets a plain `Autotuner` of its own. Threads share dictionaries, in which a race
    only repeats some work, and attributes such as `best_config`, which only report the latest
    launch.

    Attributes:
        cache: The winner for each key.
        table: The history file of the latest search.
        timing_listeners: Functions that are told of each new timing.
    """

    def __init__(
        self,
        fn: Any,
        triton_arguments: Mapping[str, Any],
        settings: Settings,
        make_guidance: Callable[[str], Guidance],
    ) -> None:
        self._pruner: Pruner | None = None
        self._guidance: Guidance = make_guidance(_name_of(fn))
        self._settings = settings
        super().__init__(fn, fn.arg_names, **triton_arguments)
        self.best_config: Any = None
        self.configs_timings: dict[Any, list[float]] = {}
        self.table: Path | None = None
        self.timing_listeners: list[TimingListener] = []
        self._initial_hooks = {"pre_hook": self.pre_hook, "post_hook": self.post_hook}
        self._paths = HistoryPaths(self, settings.folder)
        self._histories: dict[Path, History] = {}
        self._untuned_launches: Counter[Hashable] = Counter()
        self._warn = WarnOnce(self.base_fn.__name__)

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return partial(self.run, grid=grid, warmup=False)

    def run(self, /, *positional: Any, **keywords: Any) -> Any:
        return pytorch.outside_dynamo(GuidedKernel._run)(self, positional, keywords)

    def warmup(self, /, *positional: Any, **keywords: Any) -> list[Any]:
        """Compile every configuration that is left after pruning, and time none."""
        configs = self._prune(self._describe_launch(positional, keywords))
        return [self.fn.warmup(*positional, **keywords, **each.all_kwargs()) for each in configs]

    @property
    def early_config_prune(self) -> Pruner | None:
        """The user's pruning function, or the one that PyTorch is to use in a compiled graph.

        Under `wrap_triton`, Inductor never calls `run`. It times whatever this function keeps, so
        this is the only place to apply the errata and the budget. For a plain `kernel[grid]`,
        Dynamo cannot trace our function, so it breaks its graph and calls `run`. If there is
        nothing to apply, PyTorch sees an ordinary autotuner.
        """
        if pytorch.is_tracing() and (self._exceeds_budget() or self._guidance.all_errata()):
            return self._prune_for_graph
        return self._pruner

    @early_config_prune.setter
    def early_config_prune(self, pruner: Pruner | None) -> None:
        # A program may read this attribute and assign it back. Our function must not wrap itself.
        if pruner != self._prune_for_graph:
            self._pruner = pruner

    def _run(self, positional: Sequence[Any], keywords: dict[str, Any]) -> Any:
        launch = self._describe_launch(positional, keywords)
        if len(self.configs) == 1:
            return self._launch_with(self._guidance.allowed(self.configs, launch.errata)[0], launch)
        key = self._key(launch)
        if (config := self.cache.get(key)) is not None:
            return self._launch_with(config, launch)
        if keywords.get("warmup"):  # Such a launch only compiles, so its time would mean nothing.
            others = {name: value for name, value in keywords.items() if name != "warmup"}
            return self.warmup(*positional, **others)

        configs = self._prune(launch)
        if len(configs) == 1:
            self.cache[key] = configs[0]
            return self._launch_with(configs[0], launch)
        if self._is_collective():
            return self._time_all(key, configs, launch)
        if not self._should_search(key):
            return self._launch_with(configs[0], launch)
        with thread_turns.turn():
            if (config := self.cache.get(key)) is None:  # Another thread may have tuned it.
                return self._search(key, configs, launch)
        return self._launch_with(config, launch)

    def _describe_launch(self, positional: Sequence[Any], keywords: dict[str, Any]) -> _Launch:
        given = {**self._by_name(positional), **keywords}
        arguments = {name: given[name] for name in self.arg_names if name in given}
        return _Launch(positional, keywords, arguments, self._guidance.errata_for(arguments))

    def _by_name(self, positional: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.arg_names, positional, strict=False))

    def _key(self, launch: _Launch) -> Hashable:
        """Return Triton's key, extended by everything else that can change the winner."""
        arguments = launch.arguments
        key = [arguments[name] for name in self.keys if name in arguments]
        key += [str(dtype) for dtype in map(dtype_of, arguments.values()) if dtype is not None]
        if self._guidance.describe is not None:
            columns = self._guidance.describe(arguments)
            key += [(name, exact_value(value)) for name, value in columns.items()]
        key += [f"erratum {erratum.config}" for erratum in launch.errata]
        return tuple(key)

    def _launch_with(self, config: Any, launch: _Launch) -> Any:
        self.best_config = config
        parameters = config.all_kwargs()
        if config.pre_hook is not None:
            config.pre_hook({**self._by_name(launch.positional), **launch.keywords, **parameters})
        return self.fn.run(*launch.positional, **launch.keywords, **parameters)

    def _prune(self, launch: _Launch) -> list[Any]:
        """Apply the errata and the user's `prune_configs_by`, in the way that Triton does."""
        pruning = {
            "early_config_prune": partial(self._prune_early, launch.errata),
            "perf_model": self.perf_model,
            "top_k": self.configs_top_k,
        }
        autotuner = self._plain_autotuner(self.configs, pruning, do_bench=lambda *_, **__: None)
        autotuner.nargs = self._by_name(launch.positional)
        return list(autotuner.prune_configs(launch.keywords))

    def _prune_early(
        self,
        errata: Sequence[Erratum],
        configs: Sequence[Any],
        named: Arguments,
        /,
        **keywords: Any,
    ) -> list[Any]:
        allowed = self._guidance.allowed(configs, errata)
        if self._pruner is None:
            return allowed
        # The user's function may make new configurations, which errata may forbid too.
        return self._guidance.allowed(list(self._pruner(allowed, named, **keywords) or ()), errata)

    def _prune_for_graph(
        self, configs: Sequence[Any], named: Arguments, /, **keywords: Any
    ) -> list[Any]:
        """Choose the configurations that PyTorch puts in a graph. The tensors here hold no data."""
        traced = self._describe_launch((), {**named, **keywords})
        # A graph with symbolic sizes will serve other problems too, so every erratum counts.
        is_dynamic = any(map(pytorch.is_symbolic, traced.arguments.values()))
        errata = self._guidance.all_errata() if is_dynamic else traced.errata
        allowed = self._prune_early(errata, configs, named, **keywords)
        if len(allowed) < 2:
            return allowed
        # After pruning, PyTorch makes a new autotuner that restores and resets nothing, so timing
        # even two configurations could corrupt the output.
        changes_inputs = bool(self.restore_value or self.reset_to_zero)
        if not changes_inputs and (self.perf_model or self._is_collective()):
            return allowed
        search = self._key_search(allowed, pytorch.with_example_sizes(traced.arguments))
        shortlist = search.shortlist()
        if changes_inputs and len(shortlist) > 1:
            self._warn(
                "guess",
                "a graph gets a configuration that is only a guess. Launch the kernel with these "
                "sizes before compiling, to tune it.",
            )
            return shortlist[:1]
        return shortlist

    def _exceeds_budget(self) -> bool:
        return len(self.configs) > self._settings.budget

    def _is_collective(self) -> bool:
        """Say whether all ranks may have to time the same configurations in the same order.

        Triton's default benchmark repeats a kernel a different number of times on each rank, so a
        kernel that the ranks run together must have a `do_bench` of its own.
        """
        if self._settings.collective is not None:
            return self._settings.collective
        if not (self._settings.has_own_bench and pytorch.has_several_ranks()):
            return False
        if self._exceeds_budget():
            self._warn(
                "collective",
                "timing every configuration, in case its do_bench makes the ranks work together. "
                "Pass collective=False if it does not, or collective=True if it does.",
            )
        return True

    def _should_search(self, key: Hashable) -> bool:
        """After a search in which nothing ran, search again only at launch 2, 4, 8 and so on."""
        if key not in self._untuned_launches:
            return True
        self._untuned_launches[key] += 1  # A count that is lost in a race only delays the search.
        return self._untuned_launches[key].bit_count() == 1

    def _search(self, key: Hashable, configs: list[Any], launch: _Launch) -> Any:
        """Time what the search asks for, and launch the fastest configuration."""

        def tell_listeners(config: Any, time_ms: float) -> None:
            for listener in self.timing_listeners:
                listener(launch.arguments, config, time_ms)

        search = self._key_search(configs, launch.arguments)
        # Closing the steps lets other processes tune the key, even while a traceback is kept.
        with closing(search.steps(tell_listeners)) as steps:
            timings = SteeredTimings(steps, self.do_bench)
            # Triton times each configuration in the list that its pruner returns. `timings` acts as
            # that list, and asks the search for the next configuration after each timing.
            pruning = {"early_config_prune": lambda *_, **__: timings}
            autotuner = self._plain_autotuner(configs, pruning, timings.bench)
            autotuner.cache = SteeredCache(lambda: search.winner() or configs[0])
            result = autotuner.run(*launch.positional, **launch.keywords)
        self._copy_results(autotuner)
        if search.winner() is None:
            self._warn("failed", "every configuration failed its timing, so the key is not tuned")
            self._untuned_launches.setdefault(key, 1)
        else:
            self.cache[key] = autotuner.best_config
            self._untuned_launches.pop(key, None)
        return result

    def _time_all(self, key: Hashable, configs: list[Any], launch: _Launch) -> Any:
        """Tune as Triton does: wait for nobody, use no history, and time each in order."""
        log.info("%s: timing every configuration on every rank", self.base_fn.__name__)
        autotuner = self._plain_autotuner(configs, None, self.do_bench)
        for listener in self.timing_listeners:
            listen_to_triton(autotuner, listener)
        result = autotuner.run(*launch.positional, **launch.keywords)
        self._copy_results(autotuner)
        self.cache[key] = autotuner.best_config
        return result

    def _key_search(self, configs: list[Any], arguments: Arguments) -> KeySearch:
        problem = problem_of(arguments, self.keys, self._guidance.describe, exact_value)
        own_names = parameter_names(self.configs)
        # When PyTorch traces the kernel, it adds the heuristics' results to the configurations.
        known_names = set(own_names).union(*(layer.values for layer in heuristics_below(self)))
        added_names = [name for name in parameter_names(configs) if name not in known_names]
        self.table = path = self._paths.find(list(problem), added_names)
        if path not in self._histories:
            history = History(path, list(problem), [*own_names, *added_names], self._warn)
            self._histories.setdefault(path, history)
        return KeySearch(
            configs,
            arguments,
            problem,
            budget=self._settings.budget,
            history=self._histories[path],
            guidance=self._guidance,
            warn=self._warn,
        )

    def _plain_autotuner(
        self,
        configs: Sequence[Any],
        pruning: Mapping[str, Any] | None,
        do_bench: Callable[..., Any],
    ) -> Any:
        """Return one of Triton's own autotuners, with this kernel's hooks, for a single launch."""
        # Triton's default hooks keep tensors on their autotuner, so the new one makes its own pair.
        hooks = {"pre_hook": self.pre_hook, "post_hook": self.post_hook}
        is_user_defined = self.user_defined_pre_hook or self.user_defined_post_hook
        if hooks == self._initial_hooks and not is_user_defined:
            hooks = {}
        autotuner = Autotuner(
            self.fn,
            self.arg_names,
            configs,
            [],
            self.reset_to_zero,
            self.restore_value,
            prune_configs_by=pruning,
            do_bench=do_bench,
            **hooks,
        )
        autotuner.keys = self.keys
        # Triton's disk cache would read all of `SteeredTimings` before the first timing.
        autotuner.cache_results = False
        return autotuner

    def _copy_results(self, autotuner: Any) -> None:
        self.best_config = autotuner.best_config
        self.configs_timings = autotuner.configs_timings
        self.bench_time = autotuner.bench_time


def _name_of(kernel: Any) -> str:
    while hasattr(kernel, "fn"):
        kernel = kernel.fn
    return str(kernel.__name__)
