"""The `.hcm` file: a zip of ONNX graphs, precomputed encodings and checksummed metadata."""

import hashlib
import io
import json
import os
import re
import stat
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from heurcache.arch import Arch
from heurcache.errors import ModelCorrupt, ModelNotFound
from heurcache.model.metadata import Metadata, metadata_from_json
from heurcache.text import brief

FORMAT_VERSION = 1
SUFFIX = ".hcm"

# Of the file, and of its members once inflated. Shipped models are under 1 MB.
MAX_BYTES = 64 * 2**20
MAX_METADATA_BYTES = 8 * 2**20
MAX_NESTING = 32
_MAX_DIRECTORY_BYTES = 4096

METADATA = "metadata.json"
INPUT_ENCODER = "input_encoder.onnx"
CONFIG_ENCODER = "config_encoder.onnx"
SCORER = "scorer.onnx"
ENCODINGS = "encodings.f32"
TIME_ENCODINGS = "time_encodings.f32"
_REQUIRED = (INPUT_ENCODER, CONFIG_ENCODER, ENCODINGS)
_OPTIONAL = (SCORER, TIME_ENCODINGS)


class Package(NamedTuple):
    """A model's content: its metadata, and its other members by name."""

    metadata: Metadata
    members: Mapping[str, bytes]


def check_solver_name(solver: object) -> None:
    """Refuse a solver name that is not safe as part of a file name."""
    pattern = r"\w[\w<>+=,-]{0,63}(?:\.?[\w<>+=,-]){0,96}"
    if solver is not None and not (
        isinstance(solver, str) and re.fullmatch(pattern, solver, re.ASCII)
    ):
        raise ModelNotFound(
            f"solver {brief(solver)} is not a solver's name: use up to 160 letters, digits, "
            "underscores, hyphens and single dots"
        )


def file_name(arch: Arch, solver: str | None) -> str:
    """Return `<arch>[@<CUs>][.<solver>].hcm`."""
    check_solver_name(solver)
    return f"{arch}{'' if solver is None else '.' + solver}{SUFFIX}"


def read_file(path: Path) -> bytes:
    """Read a model's file whole, or raise `ModelCorrupt` naming it."""
    try:
        # Opening a pipe would block, so look before opening.
        if not stat.S_ISREG(mode := os.stat(path).st_mode):
            what = "a directory" if stat.S_ISDIR(mode) else "not a regular file"
            raise ModelCorrupt(f"{path}: it is {what}")
        with open(path, "rb") as stream:
            size = os.fstat(stream.fileno()).st_size
            if size > MAX_BYTES:
                raise ModelCorrupt(f"{path}: it is larger than the limit of {MAX_BYTES >> 20} MiB")
            return stream.read(size)
    except OSError as error:
        raise ModelCorrupt(f"{path}: it cannot be read: {error.strerror}") from error


def digest_of(*contents: bytes) -> str:
    """Return the SHA-256 that identifies a model: that of its file, or its files in order."""
    return hashlib.sha256(b"".join(contents)).hexdigest()


def parse_json(data: bytes) -> Any:
    """Parse strict JSON, or raise `ModelCorrupt`."""
    try:
        return json.loads(data, parse_constant=_refuse_constant)
    except RecursionError:
        raise ModelCorrupt("its JSON is nested too deeply") from None
    except ValueError as error:
        raise ModelCorrupt(f"its JSON cannot be read: {error}") from error


def unpack(data: bytes) -> Package:
    """Check a file's structure, version and checksums, or raise `ModelCorrupt` with the cause."""
    members = _inflate(data)
    if METADATA not in members:
        raise ModelCorrupt(f"it has no {METADATA}")
    document = parse_json(members.pop(METADATA))
    _check_nesting(document)
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise ModelCorrupt(f"{METADATA} has no valid format version")
    if version > FORMAT_VERSION:
        raise ModelCorrupt(
            f"its format version is {brief(version)}, and this heurcache reads up to "
            f"{FORMAT_VERSION}. Upgrade heurcache."
        )
    sums = document.get("sha256")
    if not isinstance(sums, dict):
        raise ModelCorrupt(f"{METADATA} has no checksums")
    for name in dict.fromkeys([*_REQUIRED, *sums, *members]):
        if name not in _REQUIRED + _OPTIONAL:
            raise ModelCorrupt(f"it has an unknown member, {brief(name)}")
        if name not in members:
            raise ModelCorrupt(f"its member {name} is missing")
        if digest_of(members[name]) != sums.get(name):
            raise ModelCorrupt(f"its member {name} does not match its checksum")
    return Package(metadata_from_json(document), members)


def pack(package: Package) -> bytes:
    """Return the file for `package`. The same package always gives the same bytes."""
    members = dict(sorted(package.members.items()))
    sums = {name: digest_of(content) for name, content in members.items()}
    document = {"format": FORMAT_VERSION, **package.metadata.to_json(), "sha256": sums}
    text = json.dumps(document, allow_nan=False, separators=(",", ":"))
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in {METADATA: text.encode(), **members}.items():
            entry = zipfile.ZipInfo(name)
            entry.create_system, entry.external_attr = 3, 0o644 << 16
            # Weights barely shrink, and inflating them would be the slowest step of a load.
            shrinks = len(zlib.compress(content)) < 0.8 * len(content)
            archive.writestr(
                entry, content, zipfile.ZIP_DEFLATED if shrinks else zipfile.ZIP_STORED
            )
    return buffer.getvalue()


def _inflate(data: bytes) -> dict[str, bytes]:
    if not data:
        raise ModelCorrupt("it is empty")
    if data.startswith(b"version https://git-lfs"):
        raise ModelCorrupt("it is a Git LFS pointer, not the model. Run `git lfs pull`.")
    end = data[-22:]
    if not end.startswith(b"PK\x05\x06"):
        raise ModelCorrupt("it is truncated, or not a zip file")
    # zipfile would list millions of entries before we could count them.
    is_zip64 = data[-42:-38] == b"PK\x06\x07"
    if is_zip64 or int.from_bytes(end[12:16], "little") > _MAX_DIRECTORY_BYTES:
        raise ModelCorrupt("its zip directory is damaged or lists too many members")
    members: dict[str, bytes] = {}
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            entries = archive.infolist()
            if sum(entry.file_size for entry in entries) > MAX_BYTES:
                raise ModelCorrupt(f"it inflates past the size limit of {MAX_BYTES >> 20} MiB")
            for entry in entries:
                name = entry.filename
                if name == METADATA and entry.file_size > MAX_METADATA_BYTES:
                    raise ModelCorrupt(
                        f"{name} is past its limit of {MAX_METADATA_BYTES >> 20} MiB"
                    )
                if name in members:
                    raise ModelCorrupt(f"it holds {brief(name)} twice")
                # zipfile bounds the output of these two methods only, and only for a sized read.
                if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise ModelCorrupt(f"its member {brief(name)} is neither stored nor deflated")
                with archive.open(entry) as stream:
                    members[name] = stream.read(entry.file_size + 1)
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise ModelCorrupt(f"its zip data is damaged: {error or 'it ends early'}") from error
    return members


def _check_nesting(document: object) -> None:
    level: list[Any] = [[document]]
    for _ in range(MAX_NESTING + 1):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in (dict, list)
        ]
        if not level:
            return
    raise ModelCorrupt(f"its JSON is nested too deeply; the limit is {MAX_NESTING} levels")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
