"""The types that all readers share.

A `Format` is a kind of file that holds measurements. It reads its files into `Dataset`s, guided by
the user's `ReadOptions`.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from heurcache._runtime.sharing import FrozenDict
from heurcache._runtime.text import brief, some_of
from heurcache.devices.names import Arch
from heurcache.errors import InvalidInput
from heurcache.families.base import Family, Problem, Record
from heurcache.families.table import TABLE

_MAX_FILES_IN_NAME = 4


class Dataset(NamedTuple):
    """The measured records of one solver on one device.

    Attributes:
        family: The family that the records' problems belong to.
        sources: The files that the records were read from.
        solver: The solver whose configurations the records compare, or `None` if the records
            compare the solvers themselves.
        records: One record for each problem.
        device: The arch that the records were measured on, if the files tell.
        skipped: How many entries of the files were left out, by cause.
        summary: A message for the user about what was read.
        hold_out_by: Problems that agree in these facts are held out of training together. If
            there are none, the family decides which problems belong together.
        counts: The size of a dataset that was read from rows and columns, in words, such as
            "64 problems, 12 configurations, 768 timings".
        names_devices: Whether the files name their devices, so that `--device` can choose one.
        device_name: The device as the files spell it, where all records must come from one.
        time_column: The column that the times came from.
        time_unit: The unit that the user gave for that column.
        where: The `--where` filters that the rows passed.
        kernels: The kernels that were taken from tuners' files.
        tuned_files: The content of vLLM's or SGLang's files, which a model keeps for export.
        remembered: More records of winners. A model stores them, but neither learns from them nor
            is scored on them. Where `records` has the same problem, that counts.
    """

    family: Family
    sources: tuple[str, ...]
    solver: str | None
    records: Sequence[Record]
    device: Arch | None = None
    skipped: Mapping[str, int] = FrozenDict()
    summary: str = ""
    hold_out_by: Sequence[str] = ()
    counts: str = ""
    names_devices: bool = False
    device_name: str | None = None
    time_column: str | None = None
    time_unit: str | None = None
    where: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()
    tuned_files: Mapping[str, Any] | None = None
    remembered: Sequence[Record] = ()

    @property
    def file_names(self) -> list[str]:
        """The names of the source files, without their folders."""
        return [os.path.basename(source) for source in self.sources]

    @property
    def name(self) -> str:
        """What to call the dataset in a message: the names of its first few files."""
        return some_of(self.file_names, _MAX_FILES_IN_NAME)

    @property
    def has_columns(self) -> bool:
        """Whether the records came from rows and columns, which options such as `--time` name."""
        return bool(self.counts)

    @property
    def group_noun(self) -> str:
        """What to call, in a message, a group of problems that is held out together."""
        if not self.hold_out_by:
            return self.family.group_noun
        return f"({', '.join(self.hold_out_by)}) group"

    def group(self, problem: Problem) -> str:
        """Return the name of the group of problems that `problem` is held out with."""
        if not self.hold_out_by:
            return self.family.group(problem)
        facts = self.family.facts(problem)
        return TABLE.group({name: facts.get(name) for name in self.hold_out_by})

    def held_out_by(self, columns: Sequence[str]) -> "Dataset":
        """Return a copy that groups its problems by these facts, given in any letter case.

        Raises `InvalidInput` if the problems have no such fact.
        """
        facts = self.family.facts(self.records[0].problem) if self.records else columns
        spellings = {name.casefold(): name for name in facts} | {name: name for name in facts}
        names = []
        for column in columns:
            name = spellings.get(column) or spellings.get(column.casefold())
            if not name:
                raise InvalidInput(
                    f"--hold-out-by: {brief(column)} is not part of the problem, "
                    f"which has {', '.join(facts)}"
                )
            names.append(name)
        return self._replace(hold_out_by=tuple(dict.fromkeys(names)))

    def to_provenance(self) -> dict[str, Any]:
        """Return what a model that is trained on this dataset records about it.

        These keys are stored in model files, so they must not change.
        """
        stated = {
            "time": self.time_column,
            "time_unit": self.time_unit,
            "where": list(self.where),
            "summary": self.counts,
            "kernels": list(self.kernels),
        }
        provenance: dict[str, Any] = {key: value for key, value in stated.items() if value}
        if self.names_devices:
            provenance["device"] = self.device_name
        if self.tuned_files is not None:
            provenance["tuned_files"] = self.tuned_files
        return provenance


def device_of(datasets: Sequence[Dataset]) -> Arch | None:
    """Return the device that all the datasets were measured on.

    Where the devices differ but share an arch, the result is that bare arch. It is `None` if the
    archs differ, or if any dataset's device is unknown.
    """
    devices = {dataset.device for dataset in datasets}
    arch_names = {device.name for device in devices if device is not None}
    if None in devices or len(arch_names) != 1:
        return None
    return devices.pop() if len(devices) == 1 else Arch(arch_names.pop())


class ReadOptions(NamedTuple):
    """What a reader needs to know and a file may not say for itself.

    The fields up to `where` are the command line's options of the same names. The last two are
    set when files are read in order to evaluate a table model on them.

    Attributes:
        for_model: Whether `problem` and `config` are a model's columns, not the user's.
        model_kernels: The kernels that the model was trained on, or `None` if it was not trained
            on tuners' files.
    """

    solver: str | None = None
    device: str | None = None
    problem: Sequence[str] | None = None
    config: Sequence[str] | None = None
    time: str | None = None
    time_unit: str | None = None
    where: Sequence[str] = ()
    for_model: bool = False
    model_kernels: Sequence[str] | None = None

    @property
    def names_columns(self) -> bool:
        """Whether any option says what a table's columns hold."""
        given = (self.problem, self.config, self.time, self.time_unit)
        return any(option is not None for option in given)


class Format(Protocol):
    """A kind of file that holds measurements. To add one, list it in `reading.FORMATS`."""

    def accepts(self, prefix: str) -> bool:
        """Say whether a file that starts with this text is of this format. It does no I/O."""

    def read(self, paths: Sequence[str], options: ReadOptions) -> list[Dataset]:
        """Read all the files of this format that were given together. Raises `InvalidInput`."""
