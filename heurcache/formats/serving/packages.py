"""The tuned files that the packages of vLLM and SGLang ship, in a wheel or installed."""

import json
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from heurcache.errors import InvalidInput
from heurcache.families.serving import BLOCK_GEMM, FUSED_MOE
from heurcache.families.serving.layer import SGLANG, VLLM
from heurcache.formats.serving.files import MAX_CHARS, MAX_FILES, read_document, triton_version_of

# Where in its package an engine keeps a kernel's files. Older releases use the later folders.
CONFIG_FOLDERS = {
    (VLLM, FUSED_MOE): ("model_executor/layers/fused_moe/configs",),
    (VLLM, BLOCK_GEMM): ("model_executor/layers/quantization/utils/configs",),
    (SGLANG, FUSED_MOE): (
        "srt/layers/moe/moe_runner/triton_utils/configs",
        "srt/layers/moe/fused_moe_triton/configs",
    ),
    (SGLANG, BLOCK_GEMM): ("kernels/ops/gemm/configs", "srt/layers/quantization/configs"),
}
# A tuned file's path under such a folder. It can lead nowhere else, so it is safe to write to.
TUNED_PATH = re.compile(r"(?:triton(?:_[0-9]{1,4}){3}/)?[EN]=[\w=,.()\[\] +-]{1,240}\.json")

_WHEEL_PREFIX = re.compile(rf"PK\x03\x04.{{0,26}}(?:{VLLM}|{SGLANG})[/-]", re.DOTALL)
_WHEEL_METADATA = re.compile(rf"({VLLM}|{SGLANG})-([^/]+)\.dist-info/METADATA")


class Release(NamedTuple):
    """Every file that one release of an engine ships for one kernel, exactly as it ships them.

    `files` has the JSON content of each file, by its path under the kernel's folder.
    """

    engine: str
    version: str
    files: Mapping[str, Mapping[str, Any]]

    @property
    def version_numbers(self) -> list[int]:
        """The numbers in the version, by which releases are put in order."""
        return [int(number) for number in re.findall("[0-9]{1,9}", self.version)]


def path_that_is_read(paths: list[str], triton_version: str | None) -> str | None:
    """Choose among files of one name as SGLang does: that of this Triton, or else the newest."""
    wanted = [int(number) for number in re.findall("[0-9]{1,4}", triton_version or "")[:3]]

    def preference(path: str) -> tuple[bool, list[int]]:
        version = triton_version_of(path)
        return bool(wanted) and version == wanted, version

    return max(paths, key=preference, default=None)


def is_wheel(prefix: str) -> bool:
    """Say whether a file that starts with this text is a wheel of either engine."""
    return bool(_WHEEL_PREFIX.match(prefix))


def read_wheel(path: str) -> dict[str, Release]:
    """Return what a wheel ships for each kernel. Raises `InvalidInput`."""
    try:
        with zipfile.ZipFile(path) as wheel:
            match = next(filter(None, map(_WHEEL_METADATA.fullmatch, wheel.namelist())), None)
            if match is None:
                raise InvalidInput(f"{path}: it is a zip file, but no wheel of vLLM or SGLang")
            engine, version = match.groups()
            return {
                solver: Release(engine, version, dict(_files_in(wheel, path, engine, solver)))
                for solver in (FUSED_MOE, BLOCK_GEMM)
            }
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
        raise InvalidInput(f"{path}: its archive is damaged or cut short: {error}") from error


def document_text(document: Mapping[str, Any]) -> str:
    """Return the text of a file with this JSON content, laid out as the engines' tuners do."""
    return json.dumps(document, indent=4) + "\n"


def _files_in(
    wheel: zipfile.ZipFile, wheel_path: str, engine: str, solver: str
) -> Iterator[tuple[str, Mapping[str, Any]]]:
    members = {}
    for folder in CONFIG_FOLDERS[engine, solver]:
        for member in wheel.infolist():
            path = member.filename.removeprefix(f"{engine}/{folder}/")
            if path != member.filename and TUNED_PATH.fullmatch(path):
                members[path] = member
    if len(members) > MAX_FILES or any(member.file_size > MAX_CHARS for member in members.values()):
        raise InvalidInput(f"{wheel_path}: it holds over {MAX_FILES} files, or one over 1 MiB")
    for path in sorted(members):
        text = wheel.read(members[path]).decode("utf-8-sig", "replace")
        yield path, read_document(text, f"{wheel_path}/{members[path].filename}")
