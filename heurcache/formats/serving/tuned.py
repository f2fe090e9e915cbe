"""The engines' tuned files, loose or in tar archives, read as datasets.

A model that learns from them also keeps them whole in its provenance. That is how an export can
give the tuned rows of a known layer, and can tell them from predictions.
"""

import os
import re
import tarfile
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from heurcache._runtime.files import label, open_bytes, open_text
from heurcache._runtime.text import brief, some_of
from heurcache.devices.names import ANY, Arch, arch_of
from heurcache.errors import InvalidInput, InvalidProblem, ModelCorrupt
from heurcache.families.base import Record, candidate_key
from heurcache.families.serving import BLOCK_GEMM, FUSED_MOE, SERVING
from heurcache.families.serving.launch import AMD_KEYS, KEYS, chooses_another_kernel, with_defaults
from heurcache.families.serving.layer import BITS, MAX_SIZE, VLLM, gpu_for
from heurcache.formats.base import Dataset, Format, ReadOptions
from heurcache.formats.serving.files import MAX_CHARS, FileName, Rows, read_name, read_rows

MAX_FILES = 20_000

TUNED_FILES_KEY = "tuned_files"  # The key in a model's provenance under which the files are kept.

_FIRST_ROW = re.compile(r'\s*\{.{0,200}?"[0-9]+"\s*:\s*\{[^{}]*"BLOCK_SIZE_M"', re.DOTALL)
_MEMBER_NAME = re.compile(r"=[0-9]+,device_name=|\bconfigs/")
_TRITON_VERSION = re.compile("triton_([0-9]{1,4})_([0-9]{1,4})_([0-9]{1,4})")
# A tar header has this magic at byte 257. It may come sooner once the header is decoded as text.
_TAR_MAGIC = "\0ustar"
_TAR_MAGIC_END = 265


class _TunedFile(NamedTuple):
    name: FileName
    rows: Rows
    triton_version: list[int]  # Empty if its folders do not tell.
    source: str  # The file or the archive that the user gave.


class _TunedFormat:
    def accepts(self, prefix: str) -> bool:
        return bool(_MEMBER_NAME.search(prefix) if _is_tar(prefix) else _FIRST_ROW.match(prefix))

    def read(self, paths: Sequence[str], options: ReadOptions) -> list[Dataset]:
        """Return a dataset for each kernel. A file that repeats another's rows counts once."""
        skipped: Counter[str] = Counter()
        files = _read_files(paths, options.device, skipped)
        if not files:
            raise InvalidInput(f"{some_of(paths)}: no tuned row can be used{_listed(skipped)}")
        # Of files with the same rows, the first is used. So vLLM's come first, since SGLang copies
        # from it, and then those for the newest Triton.
        files.sort(key=lambda file: (file.name.engine == VLLM, file.triton_version, str(file.name)))
        files_by_solver = defaultdict(list)
        for file in reversed(files):
            files_by_solver[file.name.solver].append(file)
        datasets = []
        for solver_files in files_by_solver.values():
            datasets.append(_dataset_of(solver_files, skipped))
            skipped = Counter()  # What was skipped in reading is reported only once.
        return with_solver_name(datasets, options)


TUNED_FILES: Format = _TunedFormat()


def with_solver_name(datasets: list[Dataset], options: ReadOptions) -> list[Dataset]:
    """Give a single kernel's dataset the name that was asked for, unless that is a kernel's own."""
    if len(datasets) > 1 or options.solver in (None, FUSED_MOE, BLOCK_GEMM):
        return datasets
    return [dataset._replace(solver=options.solver) for dataset in datasets]


def device_among(records: Sequence[Record]) -> Arch:
    """Return the device that all the records name, or `ANY` if they name several."""
    devices = {record.problem["device"] for record in records}
    return ANY if len(devices) > 1 else arch_of(gpu_for(devices.pop()))


def kept_files(provenance: Mapping[str, Any], path: str) -> dict[FileName, Rows]:
    """Return the files that the model at `path` learnt from. Raises `ModelCorrupt`."""
    kept = provenance.get(TUNED_FILES_KEY, {"configs": [], "files": {}})
    files: dict[FileName, Rows] = {}
    try:
        # A row that refers to an incomplete configuration fails below, when `None` is unpacked.
        configs: list[Any] = [row if _is_complete(row) else None for row in kept["configs"]]
        for spelling, indexes in kept["files"].items():
            rows = {int(m): {**configs[index]} for m, index in indexes.items()}
            if name := read_name(spelling):
                files[name] = rows
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelCorrupt(f"{path}: its {TUNED_FILES_KEY} are malformed: {error!r}") from error
    return files


def _to_keep(files: Sequence[_TunedFile]) -> dict[str, Any]:
    """Return what `kept_files` reads: the distinct rows, and each file's indexes into them."""
    configs: list[Mapping[str, Any]] = []
    index_of: dict[Hashable, int] = {}
    kept: dict[str, dict[str, int]] = {}
    for file in files:
        spelling = f"{file.name.engine}/{file.name}"
        if spelling in kept:
            continue
        kept[spelling] = {}
        for m, row in file.rows.items():
            key = candidate_key(row)
            if key not in index_of:
                index_of[key] = len(configs)
                configs.append(row)
            kept[spelling][str(m)] = index_of[key]
    return {"configs": configs, "files": kept}


def _read_files(
    paths: Sequence[str], device: str | None, skipped: Counter[str]
) -> list[_TunedFile]:
    files = []
    for path in paths:
        for full_path, text in _texts_in(path):
            name = _usable_name(full_path, device, skipped)
            if name is not None and (rows := _usable_rows(full_path, text, skipped)):
                versions = _TRITON_VERSION.findall(full_path)
                version = [int(number) for number in versions[-1]] if versions else []
                files.append(_TunedFile(name, rows, version, label(path)))
            if len(files) > MAX_FILES:
                raise InvalidInput(f"{path}: it takes the files past the limit of {MAX_FILES}")
    return files


def _is_tar(prefix: str) -> bool:
    return _TAR_MAGIC in prefix[:_TAR_MAGIC_END]


def _texts_in(path: str) -> Iterator[tuple[str, str]]:
    """Yield the full path and the text of a loose file, or of each file in an archive."""
    with open_text(path) as stream:
        text = stream.read(MAX_CHARS + 1)
    if not _is_tar(text):
        yield os.path.abspath(path), text
        return
    try:
        with open_bytes(path) as packed, tarfile.open(fileobj=packed, mode="r|") as archive:
            for count, member in enumerate(archive):
                if count > MAX_FILES or member.size > MAX_CHARS:
                    raise InvalidInput(
                        f"{path}: it holds over {MAX_FILES} files, or one over 1 MiB"
                    )
                if member.isfile() and (content := archive.extractfile(member)):
                    yield f"{path}/{member.name}", content.read().decode("utf-8-sig", "replace")
    except tarfile.TarError as error:
        raise InvalidInput(f"{path}: its archive is damaged or cut short: {error}") from error


def _usable_name(path: str, device: str | None, skipped: Counter[str]) -> FileName | None:
    """Return a file's name if it describes a valid layer on `device`, and else count why not."""
    wanted_gpu = gpu_for(device) if device else None
    name = read_name(path)
    if name is None or name.dtype not in BITS:
        skipped["files of other kernels, or not named as the engines name theirs"] += 1
        return None
    try:
        name.layer(1)
    except InvalidProblem as error:
        skipped[f"files where {error}"] += 1
        return None
    if wanted_gpu and gpu_for(name.device) != wanted_gpu:
        skipped[f"files of other devices than {brief(device)}"] += 1
        return None
    return name


def _usable_rows(path: str, text: str, skipped: Counter[str]) -> Rows:
    """Return a file's complete rows, and count the others."""
    entries = read_rows(text, path)
    rows = {m: row for m, row in entries.items() if 0 < m <= MAX_SIZE and _is_complete(row)}
    skipped["rows that lack a key, or a whole number for one"] += len(entries) - len(rows)
    return rows


def _is_complete(row: object) -> bool:
    """Say whether a row has every key that a launch needs, and only whole numbers in range."""
    if not isinstance(row, dict):
        return False
    config = with_defaults(row, is_amd=False)
    has_every_key = all(type(config.get(key)) is int for key in KEYS)
    return has_every_key and all(
        isinstance(value, int) and 0 <= value <= MAX_SIZE for value in row.values()
    )


def _dataset_of(files: list[_TunedFile], skipped: Counter[str]) -> Dataset:
    """Return the dataset of files that are all for one kernel."""
    distinct_contents = set()
    records = []
    for file in files:
        content = frozenset((m, *map(row.get, KEYS)) for m, row in file.rows.items())
        if content in distinct_contents:
            skipped["files that copy another's rows"] += 1
            continue
        distinct_contents.add(content)
        for m, row in file.rows.items():
            if chooses_another_kernel(row):
                skipped["rows that choose another kernel"] += 1
            else:
                records.append(Record(file.name.layer(m), (_as_launched(file.name, row),), None))

    sources, solver = tuple(sorted({file.source for file in files})), files[0].name.solver
    if not records:
        raise InvalidInput(f"{some_of(sources)}: no tuned row can be used{_listed(skipped)}")
    counts = f"{len(records)} winners of {solver} in {len(distinct_contents)} files"
    return Dataset(
        SERVING,
        sources,
        solver,
        records,
        device_among(records),
        skipped={cause: count for cause, count in skipped.items() if count},
        summary=f"{some_of(sources)} (vLLM or SGLang): {counts}{_listed(skipped)}",
        counts=counts,
        names_devices=True,
        tuned_files=_to_keep(files),
    )


def _as_launched(name: FileName, row: Mapping[str, Any]) -> dict[str, int]:
    """Return the configuration that the engine really launches for a row, without its extras."""
    row = with_defaults(row, gpu_for(name.device).is_amd)
    config = {key: row[key] for key in (*KEYS, *AMD_KEYS) if key in row}
    if name.engine == VLLM and name.experts and name.block_k:
        # vLLM's MoE kernel runs no tile that is deeper than the scales' block.
        config["BLOCK_SIZE_K"] = min(row["BLOCK_SIZE_K"], name.block_k)
    return config


def _listed(skipped: Counter[str]) -> str:
    """Return a line of a message for each cause of skipping."""
    return "".join(f"\n  skipped {count} {cause}" for cause, count in skipped.items() if count)
