"""Finding, in a log of vLLM or SGLang, the tuned files that the engine looked for in vain."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from heurcache._runtime.files import StrPath, label, open_text
from heurcache._runtime.text import brief, counted, some_of
from heurcache.errors import InvalidInput
from heurcache.export.engines import TITLES
from heurcache.families.serving.layer import SGLANG, VLLM
from heurcache.formats.serving.files import FileName, read_name

MAX_CHARS = 2**30
MAX_LINE_CHARS = 2**24
MAX_FILES = 1000

_CHUNK_CHARS = 2**20
_MAX_WARNING_CHARS = 2**14
_MISSING = "onfig file not found at"
# SGLang goes on to name a file that it did find, for another version of Triton.
_END_OF_WARNING = re.compile(rf"Fallback to triton|Using |{_MISSING}")
# A colour code, as a terminal gets it or as JSON, syslog or a pager writes it down.
_COLOUR = re.compile(r"(?:\x1b|\\u001[bB]|\\x1[bB]|\\033|#033|\^\[)\[[0-9;]*[A-Za-z]")
_NAME = re.compile(
    r"(?:triton_(?P<triton>[0-9]{1,4}(?:_[0-9]{1,4}){1,3})[/\\]{1,2})?(?<![\w=])(?<![0-9],)"
    r"(?P<name>(?:E=[0-9]+,N=|N=[0-9]+,K=)[0-9]+,device_name=[^/\\]{0,200}?\.json)"
)
_SIGNS = {
    SGLANG: re.compile(r"MoE kernel config|Down MoE|/sglang/(?:srt|kernels)/|/configs/triton_"),
    VLLM: re.compile(r"default MoE config|/vllm/model_executor/"),
}


class MissingFile(NamedTuple):
    """A file that a log says is missing.

    `spelling` is its name exactly as logged. `triton_version` is the one in SGLang's path to it.
    """

    name: FileName
    spelling: str
    triton_version: str | None


def missing_files(engine: str, logs: Sequence[StrPath]) -> tuple[list[MissingFile], list[str]]:
    """Return each of the engine's missing files once, and notes on the warnings passed over.

    Raises `InvalidInput` if there is none.
    """
    found: dict[tuple[str, str | None], MissingFile] = {}
    of_other_engine: set[str] = set()
    of_other_kernels: set[str] = set()
    for log in logs:
        for line, warning in _warnings_in(log):
            matches = list(_NAME.finditer(warning))
            if not matches and (other := re.search(r"[^\s/]{1,255}\.json", warning)):
                of_other_kernels.add(other[0])
            for match in matches:
                spelling = match["name"]
                name = read_name(spelling) if spelling.isprintable() else None
                if name is None:
                    of_other_kernels.add(spelling)
                elif _engine_of(line, name) not in (None, engine):
                    of_other_engine.add(spelling)
                else:
                    is_versioned = match["triton"] and engine == SGLANG
                    version = match["triton"].replace("_", ".") if is_versioned else None
                    name = name._replace(engine=engine)
                    found[spelling, version] = MissingFile(name, spelling, version)
            if len(found) + len(of_other_engine) + len(of_other_kernels) > MAX_FILES:
                raise InvalidInput(f"{label(log)}: it names more than {MAX_FILES} missing files")

    notes = []
    if of_other_engine:
        rival = SGLANG if engine == VLLM else VLLM
        notes.append(
            f"{TITLES[rival]} lacks {counted(len(of_other_engine), 'file')} in the log: give it to "
            f"`heurcache export {rival}`."
        )
    if of_other_kernels:
        names = some_of([brief(name) for name in sorted(of_other_kernels)])
        notes.append(
            f"The log also names files of kernels that heurcache has no model of: {names}."
        )
    if not found:
        message = (
            f"{', '.join(map(label, logs))}: no line says that a MoE or block GEMM config of "
            f'{TITLES[engine]} is missing ("C{_MISSING} ...").'
        )
        raise InvalidInput(" ".join([message, *notes]))
    return list(found.values()), notes


def _engine_of(line: str, name: FileName) -> str | None:
    """Tell which engine wrote a warning, by its words and path or else by the name's spelling."""
    for engine, sign in _SIGNS.items():
        if sign.search(line):
            return engine
    return name.engine if name.has_block or name.per_channel else None


def _warnings_in(log: StrPath) -> Iterator[tuple[str, str]]:
    """Yield each warning about a missing file, and the part of it that lists the paths tried."""
    for line in _lines_with_warnings(log):
        # Several processes write to one log, so a line may hold more than one warning.
        line = _COLOUR.sub("", line).replace("\\/", "/")
        previous_end = 0
        for match in re.finditer(_MISSING, line):
            limit = match.end() + _MAX_WARNING_CHARS
            end_match = _END_OF_WARNING.search(line, match.end(), limit)
            end = end_match.start() if end_match else limit
            yield line[min(previous_end, match.start()) : end], line[match.end() : end]
            previous_end = end


def _lines_with_warnings(log: StrPath) -> Iterator[str]:
    """Read in large chunks, because nearly all of a server's log is about other things."""
    unfinished, total_chars = "", 0
    with open_text(log) as stream:
        while chunk := stream.read(_CHUNK_CHARS):
            total_chars += len(chunk)
            text = unfinished + chunk.replace("\N{NO-BREAK SPACE}", " ")  # As a web page has it.
            lines, _, unfinished = text.rpartition("\n")
            if total_chars > MAX_CHARS or len(unfinished) > MAX_LINE_CHARS:
                raise InvalidInput(
                    f"{label(log)}: a log may have {MAX_CHARS:,} characters, and "
                    f"{MAX_LINE_CHARS:,} on a line. Pass on only its warnings: grep 'not found at'"
                )
            if _MISSING in lines:
                yield from dict.fromkeys(line for line in lines.split("\n") if _MISSING in line)
    yield unfinished
