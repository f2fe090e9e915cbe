"""`Format`: a kind of file that holds measurements. `Dataset`: what one is read as."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from heurcache._runtime.sharing import FrozenDict
from heurcache._runtime.text import brief, some_of
from heurcache.devices.names import Arch
from heurcache.errors import InvalidInput
from heurcache.families.base import Family, Problem, Record
from heurcache.families.table import TABLE


class Dataset(NamedTuple):
    """The records of one device and one solver; `solver` is `None` where they rank solvers.

    `skipped` counts, by cause, what was left out of `sources`, and `summary` tells the user what
    was read. A model that learns from the dataset keeps its `provenance`. Problems that agree in
    the facts `hold_out_by` are held out together; without any, the family says which are.
    """

    family: Family
    sources: tuple[str, ...]
    solver: str | None
    records: Sequence[Record]
    device: Arch | None = None
    skipped: Mapping[str, int] = FrozenDict()
    summary: str = ""
    provenance: Mapping[str, Any] = FrozenDict()
    hold_out_by: Sequence[str] = ()

    @property
    def group_noun(self) -> str:
        named = f"({', '.join(self.hold_out_by)}) group"
        return named if self.hold_out_by else self.family.group_noun

    def group(self, problem: Problem) -> str:
        """Name what is held out together."""
        if not self.hold_out_by:
            return self.family.group(problem)
        facts = self.family.facts(problem)
        return TABLE.group({name: facts.get(name) for name in self.hold_out_by})

    def held_out_by(self, columns: Sequence[str]) -> "Dataset":
        """Group by these facts, in any letter case. Raises `InvalidInput` for one that it lacks."""
        facts = self.family.facts(self.records[0].problem) if self.records else columns
        spelt = {name.casefold(): name for name in facts} | {name: name for name in facts}
        names = [spelt.get(name) or spelt.get(name.casefold(), "") for name in columns]
        if "" in names:
            raise InvalidInput(
                f"--hold-out-by: {brief(columns[names.index('')])} is not part of the problem, "
                f"which has {', '.join(facts)}"
            )
        return self._replace(hold_out_by=tuple(dict.fromkeys(names)))

    @property
    def file_names(self) -> list[str]:
        return [os.path.basename(source) for source in self.sources]

    @property
    def name(self) -> str:
        return some_of(self.file_names, 4)


def device_of(datasets: Sequence[Dataset]) -> Arch | None:
    """Return the device that measured them all, or else their one arch, if they tell."""
    devices = {one.device for one in datasets}
    names = {device and device.name for device in devices}
    if len(names) != 1 or None in names:
        return None
    return devices.pop() if len(devices) == 1 else Arch(str(names.pop()))


class ReadOptions(NamedTuple):
    """What a file may not say for itself. Each is the command line's option of the same name.

    Where they are a model's, which is to be judged on the files, `learnt` is its provenance.
    """

    solver: str | None = None
    device: str | None = None
    problem: Sequence[str] | None = None
    config: Sequence[str] | None = None
    time: str | None = None
    time_unit: str | None = None
    where: Sequence[str] = ()
    learnt: Mapping[str, Any] | None = None


class Head(str):
    """A file's first characters, decompressed. Few formats need its `path` or the `options` too."""

    path: str
    options: ReadOptions


class Format(Protocol):
    """To add one, write its file and list it in `reading.FORMATS`."""

    def claims(self, head: Head) -> bool:
        """Say whether the file is of this format."""

    def read(self, paths: Sequence[str], options: ReadOptions) -> list[Dataset]:
        """Read all the files of this format that were given together. Raises `InvalidInput`."""
