"""Recognising which tuner wrote a file, by the file's content."""

import re

from heurcache._runtime.files import open_text
from heurcache.formats.tuners.autoheuristic import AUTOHEURISTIC
from heurcache.formats.tuners.base import Tuner
from heurcache.formats.tuners.converted import CONVERTED
from heurcache.formats.tuners.cutlass import CUTLASS
from heurcache.formats.tuners.hipblaslt import HIPBLASLT
from heurcache.formats.tuners.inductor import INDUCTOR
from heurcache.formats.tuners.kernel_tuner import KERNEL_TUNER
from heurcache.formats.tuners.t4 import T4
from heurcache.formats.tuners.triton import TRITON, TRITON_LOG
from heurcache.formats.tuners.tunableop import TUNABLEOP

# The first tuner that matches a file reads it.
TUNERS = (
    CONVERTED,
    KERNEL_TUNER,
    T4,
    TRITON,
    AUTOHEURISTIC,
    INDUCTOR,
    TUNABLEOP,
    HIPBLASLT,
    CUTLASS,
    TRITON_LOG,
)

_CHUNK_CHARS = 2**20
_OVERLAP_CHARS = 2**15  # Chunks overlap, so that a signature is found even across a boundary.
_BINARY_CHECK_CHARS = 64


def match_tuner(text: str, file_start: str) -> Tuner | None:
    """Return the tuner whose signatures are in `text`, part of a file that starts as given."""
    file_start = file_start.lstrip()
    for tuner in TUNERS:
        if file_start.startswith(tuner.starts_with) and all(
            re.search(signature, text) for signature in tuner.signatures
        ):
            return tuner
    return None


def detect_tuner(path: str) -> Tuner | None:
    """Return the tuner whose output is in a file, or `None`.

    The whole file is searched, because a tuner's lines may come late in a long log.
    """
    with open_text(path) as stream:
        first_chunk = chunk = stream.read(_CHUNK_CHARS)
        if not _is_text(first_chunk):
            return None
        tuner, text = None, ""
        # Triton's printed log has no times, but another tuner may have printed some in that log.
        while chunk and tuner in (None, TRITON_LOG):
            text = text[-_OVERLAP_CHARS:] + chunk
            tuner = match_tuner(text, first_chunk) or tuner
            chunk = stream.read(_CHUNK_CHARS)
    return tuner


def _is_text(first_chunk: str) -> bool:
    """Say whether a file is lines of text or JSON. No tuner writes anything else."""
    if "\0" in first_chunk[:_BINARY_CHECK_CHARS]:
        return False
    return "\n" in first_chunk or len(first_chunk) < _CHUNK_CHARS or first_chunk.startswith("{")
