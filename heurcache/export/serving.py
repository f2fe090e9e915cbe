"""The rows of an engine's file. A row is predicted only where no measured one is known.

For each token count, the first of these sources that has a row is used:

1. A row of the user's own file for this engine, which a model was trained on.
2. The row that the engine ships, unchanged.
3. A tuned row for the same layer and GPU from any other file, such as the other engine's.
4. The model's prediction.

A row that an erratum forbids is passed over, wherever it comes from.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from heurcache._runtime.text import some_of
from heurcache.cache.model_cache import ModelCache
from heurcache.cache.tuned_files import tuned_files_in
from heurcache.cache.view import CacheView
from heurcache.devices.gpus import Gpu
from heurcache.devices.names import ANY, arch_of
from heurcache.errors import InvalidInput
from heurcache.export import similar
from heurcache.export.engines import TITLES
from heurcache.export.predictions import predict
from heurcache.export.shipped import ShippedFiles
from heurcache.export.tuned_rows import fitted_row, is_too_deep, why_forbidden
from heurcache.families.serving import SERVING
from heurcache.families.serving.launch import KEYS, with_split_k
from heurcache.families.serving.layer import VLLM, Layer, read_layer
from heurcache.formats.serving.files import FileName, Rows, nearest_count
from heurcache.formats.serving.kept import KeptFiles, TunedFile

# The batch sizes that the engines' own tuners search.
BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
# A tuned row may serve up to this many times more or fewer tokens than it was tuned for. At that
# ratio it has the right tile about as often as a prediction, and beyond it much less often.
MAX_TOKEN_RATIO = 2

_MAX_LISTED_SIZES = 6


class Export(NamedTuple):
    """A file's rows, and notes on where they came from.

    `engine_has_it` says that the rows are exactly those of the engine's own file of this name.
    `was_tuned` says that the engine or the user has such a file, even if some rows differ from it.
    """

    rows: Rows
    notes: list[str]
    engine_has_it: bool = False
    was_tuned: bool = False


def rows_for(
    name: FileName,
    gpu: Gpu,
    cache: ModelCache,
    *,
    top_k: int | None = None,
    hidden: int | None = None,
    triton_version: str | None = None,
) -> Export:
    """Return the content of a file. Raises `InvalidInput` if no known configuration can run it.

    `top_k` and `hidden` sharpen the predictions for a MoE layer. `triton_version` chooses among
    SGLang's files of one name, and by default the newest counts.
    """
    kept = tuned_files_in(cache.folders, name.solver, arch_of(gpu))
    shipped_files = ShippedFiles.of(name.engine, name.solver, kept)
    shipped = shipped_files.rows(name, triton_version)
    all_files = kept.tuned_files
    sources = similar.files_of_layer(all_files, name, gpu)
    draft = _Draft(name, gpu, cache, top_k, hidden, shipped)

    if shipped:
        for source in sources:
            if _is_users_own(source, name):
                draft.add_tuned(source, source.rows)
        draft.add_shipped(shipped_files.title)
        missing = draft.lost_counts()
    else:
        for source in sources:
            may_be_newer = source.release is not None and shipped_files.folder is not None
            draft.add_tuned(source, draft.uncovered(source.rows), may_be_newer=may_be_newer)
        missing = [*draft.lost_counts(), *draft.uncovered(BATCH_SIZES)]
    if missing:
        nearest = sources[0] if sources else similar.nearest_file(all_files, name, gpu)
        draft.add_predicted(missing, partial(_is_far_from_own_files, kept, nearest))
        if nearest and not (sources or shipped):
            draft.notes += similar.describe_nearest(nearest.name, name, gpu)
    was_tuned = bool(shipped) or any(_is_users_own(source, name) for source in sources)
    return draft.finish()._replace(was_tuned=was_tuned)


def rows_without_errata(name: FileName, gpu: Gpu, cache: ModelCache, rows: Rows) -> Rows:
    """Return the rows of one of the engine's files, with a prediction for each forbidden one."""
    draft = _Draft(name, gpu, cache, None, None, rows)
    draft.add_shipped(TITLES[name.engine])
    if lost := draft.lost_counts():
        draft.add_predicted(lost, lambda _: True)
    return draft.rows


def shipped_row(
    name: FileName, m: int, cache: ModelCache, *, triton_version: str | None = None
) -> dict[str, Any] | None:
    """Return the row that the engine's own file gives for `m` tokens, if it has such a file."""
    kept = tuned_files_in(cache.folders, name.solver, ANY)
    rows = ShippedFiles.of(name.engine, name.solver, kept).rows(name, triton_version)
    return dict(rows[nearest_count(rows, m)]) if rows else None


class _Draft:
    """A file's rows and notes, as they are gathered. A row that is in is never replaced."""

    def __init__(
        self,
        name: FileName,
        gpu: Gpu,
        cache: ModelCache,
        top_k: int | None,
        hidden: int | None,
        shipped: Rows,
    ) -> None:
        self.rows: dict[int, dict[str, Any]] = {}
        self.notes: list[str] = []
        self._name, self._shipped = name, shipped
        arch = str(arch_of(gpu))
        self._ranker = CacheView(cache, arch).ranker(name.solver)
        network = self._ranker.network
        if network.family is not SERVING:
            raise InvalidInput(f"{network.path} was not learnt from vLLM's or SGLang's files")
        # The file's name may spell a GPU that only --arch describes.
        device = gpu.name if gpu == similar.known_gpu(gpu.name) else arch
        self._layer = dict(name._replace(device=device).layer(1))
        if name.experts is not None:
            stated = {"top_k": top_k, "k": hidden}
            self._layer |= {key: value for key, value in stated.items() if value is not None}
        self._caveats: list[str] = []
        self._lost: dict[int, str] = {}  # Why a token count's tuned row could not be used.

    def uncovered(self, counts: Iterable[int]) -> list[int]:
        """Return the token counts for which the engine would use a row of a far-off count."""
        if not self.rows:
            return list(counts)
        served_by = {m: nearest_count(self.rows, m) for m in counts}
        return [m for m, near in served_by.items() if max(m, near) > MAX_TOKEN_RATIO * min(m, near)]

    def lost_counts(self) -> list[int]:
        """Return the token counts that had a tuned row, and are left with none."""
        return [m for m in self._lost if m not in self.rows]

    def add_shipped(self, title: str) -> None:
        """Add the engine's own rows as they are."""
        added = [m for m, row in self._shipped.items() if self._add(m, row)]
        if self.rows == self._shipped:
            self.notes = [
                f"{title[0].upper()}{title[1:]} has this file already. These are its "
                f"{len(self.rows)} tuned rows, unchanged."
            ]
        elif added:
            self.notes.append(f"{len(added)} rows are tuned ones that {title} has already.")
        if too_deep := [m for m in added if is_too_deep(self.rows[m], self._name)]:
            self.notes.append(
                f"Its rows for {_listed(too_deep)} tokens have a BLOCK_SIZE_K above the scales' "
                "block, which can give wrong numbers. An erratum would replace them."
            )

    def add_tuned(
        self, source: TunedFile, counts: Iterable[int], *, may_be_newer: bool = False
    ) -> None:
        """Add the rows of another tuned file, cut down where they would not launch."""
        added, cut = [], []
        for m in [m for m in (*counts, *self.lost_counts()) if m in source.rows]:
            if source.rows[m] == self._shipped.get(m):
                continue  # The user's file is a copy of the engine's here.
            row = fitted_row(source, m, self._name, self._at(m), may_be_newer=may_be_newer)
            if row is None:
                self._lost.setdefault(m, "could not be shown to launch")
            elif self._add(m, self._with_split_k(row)):
                added.append(m)
                if any(row.get(key) != source.rows[m].get(key) for key in KEYS):
                    cut.append(m)
        if added:
            self.notes.append(f"{len(added)} rows are tuned ones, from {_title(source)}.")
        if cut:
            self.notes.append(
                f"Those of {_listed(cut)} tokens were cut down to the scales' block or to the "
                "shared memory."
            )

    def add_predicted(self, counts: Iterable[int], is_far: Callable[[int], bool]) -> None:
        """Add a prediction for each of these token counts. `is_far` is as for `predict`."""
        predictions = predict(self._ranker, {m: self._at(m) for m in sorted(counts)}, is_far)
        note = f"{len(predictions.rows)} rows are predictions, never timed on a GPU."
        if self.rows:
            note += f" They are for {_listed(predictions.rows)} tokens."
        self.notes.append(note)
        if predictions.by_shipped_model:
            self.notes.append(
                f"The shipped model made {len(predictions.by_shipped_model)} of them, which lie "
                "far outside what your own model learnt from."
            )
        self._caveats += predictions.caveats
        self.rows |= {m: self._with_split_k(row) for m, row in predictions.rows.items()}

    def finish(self) -> Export:
        notes = list(self.notes)
        for cause in dict.fromkeys(self._lost.values()):
            counts = [m for m in self._lost if self._lost[m] == cause]
            notes.append(f"The tuned rows for {_listed(counts)} tokens {cause}.")
        notes += dict.fromkeys(self._caveats)
        if self.rows == self._shipped:
            # The order of the rows decides between two that are equally near.
            return Export({m: self.rows[m] for m in self._shipped}, notes, engine_has_it=True)
        return Export(dict(sorted(self.rows.items())), notes)

    def _at(self, m: int) -> Layer:
        return read_layer(self._layer | {"m": max(m, 1)})

    def _add(self, m: int, row: Mapping[str, Any]) -> bool:
        """Add a tuned row unless there is one or an erratum forbids it, and say if it was added."""
        if m in self.rows:
            return False
        if reason := why_forbidden(row, self._name, self._at(m), self._ranker.errata):
            self._lost[m] = f"are ruled out by {reason.rstrip('.')}"
            return False
        self.rows[m] = dict(row)
        return True

    def _with_split_k(self, row: dict[str, Any]) -> dict[str, Any]:
        return with_split_k(row, is_vllm=self._name.engine == VLLM, dtype=self._name.dtype)


def _is_users_own(file: TunedFile, name: FileName) -> bool:
    """Say whether the user tuned a file of this layer with this engine, on this very GPU."""
    is_same_target = file.name.engine == name.engine and similar.is_same_device(file.name, name)
    return file.release is None and is_same_target


def _is_far_from_own_files(kept: KeptFiles, nearest: TunedFile | None, m: int) -> bool:
    """Say whether the shipped model should predict the row for `m` tokens, and not the user's.

    That is so if the nearest tuned file is an engine's, or if `m` is far from all the token counts
    in the user's own files.
    """
    counts = [count for rows in kept.own.values() for count in rows]
    if not counts or nearest is None:
        return False
    is_in_range = min(counts) <= MAX_TOKEN_RATIO * m and m <= MAX_TOKEN_RATIO * max(counts)
    return nearest.release is not None or not is_in_range


def _title(file: TunedFile) -> str:
    engine = TITLES[file.name.engine]
    if file.release is None:
        return f"your own {file.name}"
    return f"{engine} {file.release}'s {file.name}"


def _listed(counts: Iterable[int]) -> str:
    return some_of([str(m) for m in sorted(counts)], _MAX_LISTED_SIZES)
