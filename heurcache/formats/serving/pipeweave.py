"""PipeWeave's sweeps of the fused MoE kernel: for each problem, the runs within 1% of its best.

A run that is not listed was slower or was never tried, so all the listed runs count as winners.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress

from heurcache._runtime.files import label
from heurcache.errors import InvalidInput, InvalidProblem
from heurcache.families.base import Record
from heurcache.families.serving import FUSED_MOE, SERVING
from heurcache.families.serving.launch import KEYS
from heurcache.families.serving.layer import OTHER_ENGINE, gpu_for
from heurcache.formats.base import Dataset, Format, ReadOptions
from heurcache.formats.serving.tuned import device_among, with_solver_name
from heurcache.formats.tables.measurements import read_records
from heurcache.formats.tables.shortlists import as_winners

_SIZE_COLUMNS = ("M", "E", "topk", "H", "N")
_WEIGHT_COLUMN = "weight_type"
_DOWN_WEIGHT = "w2"  # The weight of an expert's second GEMM.
_TIME_COLUMN = "avg_duration"
_MAX_HEADER_CHARS = 1000
# The names of GPUs in PipeWeave's file names that nobody else uses.
_DEVICE_ALIASES = {"pro6000s": "RTX PRO 6000 Blackwell"}


class _SweepFormat:
    def accepts(self, prefix: str) -> bool:
        words = re.findall(r"\w+", prefix[:_MAX_HEADER_CHARS].lower())
        columns = (_WEIGHT_COLUMN, _TIME_COLUMN, *_SIZE_COLUMNS, *KEYS)
        return all(column.lower() in words for column in columns)

    def read(self, paths: Sequence[str], options: ReadOptions) -> list[Dataset]:
        records = [record for path in paths for record in _read_sweep(path, options)]
        sources = tuple(map(label, paths))
        dataset = Dataset(
            SERVING, sources, FUSED_MOE, records, device_among(records), names_devices=True
        )
        winner_count = sum(len(record.candidates) for record in records)
        summary = f"{dataset.name} (PipeWeave): {len(records)} problems, {winner_count} winners"
        return with_solver_name([dataset._replace(summary=summary)], options)


SWEEPS: Format = _SweepFormat()


def _read_sweep(path: str, options: ReadOptions) -> list[Record]:
    device = _device_in_name(path) if options.device is None else options.device
    timed = read_records([path], [_WEIGHT_COLUMN, *_SIZE_COLUMNS], KEYS, _TIME_COLUMN, "us")
    records = []
    for record in map(as_winners, timed):
        sizes = {name: record.problem[name] for name in _SIZE_COLUMNS}
        is_down = record.problem[_WEIGHT_COLUMN] == _DOWN_WEIGHT
        try:
            layer = SERVING.accept(
                sizes | {"device": device, "engine": OTHER_ENGINE, "down": is_down}
            )
        except InvalidProblem as error:
            raise InvalidInput(f"{label(path)}: {error}") from None
        if record.candidates:
            records.append(record._replace(problem=layer))
    return records


def _device_in_name(path: str) -> str:
    for word in re.findall("[a-z0-9-]+", os.path.basename(path).lower()):
        with suppress(InvalidProblem):
            return gpu_for(_DEVICE_ALIASES.get(word, word)).name
    raise InvalidInput(f"{label(path)}: its name tells no GPU, so give --device")
