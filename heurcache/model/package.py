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
from typing import Any, NamedTuple, NoReturn

from heurcache._runtime.text import brief
from heurcache.devices.names import Arch
from heurcache.errors import ModelCorrupt, ModelNotFound
from heurcache.model.metadata import Metadata, metadata_from_json

FORMAT_VERSION = 2
SUFFIX = ".hcm"

# This limits the file, and also the total of its members once they are inflated. Shipped models
# are under 1 MB.
MAX_BYTES = 64 * 2**20
MAX_METADATA_BYTES = 8 * 2**20
MAX_NESTING = 32
_MAX_MEMBERS = 16
_MAX_SOLVER_CHARACTERS = 160

# Each entry of a zip's directory starts with these bytes. They may also occur by chance in data.
_ZIP_ENTRY_SIGNATURE = b"PK\x01\x02"
_MAX_ENTRY_SIGNATURES = 2**10
# A file up to this size cannot list enough members to be slow.
_SMALL_FILE_BYTES = 2**20
_FIRST_HEADER_BYTES = 64  # The header of a zip's first member holds its name within these bytes.
# Every member is recorded as a Unix file with the mode rw-r--r--, whatever system wrote it.
_ZIP_SYSTEM_UNIX = 3
_ZIP_ATTRIBUTES = 0o644 << 16

METADATA = "metadata.json"
INPUT_ENCODER = "input_encoder.onnx"
CONFIG_ENCODER = "config_encoder.onnx"
SCORER = "scorer.onnx"
ENCODINGS = "encodings.f32"
TIME_ENCODINGS = "time_encodings.f32"
OFFER_ENCODINGS = "offer_encodings.f32"
MEASURED = "measured.bin"
_REQUIRED = (INPUT_ENCODER, CONFIG_ENCODER, ENCODINGS)
_OPTIONAL_BY_VERSION = {
    1: (SCORER, TIME_ENCODINGS),
    2: (SCORER, TIME_ENCODINGS, OFFER_ENCODINGS, MEASURED),
}


class Package(NamedTuple):
    """A model's content: its metadata, and its other members by name."""

    metadata: Metadata
    members: Mapping[str, bytes]


def check_solver_name(solver: object) -> None:
    """Raise `ModelNotFound` for a solver's name that is not safe as part of a file name."""
    if solver is None:
        return
    if not (
        isinstance(solver, str)
        and len(solver) <= _MAX_SOLVER_CHARACTERS
        and ".." not in solver
        and re.fullmatch(r"\w[\w<>+=,.-]*(?<!\.)", solver, re.ASCII)
    ):
        raise ModelNotFound(
            f"solver {brief(solver)} is not a solver's name: use up to {_MAX_SOLVER_CHARACTERS} "
            "letters, digits, underscores, hyphens and single dots"
        )


def file_name(arch: Arch, solver: str | None) -> str:
    """Return `<arch>[@<CUs>][.<solver>].hcm`."""
    check_solver_name(solver)
    return f"{arch}{SUFFIX}" if solver is None else f"{arch}.{solver}{SUFFIX}"


def read_file(path: str | os.PathLike[str]) -> bytes:
    """Read a model's file whole, or raise `ModelCorrupt` naming it."""
    try:
        # Opening a pipe would block, so the kind of file is checked first.
        mode = os.stat(path).st_mode
        if not stat.S_ISREG(mode):
            what = "a directory" if stat.S_ISDIR(mode) else "not a regular file"
            raise ModelCorrupt(f"{path}: it is {what}")
        with open(path, "rb") as stream:
            size = os.fstat(stream.fileno()).st_size
            if size > MAX_BYTES:
                raise ModelCorrupt(f"{path}: it is larger than the limit of {MAX_BYTES >> 20} MiB")
            return stream.read(size)
    except OSError as error:
        raise ModelCorrupt(f"{path}: it cannot be read: {error.strerror}") from error


def looks_like_model(path: str | os.PathLike[str]) -> bool:
    """Say whether a file starts as `pack` starts one. The rest of it may be damaged."""
    with open(path, "rb") as stream:
        start = stream.read(_FIRST_HEADER_BYTES)
    return start.startswith(b"PK") and METADATA.encode() in start


def digest_of(*contents: bytes) -> str:
    """Return the SHA-256 that identifies a model, which is that of its files joined in order."""
    return hashlib.sha256(b"".join(contents)).hexdigest()


def parse_json(data: bytes) -> Any:
    """Parse JSON that holds no NaN or Infinity, or raise `ModelCorrupt`."""
    try:
        return json.loads(data, parse_constant=_refuse_constant)
    except RecursionError:
        raise ModelCorrupt("its JSON is nested too deeply") from None
    except ValueError as error:
        raise ModelCorrupt(f"its JSON cannot be read: {error}") from error


def unpack(data: bytes) -> Package:
    """Return the package in a file's bytes.

    Raises `ModelCorrupt` if the file's structure, its version or a checksum is wrong.
    """
    members = _unzip(data)
    if METADATA not in members:
        raise ModelCorrupt(f"it has no {METADATA}")
    if len(members[METADATA]) > MAX_METADATA_BYTES:
        raise ModelCorrupt(f"{METADATA} is past its limit of {MAX_METADATA_BYTES >> 20} MiB")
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
    checksums = document.get("sha256")
    if not isinstance(checksums, dict):
        raise ModelCorrupt(f"{METADATA} has no checksums")
    for name in dict.fromkeys([*_REQUIRED, *checksums, *members]):
        if name not in _REQUIRED + _OPTIONAL_BY_VERSION[version]:
            raise ModelCorrupt(f"it has an unknown member, {brief(name)}")
        if name not in members:
            raise ModelCorrupt(f"its member {name} is missing")
        if digest_of(members[name]) != checksums.get(name):
            raise ModelCorrupt(f"its member {name} does not match its checksum")
    return Package(metadata_from_json(document), members)


def pack(package: Package) -> bytes:
    """Return the file for `package`. The same package always gives the same bytes."""
    members = dict(sorted(package.members.items()))
    checksums = {name: digest_of(content) for name, content in members.items()}
    document = {**package.metadata.to_json(), "sha256": checksums}
    text = json.dumps(document, allow_nan=False, separators=(",", ":"))
    return _zip({METADATA: text.encode(), **members})


def _check_nesting(document: object) -> None:
    """Refuse deep nesting, on which later code could overflow the stack. This does not recurse."""
    level: list[Any] = [[document]]
    for _ in range(MAX_NESTING + 1):
        children: list[Any] = []
        for parent in level:
            children += parent.values() if type(parent) is dict else parent
        level = [child for child in children if type(child) in (dict, list)]
        if not level:
            return
    raise ModelCorrupt(f"its JSON is nested too deeply; the limit is {MAX_NESTING} levels")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _zip(members: Mapping[str, bytes]) -> bytes:
    """Return a zip with no timestamps, so that the same members give the same bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            entry = zipfile.ZipInfo(name)
            entry.create_system = _ZIP_SYSTEM_UNIX
            entry.external_attr = _ZIP_ATTRIBUTES
            # A member is deflated only if that halves it. Weights barely shrink, and inflating
            # them would be the slowest step of a load.
            shrinks = len(zlib.compress(content)) < 0.5 * len(content)
            method = zipfile.ZIP_DEFLATED if shrinks else zipfile.ZIP_STORED
            archive.writestr(entry, content, method)
    return buffer.getvalue()


def _unzip(data: bytes) -> dict[str, bytes]:
    if not data:
        raise ModelCorrupt("it is empty")
    if data.startswith(b"version https://git-lfs"):
        raise ModelCorrupt("it is a Git LFS pointer, not the model. Run `git lfs pull`.")
    too_many = ModelCorrupt("its zip directory is damaged or lists too many members")
    # zipfile lists every member before we can count them, and for millions that takes seconds.
    if len(data) > _SMALL_FILE_BYTES and data.count(_ZIP_ENTRY_SIGNATURE) > _MAX_ENTRY_SIGNATURES:
        raise too_many
    members: dict[str, bytes] = {}
    try:
        if not zipfile.is_zipfile(io.BytesIO(data)):
            raise ModelCorrupt("it is truncated, or not a zip file")
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            entries = archive.infolist()
            if len(entries) > _MAX_MEMBERS:
                raise too_many
            if sum(entry.file_size for entry in entries) > MAX_BYTES:
                raise ModelCorrupt(f"it inflates past the size limit of {MAX_BYTES >> 20} MiB")
            for entry in entries:
                name = entry.filename
                if name in members:
                    raise ModelCorrupt(f"it holds {brief(name)} twice")
                if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise ModelCorrupt(f"its member {brief(name)} is neither stored nor deflated")
                with archive.open(entry) as member:
                    # The stated size may be false, and `read()` would then inflate any amount.
                    members[name] = member.read(entry.file_size + 1)
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        OverflowError,
        RuntimeError,
        ValueError,
    ) as error:
        raise ModelCorrupt(f"its zip data is damaged, or fails its checksum: {error}") from error
    return members
