"""What a build's records tell of each solver: its algorithm's name, and its workspace.

A record that we write must state both. Our table knows them only for the solvers that existed when
it was written, so for any other solver they are learnt from the records that MIOpen wrote.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from heurcache.families.conv.problem import ConvProblem
from heurcache.families.conv.solvers import table
from heurcache.families.conv.solvers.shape import Conv
from heurcache.families.conv.solvers.workspaces import FP32_BYTES, aligned_total, ck_copies, unknown

_DIRECTION_IN_ALGORITHM = {
    "forward": "Fwd",
    "backward_data": "BwdData",
    "backward_weights": "BwdWeights",
}
_ALGORITHM = re.compile(r"miopenConvolution(?:Fwd|BwdData|BwdWeights)Algo(\w+)", re.ASCII)

Formula = Callable[[Conv], int | None]


def _ck_weight_gradient(conv: Conv) -> int:
    """CK's weight gradient in late 2024: an FP32 buffer for odd channels, after any copies."""
    has_odd_channels = conv.in_per_group % 2 == 1 or conv.out_per_group % 2 == 1
    is_buffered = conv.element_bytes == 2 and has_odd_channels
    buffer_bytes = FP32_BYTES * conv.input_elements if is_buffered else 0
    if not conv.is_channels_first:
        return buffer_bytes
    return ck_copies(conv) + aligned_total(buffer_bytes)


def _all_formulas() -> dict[str, Formula]:
    """Name each formula of our table after the first solver that has it. Files store the names."""
    names: dict[Formula, str] = {}
    for solver, row in table.SOLVERS.items():
        if row.workspace is not None and row.workspace is not unknown:
            names.setdefault(row.workspace, f"like {solver}")
    own: dict[str, Formula] = {"zero": lambda _: 0, "CK weight gradient": _ck_weight_gradient}
    return own | {name: formula for formula, name in names.items()}


_FORMULAS = _all_formulas()
# A size that never varied counts as a constant once this many records have had it.
_MIN_RECORDS_FOR_CONSTANT = 3


class Witness(NamedTuple):
    """One item of a record that contradicts our table: the solver ran, and took this workspace."""

    solver: str
    workspace_bytes: int
    key: str


@dataclass
class _Traits:
    """One solver's traits.

    `method` ends its algorithm's name, as `GEMM` does. `formulas` names those that have given the
    workspace of all its `records` exactly, and `forms` are the layouts, types and directions of
    those records. `constant_bytes` is the workspace, if that was the same in all of them.
    """

    method: str | None = None
    formulas: list[str] = field(default_factory=lambda: list(_FORMULAS))
    forms: set[str] = field(default_factory=set)
    constant_bytes: int | None = None
    records: int = 0


class SolverTraits:
    """The traits of every solver that one build has listed. It is not thread-safe."""

    def __init__(self) -> None:
        self._by_solver: dict[str, _Traits] = {}

    def __contains__(self, solver: str) -> bool:
        return solver in self._by_solver

    def add(self, conv: Conv, solver: str, workspace_bytes: int, item: str) -> None:
        """Learn from one `item` of a record, `solver:time,workspace,algorithm`."""
        traits = self._by_solver.get(solver)
        if traits is None:
            traits = self._by_solver[solver] = _Traits(constant_bytes=workspace_bytes)
        if traits.method is None and (algorithm := _ALGORITHM.search(item)):
            traits.method = algorithm[1]
        if workspace_bytes != traits.constant_bytes:
            traits.constant_bytes = None
        traits.records += 1
        traits.forms.add(_form_of(conv))
        # A formula that gives `None` makes no claim about this problem.
        traits.formulas = [
            name for name in traits.formulas if _FORMULAS[name](conv) in (workspace_bytes, None)
        ]

    def algorithm(self, solver: str, problem: ConvProblem) -> str | None:
        """Return the algorithm that a record must name beside the solver, if it is known."""
        traits = self._by_solver.get(solver)
        if traits is None or traits.method is None:
            return None
        return f"miopenConvolution{_DIRECTION_IN_ALGORITHM[problem.direction]}Algo{traits.method}"

    def workspace_bytes(self, solver: str, problem: ConvProblem) -> int | None:
        """Return the workspace, if all formulas that fit the solver's records agree on it."""
        traits, conv = self._by_solver.get(solver), Conv(problem)
        if traits is None or _form_of(conv) not in traits.forms:
            return None
        sizes = {_FORMULAS[name](conv) for name in traits.formulas}
        if not sizes and traits.records >= _MIN_RECORDS_FOR_CONSTANT:
            return traits.constant_bytes
        return sizes.pop() if len(sizes) == 1 else None

    def to_json(self) -> dict[str, Any]:
        return {
            solver: vars(traits) | {"forms": sorted(traits.forms)}
            for solver, traits in sorted(self._by_solver.items())
        }

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> "SolverTraits":
        """Raises `KeyError`, `TypeError`, `AttributeError` or `ValueError` if it is damaged."""
        loaded = cls()
        for solver, stored in document.items():
            method, constant_bytes = stored["method"], stored["constant_bytes"]
            if method is not None and not re.fullmatch(r"\w+", method, re.ASCII):
                raise ValueError(f"the method of {solver} is not a word")
            loaded._by_solver[solver] = _Traits(
                method,
                [name for name in stored["formulas"] if name in _FORMULAS],
                set(stored["forms"]),
                None if constant_bytes is None else int(constant_bytes),
                int(stored["records"]),
            )
        return loaded


def _form_of(conv: Conv) -> str:
    return f"{conv.form.layouts[0]} {conv.dtype} {conv.direction}"
