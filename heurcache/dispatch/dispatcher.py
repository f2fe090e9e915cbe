"""`Dispatcher`, the public entry point of this package."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from numpy import ndarray

from heurcache._runtime.files import StrPath
from heurcache._runtime.text import brief
from heurcache.cache.model_cache import ModelCache, default_cache
from heurcache.devices.names import parse_arch
from heurcache.dispatch.call import Call, SharedState
from heurcache.dispatch.explanation import explain
from heurcache.dispatch.faults import Faults
from heurcache.dispatch.kernel import Kernel
from heurcache.dispatch.kernels import builtin_kernels
from heurcache.dispatch.operands import Arrays, Operands
from heurcache.dispatch.planner import Planner
from heurcache.dispatch.profile import Profile
from heurcache.dispatch.quarantine import Quarantine
from heurcache.dispatch.quarantine_file import QuarantineEntry
from heurcache.dispatch.registry import register
from heurcache.dispatch.run import DEFAULT_DEADLINES, Deadlines
from heurcache.dispatch.watchdog import Watchdog
from heurcache.errors import InvalidInput
from heurcache.families.conv.problem import ConvProblem, from_key

if TYPE_CHECKING:
    from heurcache.dispatch.pytorch.layers import Attachment

_Axes = int | Sequence[int]


class Dispatcher:
    """Computes convolutions with the kernel that `arch`'s model picks.

    Any number of threads may share a dispatcher. docs/guides/dispatch.md describes its rules and
    their limits.

    - `kernels` are the only kernels to choose from. They are tried in the given order where the
      model does not rank them. The default is the built-in kernels.
    - `reset()` is called to recover the device after a kernel hangs.
    - `state_dir` is a folder in which the quarantine outlives this process and is shared with
      other processes.
    - `cache` supplies the model and the errata.
    - `winners` maps find-db keys to the kernel to try first, whatever the model says.
    """

    def __init__(
        self,
        arch: str = "cpu",
        kernels: Iterable[Kernel] | None = None,
        deadlines: Deadlines | None = None,
        reset: Callable[[], object] | None = None,
        state_dir: StrPath | None = None,
        *,
        cache: ModelCache | None = None,
        winners: Mapping[str, str] | None = None,
    ) -> None:
        self._arch = str(parse_arch(arch))
        _check_optional("deadlines", deadlines, isinstance(deadlines, Deadlines), "a Deadlines")
        _check_optional("reset", reset, callable(reset), "a function")
        _check_optional("cache", cache, isinstance(cache, ModelCache), "a ModelCache")
        self._given_kernels = None if kernels is None else _check_kernels(kernels)
        self._winners = {} if winners is None else _parse_winners(winners)
        self._cache = cache or default_cache()
        quarantine = Quarantine(state_dir)
        self._shared = SharedState(
            deadlines or DEFAULT_DEADLINES,
            Watchdog(reset, quarantine),
            quarantine,
            Faults(quarantine),
            Profile(),
        )
        self._planner = self._new_planner(self._arch, self._given_kernels or builtin_kernels())
        # The planners for tensors, by arch. This needs no lock: entries are never removed, and the
        # atomic `setdefault` settles a race to add one.
        self._tensor_planners: dict[str, Planner] = {}
        self._id = register(self._perform_on)

    @property
    def arch(self) -> str:
        return self._arch

    @property
    def deadlines(self) -> Deadlines:
        return self._shared.deadlines

    @property
    def profile(self) -> Profile:
        return self._shared.profile

    @property
    def quarantined(self) -> frozenset[str]:
        """The names of the kernels that are quarantined at this moment."""
        return frozenset(entry.kernel for entry in self.quarantine_entries())

    def conv(
        self,
        x: Any,
        w: Any,
        stride: _Axes = 1,
        padding: _Axes = 0,
        dilation: _Axes = 1,
        groups: int = 1,
        bias: Any = None,
    ) -> Any:
        """Convolve `x` (N, C, [D,] H, W) with `w` (K, C / groups, [Z,] Y, X) into a new array.

        `bias` (K) is added to the kernel's result. The operands must be all numpy arrays or all
        torch tensors. This blocks for at most the call deadline, and raises `InvalidProblem`,
        `NoKernel` or `DeadlineExceeded`.
        """
        geometry = (stride, padding, dilation, groups)
        # We need not import torch for this test: if nobody has imported it, `x` is no tensor.
        if type(x) is not ndarray and isinstance(
            x, getattr(sys.modules.get("torch"), "Tensor", ())
        ):
            from heurcache.dispatch.pytorch.conv import conv

            return conv(self._id, x, w, bias, geometry)
        y = Call(self._shared, self._planner, Arrays(x, w, bias, geometry)).perform()
        if bias is not None:
            spatial_dim = y.ndim - 2
            y += bias.reshape(-1, *[1] * spatial_dim)
        return y

    def attach(self, module: Any) -> "Attachment":
        """Send a torch module's Conv1d, Conv2d and Conv3d layers through `conv`, in place.

        The result's `remove()` undoes that, and so does the end of a `with` block around it.
        """
        from heurcache.dispatch.pytorch.layers import Attachment

        return Attachment(module, self.conv)

    def explain(self, problem: ConvProblem | str, *, device: Any = None) -> str:
        """Describe which model ranks a problem, the order of the kernels, and why any are dropped.

        With a torch `device`, the description is for tensors on that device. No kernel is run.
        """
        if isinstance(problem, str):
            problem = ConvProblem.parse(problem)
        if not isinstance(problem, ConvProblem):
            raise InvalidInput(f"problem must be a ConvProblem or its text, not {brief(problem)}")
        planner = self._planner if device is None else self._planner_for(device)
        return explain(self._shared, planner, problem)

    def quarantine_entries(self) -> list[QuarantineEntry]:
        """Return an entry for each quarantined kernel, with the reason and the calls before it."""
        self._shared.faults.review()
        self._shared.quarantine.sync()
        planners = (self._planner, *self._tensor_planners.copy().values())
        archs = {planner.arch_name for planner in planners}
        return [entry for entry in self._shared.quarantine.entries.values() if entry.arch in archs]

    def lift(self, kernel: str | None = None) -> list[str]:
        """Lift the quarantine of one kernel, or of all kernels, and return their names.

        The change is also saved in `state_dir`.
        """
        _check_optional("kernel", kernel, isinstance(kernel, str), "a kernel's name")
        entries = [entry for entry in self.quarantine_entries() if kernel in (None, entry.kernel)]
        self._shared.quarantine.lift([(entry.arch, entry.kernel) for entry in entries])
        return [entry.kernel for entry in entries]

    def _perform_on(self, operands: Operands, device: Any) -> Any:
        return Call(self._shared, self._planner_for(device), operands).perform()

    def _planner_for(self, device: Any) -> Planner:
        """Return the planner for tensors on a torch device.

        If the dispatcher has the default arch, "cpu", the device's own arch is used instead.
        """
        from heurcache.dispatch.tensors import arch_of

        arch = arch_of(device) if self._arch == "cpu" else self._arch
        planner = self._tensor_planners.get(arch)
        if planner is None:
            planner = self._planner
            if self._given_kernels is None or arch != self._arch:
                planner = self._new_planner(arch, self._given_kernels or builtin_kernels(gpu=True))
            planner = self._tensor_planners.setdefault(arch, planner)
        return planner

    def _new_planner(self, arch: str, kernels: Sequence[Kernel]) -> Planner:
        return Planner(arch, kernels, self._cache, self.deadlines, self.profile, self._winners)


def _check_optional(name: str, value: object, is_valid: bool, wanted: str) -> None:
    if value is not None and not is_valid:
        raise InvalidInput(f"{name} must be {wanted}, not {brief(value)}")


def _parse_winners(winners: object) -> dict[ConvProblem, str]:
    if not isinstance(winners, Mapping) or not all(
        isinstance(key, str) and isinstance(name, str) for key, name in winners.items()
    ):
        raise InvalidInput(f"winners must map find-db keys to kernels' names, not {brief(winners)}")
    found = {}
    for key, name in winners.items():
        try:
            found[from_key(key)] = name
        except InvalidInput as error:
            raise InvalidInput(f"winners: {brief(key)}: {error}") from error
    return found


def _check_kernels(kernels: object) -> list[Kernel]:
    listed = list(kernels) if isinstance(kernels, Iterable) else []
    if not listed or not all(isinstance(kernel, Kernel) for kernel in listed):
        raise InvalidInput(f"kernels must be a list of one Kernel or more, not {brief(kernels)}")
    name, count = Counter(kernel.name for kernel in listed).most_common(1)[0]
    if count > 1:
        raise InvalidInput(f"kernels: {count} are named {brief(name)}; each needs its own name")
    return listed
