"""Refusing tables whose rows come from unlike GPUs, since their times would be merged."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from heurcache._runtime.text import brief
from heurcache.devices.names import is_known, parse_arch
from heurcache.errors import InvalidInput, ModelNotFound
from heurcache.formats.tables.header import normalise_name
from heurcache.formats.tables.table import Table

# The names that people give to a column of devices. heurcache's own tables use the first.
DEVICE_COLUMNS = ("device", "device_name", "gpu", "gpu_name", "arch")


class DeviceCheck:
    """Collects the devices that several tables name."""

    def __init__(self, named_columns: Sequence[str]) -> None:
        """`named_columns` are those of the problem and the configuration, which keep rows apart."""
        self._are_kept_apart = any(normalise_name(name) in DEVICE_COLUMNS for name in named_columns)
        # For each column, the first spelling of each distinct device.
        self._spellings: dict[str, dict[Hashable, str]] = defaultdict(dict)

    def add(self, table: Table, *, is_ours: bool) -> None:
        """Note the devices of a table that was read with `DEVICE_COLUMNS`.

        In a table that heurcache wrote, any two names are two devices. In another, such a column
        may hold anything, such as `cuda:1`, so only the names of known GPUs count.
        """
        if self._are_kept_apart:
            return
        for name in DEVICE_COLUMNS[:1] if is_ours else DEVICE_COLUMNS:
            column = table.columns[name]
            for code in np.unique(column.codes):
                cell = column.cells[code]
                device = cell if is_ours else _known_gpu(cell)
                if device is not None:
                    self._spellings[name].setdefault(device, cell)

    def check(self) -> None:
        """Raise `InvalidInput` if some column names more than one device."""
        for name, spellings in self._spellings.items():
            if len(devices := sorted(set(spellings.values()))) > 1:
                raise InvalidInput(
                    f"the timings come from unlike devices, {brief(devices)}. Choose one with "
                    f"--where '{name}=...', or add {name} to --problem."
                )


def _known_gpu(text: str) -> Hashable | None:
    try:
        arch = parse_arch(text)
    except ModelNotFound:
        return None
    return arch if is_known(arch.name) else None
