"""The engines' tuned files, read as datasets. They may be loose, in tar archives or in wheels."""

import os
import re
import tarfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from heurcache._runtime.files import label, open_bytes, open_text
from heurcache._runtime.text import brief, some_of
from heurcache.devices.names import ANY, Arch, arch_of
from heurcache.errors import InvalidInput, InvalidProblem
from heurcache.families.base import Record
from heurcache.families.serving import BLOCK_GEMM, FUSED_MOE, SERVING
from heurcache.families.serving.launch import AMD_KEYS, KEYS, chooses_another_kernel, with_defaults
from heurcache.families.serving.layer import BITS, VLLM, gpu_for
from heurcache.formats.base import Dataset, Format, ReadOptions
from heurcache.formats.serving.files import (
    MAX_CHARS,
    MAX_FILES,
    FileName,
    complete_rows,
    read_name,
    read_rows,
    rows_in,
    triton_version_of,
)
from heurcache.formats.serving.kept import KeptFiles, TunedFile, merged
from heurcache.formats.serving.packages import Release, is_wheel, read_wheel

_FIRST_ROW = re.compile(r'\s*\{.{0,200}?"[0-9]+"\s*:\s*\{[^{}]*"BLOCK_SIZE_M"', re.DOTALL)
_MEMBER_NAME = re.compile(r"=[0-9]+,device_name=|\bconfigs/")
# A tar header has this magic at byte 257. It may come sooner once the header is decoded as text.
_TAR_MAGIC = "\0ustar"
_TAR_MAGIC_END = 265


@dataclass
class _KernelFiles:
    """What was read for one kernel. `sources` are the files and archives that the user gave."""

    files: list[TunedFile] = field(default_factory=list)
    releases: list[Release] = field(default_factory=list)
    sources: set[str] = field(default_factory=set)


class _Reader:
    """Gathers the usable files by kernel, and counts what it skips."""

    def __init__(self, device: str | None) -> None:
        self.by_solver: defaultdict[str, _KernelFiles] = defaultdict(_KernelFiles)
        self.skipped: Counter[str] = Counter()
        self._device = device
        self._file_count = 0

    def read(self, source: str) -> None:
        with open_text(source) as stream:
            text = stream.read(MAX_CHARS + 1)
        if is_wheel(text):
            self._read_wheel(source)
            return
        texts = _texts_in_tar(source) if _is_tar(text) else [(os.path.abspath(source), text)]
        for path, content in texts:
            if name := self._usable_name(path):
                self._add(source, path, name, read_rows(content, path))

    def _read_wheel(self, source: str) -> None:
        for solver, release in read_wheel(source).items():
            # A release is kept whole, even its files that teach a model nothing.
            self.by_solver[solver].releases.append(release)
            for path, document in release.files.items():
                if name := self._usable_name(path):
                    name = name._replace(engine=release.engine)
                    self._add(source, path, name, rows_in(document), release.version)

    def _usable_name(self, path: str) -> FileName | None:
        """Return a file's name if it is of a valid layer on the device, and else count why not."""
        wanted_gpu = gpu_for(self._device) if self._device else None
        name = read_name(path)
        if name is None or name.dtype not in BITS:
            self.skipped["files of other kernels, or not named as the engines name theirs"] += 1
            return None
        try:
            name.layer(1)
        except InvalidProblem as error:
            self.skipped[f"files where {error}"] += 1
            return None
        if wanted_gpu and gpu_for(name.device) != wanted_gpu:
            self.skipped[f"files of other devices than {brief(self._device)}"] += 1
            return None
        return name

    def _add(
        self,
        source: str,
        path: str,
        name: FileName,
        entries: Mapping[int, Any],
        release: str | None = None,
    ) -> None:
        rows = complete_rows(entries)
        self.skipped["rows that lack a key, or a whole number for one"] += len(entries) - len(rows)
        if not rows:
            return
        self._file_count += 1
        if self._file_count > MAX_FILES:
            raise InvalidInput(f"{source}: it takes the files past the limit of {MAX_FILES}")
        kernel = self.by_solver[name.solver]
        kernel.files.append(TunedFile(name, rows, triton_version_of(path), release))
        kernel.sources.add(label(source))


class _TunedFormat:
    def accepts(self, prefix: str) -> bool:
        if _is_tar(prefix):
            return bool(_MEMBER_NAME.search(prefix))
        return is_wheel(prefix) or bool(_FIRST_ROW.match(prefix))

    def read(self, paths: Sequence[str], options: ReadOptions) -> list[Dataset]:
        """Return a dataset for each kernel. A file that repeats another's rows counts once."""
        reader = _Reader(options.device)
        for path in paths:
            reader.read(path)
        datasets, skipped = [], reader.skipped
        for solver in (FUSED_MOE, BLOCK_GEMM):
            if reader.by_solver[solver].files:
                datasets.append(_dataset_of(solver, reader.by_solver[solver], skipped))
                skipped = Counter()  # What was skipped in reading is reported only once.
        if not datasets:
            raise InvalidInput(f"{some_of(paths)}: no tuned row can be used{_listed(skipped)}")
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


def by_precedence(files: Iterable[TunedFile]) -> list[TunedFile]:
    """Sort files so that, of two for one layer or with the same rows, the first should be used.

    A user's own come first. Then come vLLM's, since SGLang copies from it, and then those for the
    newest Triton.
    """

    def precedence(file: TunedFile) -> tuple[object, ...]:
        return file.release is None, file.name.engine == VLLM, file.triton_version, str(file.name)

    return sorted(files, key=precedence)[::-1]


def records_of(files: Iterable[TunedFile]) -> list[Record]:
    """Return a record for each row that is for the engine's usual kernel."""
    records = []
    for name, rows, *_ in files:
        is_amd = gpu_for(name.device).is_amd
        for m, row in rows.items():
            if not chooses_another_kernel(row):
                records.append(Record(name.layer(m), (_as_launched(name, row, is_amd),), None))
    return records


def _as_launched(name: FileName, row: Mapping[str, Any], is_amd: bool) -> dict[str, int]:
    """Return the configuration that the engine really launches for a row, without its extras."""
    row = with_defaults(row, is_amd)
    config = {key: row[key] for key in (*KEYS, *AMD_KEYS) if key in row}
    if name.engine == VLLM and name.experts and name.block_k:
        # vLLM's MoE kernel runs no tile that is deeper than the scales' block.
        config["BLOCK_SIZE_K"] = min(row["BLOCK_SIZE_K"], name.block_k)
    return config


def _is_tar(prefix: str) -> bool:
    return _TAR_MAGIC in prefix[:_TAR_MAGIC_END]


def _texts_in_tar(path: str) -> Iterator[tuple[str, str]]:
    """Yield the full path and the text of each file in an archive."""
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


def _split_off_copies(files: Iterable[TunedFile]) -> tuple[list[TunedFile], list[TunedFile]]:
    """Return the files whose rows are new, and those that repeat the rows of an earlier one."""
    by_content: dict[frozenset[tuple[Any, ...]], TunedFile] = {}
    copies = []
    for file in files:
        content = frozenset((m, *map(row.get, KEYS)) for m, row in file.rows.items())
        if by_content.setdefault(content, file) is not file:
            copies.append(file)
    return list(by_content.values()), copies


def _dataset_of(solver: str, kernel: _KernelFiles, skipped: Counter[str]) -> Dataset:
    files = by_precedence(kernel.files)
    distinct, copies = _split_off_copies(files)
    records = records_of(distinct)
    skipped["files that copy another's rows"] += len(copies)
    row_count = sum(len(file.rows) for file in distinct)
    skipped["rows that choose another kernel"] += row_count - len(records)

    sources = tuple(sorted(kernel.sources))
    if not records:
        raise InvalidInput(f"{some_of(sources)}: no tuned row can be used{_listed(skipped)}")
    # Of two files with one name, the first is kept.
    own = KeptFiles({file.name: file.rows for file in reversed(files) if file.release is None})
    shipped = [KeptFiles(releases={release.engine: release}) for release in kernel.releases]
    counts = f"{len(records)} winners of {solver} in {len(distinct)} files"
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
        tuned_files=merged([own, *shipped]).to_json(),
        remembered=records_of(copies),
    )


def _listed(skipped: Counter[str]) -> str:
    """Return a line of a message for each cause of skipping."""
    return "".join(f"\n  skipped {count} {cause}" for cause, count in skipped.items() if count)
