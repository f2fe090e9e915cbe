"""The measured records in the files that a command line names."""

from collections.abc import Sequence

from heurcache.cli._output import complain
from heurcache.cli._problems import ranks_convolutions
from heurcache.devices.names import Arch, arch_of_database
from heurcache.errors import InvalidInput
from heurcache.families.base import Record
from heurcache.model.model import Model


def arch_of_files(paths: Sequence[str], device: str | None) -> Arch | None:
    """Return the arch that measured the files, if they tell and agree."""
    from heurcache.formats.timings import is_timings, read_timings

    archs = {read_timings(p, device).arch if is_timings(p) else arch_of_database(p) for p in paths}
    names = {arch and arch.name for arch in archs}
    if len(names) != 1 or None in names:
        return None
    return archs.pop() if len(archs) == 1 else Arch(str(names.pop()))


def read_records(
    model: Model, paths: Sequence[str], where: Sequence[str] | None, device: str | None
) -> list[Record]:
    """Return all records in the files, read as the kind that `model` learnt from."""
    if not ranks_convolutions(model):
        from heurcache.training.learners.table import records_for

        return records_for(model, paths, where or ())
    if where:
        raise InvalidInput("--where filters a table's rows, and this model ranks convolutions")
    from heurcache.formats.miopen.databases import Database, read_database
    from heurcache.formats.timings import Timings, check_one_device, is_timings, read_timings

    timings = [read_timings(path, device) for path in paths if is_timings(path)]
    check_one_device(timings)
    databases = [read_database(path) for path in paths if not is_timings(path)]
    sources: list[Timings | Database] = [*timings, *databases]
    for source in sources:
        complain(source.summary())
    return [record for source in sources for record in source.records]
