"""`Dispatcher`: the public face of this package."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from numpy import ndarray

from heurcache._runtime.files import StrPath
from heurcache._runtime.text import brief
from heurcache.cache.model_cache import ModelCache, default_cache
from heurcache.devices.names import parse_arch
from heurcache.dispatch.call import Call, Shared, register
from heurcache.dispatch.explanation import explain
from heurcache.dispatch.faults import Faults
from heurcache.dispatch.kernel import Arrays, Kernel, Operands
from heurcache.dispatch.kernels import builtin_kernels
from heurcache.dispatch.planner import Planner
from heurcache.dispatch.profile import Profile
from heurcache.dispatch.quarantine import Quarantine
from heurcache.dispatch.quarantine_file import QuarantineEntry
from heurcache.dispatch.run import DEFAULTS, Deadlines
from heurcache.dispatch.watchdog import Watchdog
from heurcache.errors import InvalidInput
from heurcache.families.conv.problem import ConvProblem, from_key

if TYPE_CHECKING:
    from heurcache.dispatch.pytorch.layers import Attachment

_Axes = int | Sequence[int]


class Dispatcher:
    """Computes convolutions with the kernel that `arch`'s model picks, for any number of threads.

    `kernels` are exactly those to choose from, in the order to try where the model has no view;
    by default, the built-in ones. `reset()` recovers the device after a hang. With `state_dir` the
    quarantine outlives the process and is shared with others. The model and the errata come from
    `cache`. `winners` maps find-db keys to the kernel to try first, whatever the model says.
    docs/guides/dispatch.md has the rules and their limits.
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
        _check("deadlines", deadlines, isinstance(deadlines, Deadlines), "a Deadlines")
        _check("reset", reset, callable(reset), "a function")
        _check("cache", cache, isinstance(cache, ModelCache), "a ModelCache")
        self._given = None if kernels is None else _listed(kernels)
        self._winners = {} if winners is None else _by_problem(winners)
        self._cache = cache or default_cache()
        quarantine = Quarantine(state_dir)
        self._shared = Shared(
            deadlines or DEFAULTS,
            Watchdog(reset, quarantine),
            quarantine,
            Faults(quarantine),
            Profile(),
        )
        self._planner = self._new_planner(self._arch, self._given or builtin_kernels())
        self._tensor_planners: dict[str, Planner] = {}  # By arch; it only grows.
        self._number = register(self._perform_on)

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
        """The names of the kernels that are out, at this moment."""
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

        `bias` (K) is added to the kernel's result. All are numpy arrays or all torch tensors.
        Blocks for at most the call deadline. Raises `InvalidProblem`, `NoKernel` or
        `DeadlineExceeded`.
        """
        geometry = (stride, padding, dilation, groups)
        # No tensor exists before someone has imported torch.
        if type(x) is not ndarray and isinstance(
            x, getattr(sys.modules.get("torch"), "Tensor", ())
        ):
            from heurcache.dispatch.pytorch.conv import conv

            return conv(self._number, x, w, bias, geometry)
        y = Call(self._shared, self._planner, Arrays(x, w, bias, geometry)).perform()
        if bias is not None:
            y += bias.reshape(-1, *[1] * (y.ndim - 2))
        return y

    def attach(self, module: Any) -> "Attachment":
        """Send a torch module's Conv1d, Conv2d and Conv3d layers through `conv`, in place.

        The result's `remove()` undoes that, and so does the end of a `with` block around it.
        """
        from heurcache.dispatch.pytorch.layers import Attachment

        return Attachment(module, self.conv)

    def explain(self, problem: ConvProblem | str, *, device: Any = None) -> str:
        """Say which model answers for a problem, the order of kernels, and why others are dropped.

        With a torch `device`, it answers for tensors there. It runs no kernel.
        """
        if isinstance(problem, str):
            problem = ConvProblem.parse(problem)
        if not isinstance(problem, ConvProblem):
            raise InvalidInput(f"problem must be a ConvProblem or its text, not {brief(problem)}")
        planner = self._planner if device is None else self._planner_for(device)
        return explain(self._shared, planner, problem)

    def quarantine_entries(self) -> list[QuarantineEntry]:
        """Return why each kernel in `quarantined` is out, and the last calls before it."""
        self._shared.faults.review()
        self._shared.quarantine.sync()
        archs = {one.arch_name for one in (self._planner, *self._tensor_planners.copy().values())}
        return [one for one in self._shared.quarantine.entries.values() if one.arch in archs]

    def lift(self, kernel: str | None = None) -> list[str]:
        """Lift the quarantine of one kernel, or of all, in `state_dir` too. Returns their names."""
        _check("kernel", kernel, isinstance(kernel, str), "a kernel's name")
        entries = [one for one in self.quarantine_entries() if kernel in (None, one.kernel)]
        self._shared.quarantine.lift([(one.arch, one.kernel) for one in entries])
        return [one.kernel for one in entries]

    def _perform_on(self, operands: Operands, device: Any) -> Any:
        return Call(self._shared, self._planner_for(device), operands).perform()

    def _planner_for(self, device: Any) -> Planner:
        """The default arch stands for wherever the tensors are."""
        from heurcache.dispatch.tensors import arch_of

        arch = arch_of(device) if self._arch == "cpu" else self._arch
        planner = self._tensor_planners.get(arch)
        if planner is None:
            planner = self._planner
            if self._given is None or arch != self._arch:
                planner = self._new_planner(arch, self._given or builtin_kernels(gpu=True))
            planner = self._tensor_planners.setdefault(arch, planner)
        return planner

    def _new_planner(self, arch: str, kernels: Sequence[Kernel]) -> Planner:
        return Planner(arch, kernels, self._cache, self.deadlines, self.profile, self._winners)


def _check(name: str, value: object, sound: bool, wanted: str) -> None:
    if value is not None and not sound:
        raise InvalidInput(f"{name} must be {wanted}, not {brief(value)}")


def _by_problem(winners: object) -> dict[ConvProblem, str]:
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


def _listed(kernels: object) -> list[Kernel]:
    listed = list(kernels) if isinstance(kernels, Iterable) else []
    if not listed or not all(isinstance(one, Kernel) for one in listed):
        raise InvalidInput(f"kernels must be a list of one Kernel or more, not {brief(kernels)}")
    name, count = Counter(one.name for one in listed).most_common(1)[0]
    if count > 1:
        raise InvalidInput(f"kernels: {count} are named {brief(name)}; each needs its own name")
    return listed
