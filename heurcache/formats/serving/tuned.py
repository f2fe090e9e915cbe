"""The engines' tuned files as datasets, loose or in tar archives, and as a model keeps them."""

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
from heurcache.families.serving.launch import AMD_KEYS, KEYS, with_defaults
from heurcache.families.serving.layer import BITS, MAX_SIZE, VLLM, gpu_for
from heurcache.formats.base import Dataset, Format, ReadOptions
from heurcache.formats.serving.files import MAX_CHARS, Name, Rows, read_name, read_rows

MAX_FILES = 20_000

KEPT = "tuned_files"  # In a model's provenance.
_ROW = re.compile(r'\s*\{.{0,200}?"[0-9]+"\s*:\s*\{[^{}]*"BLOCK_SIZE_M"', re.DOTALL)
_MEMBER = re.compile(r"=[0-9]+,device_name=|\bconfigs/")


class _File(NamedTuple):
    name: Name
    rows: Rows
    triton: list[int]
    source: str


class _Tuned:
    def claims(self, head: str) -> bool:
        return bool(_MEMBER.search(head) if _is_tar(head) else _ROW.match(head))

    def read(self, paths: Sequence[str], options: ReadOptions) -> list[Dataset]:
        """Give a dataset for each kernel. A file that repeats another's rows counts once."""
        skipped: Counter[str] = Counter()
        files: list[_File] = []
        for path in paths:
            for where, text in _texts(path):
                if found := _usable(where, text, options.device, skipped):
                    version = re.findall("triton_([0-9]{1,4})_([0-9]{1,4})_([0-9]{1,4})", where)
                    triton = list(map(int, version[-1])) if version else []
                    files.append(_File(*found, triton, label(path)))
                if len(files) > MAX_FILES:
                    raise InvalidInput(f"{path}: it takes the files past the limit of {MAX_FILES}")
        if not files:
            raise InvalidInput(f"{some_of(paths)}: no tuned row can be used{_skips(skipped)}")
        # First vLLM's, which SGLang copies from; then those for the newest Triton.
        files.sort(key=lambda one: (one.name.engine == VLLM, one.triton, str(one.name)))
        by_solver = defaultdict(list)
        for one in reversed(files):
            by_solver[one.name.solver].append(one)
        datasets = []
        for ours in by_solver.values():
            datasets.append(_dataset(ours, skipped))
            skipped = Counter()
        return as_solver(datasets, options)


TUNED_FILES: Format = _Tuned()


def as_solver(datasets: list[Dataset], options: ReadOptions) -> list[Dataset]:
    """Give one kernel's records the name that was asked for, unless that is the other kernel's."""
    if len(datasets) > 1 or options.solver in (None, FUSED_MOE, BLOCK_GEMM):
        return datasets
    return [one._replace(solver=options.solver) for one in datasets]


def device_among(records: Sequence[Record]) -> Arch:
    devices = {record.problem["device"] for record in records}
    return ANY if len(devices) > 1 else arch_of(gpu_for(devices.pop()))


def kept_files(provenance: Mapping[str, Any], path: str) -> dict[Name, Rows]:
    """Return the files that a model learnt from, whole. Raises `ModelCorrupt`."""
    kept = provenance.get(KEPT, {"configs": [], "files": {}})
    try:
        configs = [config if _is_whole(config) else None for config in kept["configs"]]
        files = {
            read_name(name): {int(m): {**configs[index]} for m, index in rows.items()}
            for name, rows in kept["files"].items()
        }
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelCorrupt(f"{path}: its {KEPT} are malformed: {error!r}") from error
    return {name: rows for name, rows in files.items() if name}


def _is_tar(head: str) -> bool:
    return "\0ustar" in head[:265]


def _texts(path: str) -> Iterator[tuple[str, str]]:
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


def _usable(
    path: str, text: str, device: str | None, skipped: Counter[str]
) -> tuple[Name, Rows] | None:
    """Return a file's name and its complete rows, or count why not."""
    name, wanted = read_name(path), device and gpu_for(device)
    if name is None or name.dtype not in BITS:
        skipped["files of other kernels, or not named as the engines name theirs"] += 1
        return None
    try:
        name.layer(1)
    except InvalidProblem as error:
        skipped[f"files where {error}"] += 1
        return None
    if wanted and gpu_for(name.device) != wanted:
        skipped[f"files of other devices than {brief(device)}"] += 1
        return None
    entries = read_rows(text, path)
    rows = {m: row for m, row in entries.items() if 0 < m <= MAX_SIZE and _is_whole(row)}
    skipped["rows that lack a key, or a whole number for one"] += len(entries) - len(rows)
    return (name, rows) if rows else None


def _is_whole(row: object) -> bool:
    return (
        isinstance(row, dict)
        and all(type(with_defaults(row, False).get(key)) is int for key in KEYS)
        and all(isinstance(one, int) and 0 <= one <= MAX_SIZE for one in row.values())
    )


def _dataset(files: list[_File], skipped: Counter[str]) -> Dataset:
    configs: dict[Hashable, tuple[int, Any]] = {}
    kept: dict[str, dict[str, int]] = {}
    seen, records = set(), []
    for name, rows, *_ in files:
        if (spelt := f"{name.engine}/{name}") not in kept:
            kept[spelt] = {
                str(m): configs.setdefault(candidate_key(row), (len(configs), row))[0]
                for m, row in rows.items()
            }
        content = frozenset((m, *map(row.get, KEYS)) for m, row in rows.items())
        if content in seen:
            skipped["files that copy another's rows"] += 1
            continue
        seen.add(content)
        for m, row in rows.items():
            if row.get("SPLIT_K", 1) > 1 or row.get("SWAP_AB"):
                skipped["rows that choose another kernel"] += 1
            else:
                records.append(Record(name.layer(m), (_as_run(name, row),), None))
    sources, solver = tuple(sorted({one.source for one in files})), files[0].name.solver
    if not records:
        raise InvalidInput(f"{some_of(sources)}: no tuned row can be used{_skips(skipped)}")
    counts = f"{len(records)} winners of {solver} in {len(seen)} files"
    provenance: dict[str, Any] = {"summary": counts, "device": None}
    provenance[KEPT] = {"configs": [row for _, row in configs.values()], "files": kept}
    summary = f"{some_of(sources)} (vLLM or SGLang): {counts}{_skips(skipped)}"
    device = device_among(records)
    return Dataset(SERVING, sources, solver, records, device, +skipped, summary, provenance)


def _as_run(name: Name, row: Mapping[str, Any]) -> dict[str, int]:
    """Keep what any launch takes. vLLM's experts run no deeper a tile than the scales' block."""
    row = with_defaults(row, gpu_for(name.device).is_amd)
    config = {key: row[key] for key in (*KEYS, *AMD_KEYS) if key in row}
    if name.engine == VLLM and name.experts and name.block_k:
        config["BLOCK_SIZE_K"] = min(row["BLOCK_SIZE_K"], name.block_k)
    return config


def _skips(skipped: Counter[str]) -> str:
    return "".join(f"\n  skipped {count} {cause}" for cause, count in skipped.items() if count)
