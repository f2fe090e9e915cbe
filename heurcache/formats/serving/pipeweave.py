"""PipeWeave's sweeps of the fused MoE kernel: for each problem, the runs within 1% of its best.

A run that is not listed was slower or never tried, so those that are listed count as winners.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress

from heurcache._runtime.files import label
from heurcache.errors import InvalidInput, InvalidProblem
from heurcache.families.serving import FUSED_MOE, SERVING
from heurcache.families.serving.launch import KEYS
from heurcache.families.serving.layer import OTHER_ENGINE, gpu_for
from heurcache.formats.base import Dataset, Format, Head, ReadOptions
from heurcache.formats.serving.tuned import as_solver, device_among
from heurcache.formats.tables.measurements import TABLES, read_measurements
from heurcache.formats.tables.shortlists import as_winners

_PROBLEM, _TIME = ("M", "E", "topk", "H", "N"), "avg_duration"
_DEVICES = {"pro6000s": "RTX PRO 6000 Blackwell"}


class _Sweeps:
    def claims(self, head: Head) -> bool:
        words = re.findall(r"\w+", head[:1000].lower())
        is_one = all(name.lower() in words for name in ("weight_type", _TIME, *_PROBLEM, *KEYS))
        return is_one and not TABLES.claims(head)

    def read(self, paths: Sequence[str], options: ReadOptions) -> list[Dataset]:
        records = []
        for path in paths:
            whose = {"device": _device(path, options), "engine": OTHER_ENGINE}
            data = read_measurements([path], ["weight_type", *_PROBLEM], KEYS, _TIME, "us")
            for record in map(as_winners, data.records()):
                stated = {name: record.problem[name] for name in _PROBLEM} | whose
                try:
                    layer = SERVING.accept(stated | {"down": record.problem["weight_type"] == "w2"})
                except InvalidProblem as error:
                    raise InvalidInput(f"{label(path)}: {error}") from None
                records += [record._replace(problem=layer)] * bool(record.candidates)
        sources, winners = tuple(map(label, paths)), sum(len(one.candidates) for one in records)
        dataset = Dataset(SERVING, sources, FUSED_MOE, records, device_among(records))
        summary = f"{dataset.name} (PipeWeave): {len(records)} problems, {winners} winners"
        return as_solver([dataset._replace(summary=summary, provenance={"device": None})], options)


SWEEPS: Format = _Sweeps()


def _device(path: str, options: ReadOptions) -> str:
    for word in re.findall("[a-z0-9-]+", os.path.basename(path).lower()):
        with suppress(InvalidProblem):
            if options.device is None:
                return gpu_for(_DEVICES.get(word, word)).name
    if options.device is None:
        raise InvalidInput(f"{label(path)}: its name tells no GPU, so give --device")
    return options.device
