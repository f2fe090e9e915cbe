"""Chooses the file for a kernel's history, so that timings which are out of date are never read.

The name is `KERNEL.DEVICE.DIGEST.csv`. The digest covers the Triton version, the kernel's source,
the columns and the configurations. Users have files with these names, so the way in which that
digest is computed must never change.

Timings also depend on the kernel's heuristics and on the compiler's environment variables, which
together we call its variant. The first variant to use a name is noted in `.variants/NAME`, and
keeps the name. Any other variant gets a digest that covers the variant too.
"""

import contextlib
import hashlib
import inspect
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import triton
from triton.runtime.autotuner import Heuristics

from heurcache._runtime.files import write_atomically
from heurcache.errors import InvalidInput
from heurcache.formats.tables.rows import FORMAT_VERSION
from heurcache.triton.fingerprint import fingerprint
from heurcache.triton.launch import device_name, parameters_of

_DIGEST_CHARS = 12
_MAX_WORD_CHARS = 80  # Two such words and a digest fit in a file's name.


def default_folder() -> Path:
    """Read the variables at each call, so that a program may set them after importing heurcache."""
    if named := os.environ.get("HEURCACHE_TRITON_DIR"):
        return Path(named).expanduser()
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "heurcache")


class HistoryPaths:
    """Finds the history files of one autotuner. Threads that race here find the same files."""

    def __init__(self, autotuner: Any, folder: Path | None) -> None:
        self._autotuner = autotuner
        self._folder = folder
        # A heuristic may refer to values that change as the program runs, such as a counter. Each
        # is described only once, so that the file does not change from one key to the next.
        self._descriptions: dict[int, tuple[Any, object]] = {}

    def find(self, problem_names: Sequence[str], added_names: Sequence[str]) -> Path:
        """Return the file for a launch that is in progress on this thread.

        `added_names` are the parameters that only the configurations made by a pruner have.
        """
        autotuner = self._autotuner
        candidates = [parameters_of(config) for config in autotuner.configs]
        source = _source_of(autotuner)
        facts = (FORMAT_VERSION, triton.__version__, source, list(problem_names), candidates)
        variant = _digest((self._describe_heuristics(), _compiler_variables()))
        usual_path = self._path(_digest((*facts, *added_names)))
        variant_path = self._path(_digest((*facts, *added_names, variant)))
        if not os.path.exists(variant_path) and _claim_name(usual_path, variant):
            return usual_path
        return variant_path

    def _path(self, digest: str) -> Path:
        words = (self._autotuner.base_fn.__name__, device_name())
        safe_words = [re.sub(r"\W+", "_", word)[:_MAX_WORD_CHARS] for word in words]
        return (self._folder or default_folder()) / ".".join([*safe_words, digest, "csv"])

    def _describe_heuristics(self) -> list[tuple[str, object]]:
        described = []
        for layer in (*_heuristics_above(self._autotuner), *heuristics_below(self._autotuner)):
            for name, function in layer.values.items():
                if id(function) not in self._descriptions:
                    # Holding the function keeps its id from being reused.
                    self._descriptions[id(function)] = function, fingerprint(function)
                described.append((name, self._descriptions[id(function)][1]))
        return described


def heuristics_below(autotuner: Any) -> list[Any]:
    return [layer for layer in _layers(autotuner) if isinstance(layer, Heuristics)]


def _heuristics_above(autotuner: Any) -> list[Any]:
    """Return the `Heuristics` that wrap the autotuner, which only the call stack leads to."""
    found = []
    frame: FrameType | None = sys._getframe()  # noqa: SLF001
    while frame is not None:
        if frame.f_code is Heuristics.run.__code__:
            wrapper = frame.f_locals["self"]
            if any(layer is autotuner for layer in _layers(wrapper)):
                found.append(wrapper)
        frame = frame.f_back
    return found


def _layers(kernel: Any) -> list[Any]:
    """Return a kernel and everything that it wraps, down to the Python function."""
    layers = [kernel]
    while hasattr(layers[-1], "fn"):
        layers.append(layers[-1].fn)
    return layers


def _source_of(autotuner: Any) -> str:
    """Return Triton's digest of the kernel and the functions it calls, or else the source text."""
    for layer in _layers(autotuner.fn):
        if digest := getattr(layer, "cache_key", None):
            return str(digest)
    try:
        return inspect.getsource(autotuner.base_fn)  # The interpreter's kernels have no digest.
    except OSError:
        return fingerprint(autotuner.base_fn)


def _compiler_variables() -> list[tuple[str, str]]:
    """Return the environment variables that make Triton itself compile a kernel again."""
    from triton._C.libtriton import get_cache_invalidating_env_vars

    return sorted(get_cache_invalidating_env_vars().items())


def _claim_name(path: Path, variant: str) -> bool:
    """Give a file's name to `variant` unless another has it, and say whether `variant` has it."""
    note = path.parent / ".variants" / path.name
    if not os.path.exists(note):
        # This fails if another process was first, or if the folder cannot be written.
        with contextlib.suppress(InvalidInput):
            write_atomically(note, variant, replace=False)
    try:
        return note.read_bytes() == variant.encode()
    except OSError:
        return True


def _digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:_DIGEST_CHARS]
