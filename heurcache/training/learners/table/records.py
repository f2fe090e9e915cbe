"""Tables as the records that models are scored on."""

from collections.abc import Sequence
from itertools import pairwise

from heurcache._runtime.files import StrPath
from heurcache.errors import InvalidInput
from heurcache.families.base import Record
from heurcache.families.table.values import Value
from heurcache.formats.tables.measurements import Measurements, read_measurements
from heurcache.model.model import Model, metadata_of
from heurcache.model.recipes.table import Field, TableConfig, TableInput


def records_for(
    model: Model,
    paths: Sequence[StrPath],
    where: Sequence[str] = (),
    *,
    time: str | None = None,
    time_unit: str | None = None,
) -> list[Record]:
    """Read tables by the columns that `model` was trained on. Raises `InvalidInput`."""
    problem, config = model._input, model._config
    if not isinstance(problem, TableInput) or not isinstance(config, TableConfig):
        raise InvalidInput(f"{model.path} was not trained on a table, so it cannot read one")
    if time is None:
        provenance = metadata_of(model).provenance
        time, time_unit = provenance.get("time"), time_unit or provenance.get("time_unit")
    if not all(isinstance(text, str | None) for text in (time, time_unit)):
        raise InvalidInput(f"{model.path}: its provenance does not name a column of times")
    ours, theirs = ([field.name for field in recipe.fields] for recipe in (problem, config))
    data = read_measurements(paths, ours, theirs, time, time_unit, where)
    # A winner is looked for among the model's own candidates, so it must be spelt as they are.
    configs = [_respelt(one, config.fields) for one in data.configs]
    if len({tuple(one.values()) for one in configs}) == len(configs):
        data = data._replace(configs=configs)
    return records_of(data, model.solver)


def records_of(data: Measurements, solver: str | None) -> list[Record]:
    """Return a record for each problem; or for each winner, where there are no times."""
    configs = [data.configs[index] for index in data.config_of.tolist()]
    if data.times_ms is None:
        pairs = zip(data.problem_of.tolist(), configs, strict=True)
        return [Record(data.problems[index], (config,), None, solver) for index, config in pairs]
    times = data.times_ms.tolist()
    return [
        Record(problem, tuple(configs[start:stop]), tuple(times[start:stop]), solver)
        for problem, (start, stop) in zip(data.problems, pairwise(data.starts()), strict=True)
    ]


def _respelt(config: dict[str, Value], fields: Sequence[Field]) -> dict[str, Value]:
    return {field.name: field.respelt(config[field.name]) for field in fields}
