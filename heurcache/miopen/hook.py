"""`enable`: sends every convolution of PyTorch past an advisor, and never stops the job."""

import atexit
import logging
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from os.path import realpath
from typing import TYPE_CHECKING, Self

from heurcache._runtime.files import StrPath
from heurcache._runtime.forking import renew_after_fork
from heurcache.errors import HeurcacheError, InvalidProblem, ModelNotFound
from heurcache.families.conv import CONV
from heurcache.families.conv.problem import ConvProblem, from_key
from heurcache.miopen import switches as environment
from heurcache.miopen.advisor import Advisor
from heurcache.miopen.folders import default_user_folder
from heurcache.miopen.installation import Installation
from heurcache.miopen.live_db import MAX_RUNNING_GUESSES, remove_clock_counts
from heurcache.miopen.splitting import smaller_batches
from heurcache.workload.calls import Call, with_changes
from heurcache.workload.pytorch import sends_channels_last

if TYPE_CHECKING:
    from heurcache.miopen.torch_kernels import Switches

_log = logging.getLogger(__name__)

# `adapt` is advised once the user find-db has this many records that no adapted model has seen.
_RECORDS_WORTH_ADAPTING = 200


@dataclass(frozen=True)
class HookStats:
    """How many distinct problems got each of the advisor's actions, and remarks on the job."""

    measured: int
    guessed: int
    find: int
    notes: tuple[str, ...]


class Observer:
    """Hears what a hook does, as it happens. This one only logs the warning."""

    def on_advice(self, key: str, action: str) -> None:
        pass

    def on_note(self, text: str) -> None:
        pass

    def on_warning(self, text: str) -> None:
        _log.warning("%s", text)


class Hook:
    """An advisor in PyTorch's dispatcher. It is also a context manager, which disables it.

    The advisor is built at the first convolution. After any fault the hook gives one warning, and
    leaves every later problem to Find. `_lock` guards all fields, and is held while the advisor
    works, so a thread with a new shape waits for one that came before it.
    """

    def __init__(
        self,
        db: StrPath | None,
        system_db: StrPath | Iterable[StrPath],
        arch: str | None,
        *,
        rehearse: bool,
        observer: Observer,
    ) -> None:
        # Under `heurcache run`, importing torch starts another hook, which must not find
        # `torch_kernels` half imported.
        import torch  # noqa: F401

        from heurcache.miopen import torch_kernels

        self._db, self._system_db, self._arch = db, system_db, arch
        self._rehearse, self._observer = rehearse, observer
        self._lock = threading.RLock()
        self._advisor: Advisor | None = None
        self._is_stopped = self._has_warned = False
        self._actions: dict[ConvProblem, str] = {}
        self._notes: list[str] = []
        renew_after_fork(self)
        device_keys = ["CUDA"] if torch_kernels.is_rocm() else []
        if rehearse:
            device_keys = ["CPU", "CUDA"]
        if not device_keys:
            self._note("this PyTorch is not built for ROCm, so it does not use MIOpen")
        self._watch: torch_kernels.KernelWatch | None = None
        self._watch = torch_kernels.KernelWatch(device_keys, self._on_new_call)
        atexit.register(self.disable)

    def stats(self) -> HookStats:
        """Count the distinct problems so far. This waits for a decision that is in progress."""
        with self._lock:
            counts = Counter(self._actions.values())
            notes = tuple(self._notes)
        return HookStats(counts["measured"], counts["guessed"], counts["find"], notes)

    def disable(self) -> None:
        """Restore PyTorch's own kernels. No other thread may be inside a convolution meanwhile."""
        with self._lock:
            watch, self._watch = self._watch, None
            if watch is None:
                return
            watch.remove()
            atexit.unregister(self.disable)
            if self._advisor is not None and not self._is_stopped:
                with self._guarded():
                    self._leave_folder_safe(self._advisor)
            self._is_stopped = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.disable()

    def renew(self) -> None:
        """Replace the lock in a forked child, where its holder may not exist."""
        self._lock = threading.RLock()

    def _on_new_call(self, call: Call, directions: Sequence[str], switches: "Switches") -> None:
        with self._lock, self._guarded():
            if not switches.miopen_enabled:
                self._note("MIOpen was turned off by torch.backends.cudnn.enabled")
                return
            self._note_settings(switches)
            problems = []
            for direction in directions:
                # PyTorch runs such a call without MIOpen, or raises an error of its own.
                with suppress(InvalidProblem):
                    problems.append(call.problem(direction))
            for problem in problems:
                self._advise(problem, switches)

    def _advise(self, problem: ConvProblem, switches: "Switches") -> None:
        if self._advisor is None and not self._is_stopped:
            with self._guarded():
                self._advisor = self._open_advisor()
        advisor = self._advisor
        for part in _as_sent_to_miopen(problem, advisor.installation if advisor else None):
            action = "find"
            if advisor is not None and not self._is_stopped:
                with self._guarded():
                    action = advisor.prepare(
                        part,
                        immediate=switches.immediate,
                        deterministic=switches.deterministic,
                        runs_find=not (self._rehearse or environment.is_fast_find_mode()),
                    ).action
                    self._note_state_of(advisor)
            if part not in self._actions:
                self._actions[part] = action
                self._observer.on_advice(part.key, action)

    def _open_advisor(self) -> Advisor:
        from heurcache.miopen.torch_kernels import running_miopen_version

        version = None if self._rehearse else running_miopen_version()
        found = Installation.find(self._db, self._system_db, self._arch, running_version=version)
        miopens_folder = default_user_folder()
        if not self._rehearse and realpath(found.user_folder) != realpath(miopens_folder):
            self._note(
                f"MIOpen reads {miopens_folder}, so it ran Find despite the records in "
                f"{found.user_folder} (see MIOPEN_USER_DB_PATH)"
            )
        return Advisor(found)

    def _leave_folder_safe(self, advisor: Advisor) -> None:
        if self._rehearse:  # The folder is about to be copied to where the job will run.
            remove_clock_counts(advisor.installation)
        else:  # A later job may use immediate mode, and may run without the hook.
            guessed = [problem for problem, action in self._actions.items() if action == "guessed"]
            advisor.withdraw_inexact_guesses(guessed)

    def _note_settings(self, switches: "Switches") -> None:
        setting = environment.setting_that_ignores_records()
        if switches.benchmark and not switches.immediate:
            setting = setting or "torch.backends.cudnn.benchmark"
        if setting is not None:
            self._note(f"{setting} tells MIOpen to ignore records, so it may have run Find anyway")
        elif switches.immediate or environment.is_fast_find_mode():
            self._note("in this mode, MIOpen makes its own guess in place of each Find")

    def _note_state_of(self, advisor: Advisor) -> None:
        fault, device = advisor.decider.model_fault, advisor.installation.device
        if fault is not None:
            cause = f"{device} has no model" if isinstance(fault, ModelNotFound) else str(fault)
            self._warn(f"{cause}, so Find runs until this MIOpen's own measurements give a guess")
        learnt = advisor.adaptation.user_records if advisor.adaptation else 0
        if len(advisor.user_find_db.measured) - learnt >= _RECORDS_WORTH_ADAPTING or (
            advisor.adaptation is None and advisor.measurements.has_system_find_db
        ):
            self._note("`heurcache adapt` would help")
        if advisor.databases.dropped:
            self._note(f"only the latest {MAX_RUNNING_GUESSES:,} or so guesses were kept")

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Turn any fault of ours into the one warning."""
        try:
            yield
        except Exception as error:
            self._is_stopped = True
            cause = str(error) if isinstance(error, HeurcacheError) else repr(error)
            self._note("heurcache stopped after a fault")
            self._warn(f"MIOpen runs Find as usual from here on, because of this fault: {cause}")

    def _note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.append(text)
            self._observer.on_note(text)

    def _warn(self, text: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._observer.on_warning(text)


def _as_sent_to_miopen(
    problem: ConvProblem, installation: Installation | None
) -> list[ConvProblem]:
    """Return the problems that MIOpen is given for one direction of a PyTorch call."""
    if installation is not None:
        is_channels_last = problem.layout in ("NHWC", "NDHWC")
        if is_channels_last and not sends_channels_last(problem.spatial_dim, installation.version):
            problem = with_changes(problem, layout="NCHW")
        if problem.dtype == "fp32" and environment.allows_tf32():
            problem = from_key(f"{problem.key}_cxTF32")
        problem = CONV.as_run_on(installation.device.name, problem)
    return list(smaller_batches(problem)) or [problem]


def enable(
    db: StrPath | None = None,
    system_db: StrPath | Iterable[StrPath] = (),
    arch: str | None = None,
    rehearse: bool = False,
) -> Hook:
    """Send every convolution that PyTorch runs on a ROCm device past an `Advisor`.

    The first three arguments are the advisor's. With `rehearse`, convolutions on any device count
    as the GPU's. This imports torch, and raises `InvalidInput` if that is older than 2.9.
    """
    return Hook(db, system_db, arch, rehearse=rehearse, observer=Observer())
