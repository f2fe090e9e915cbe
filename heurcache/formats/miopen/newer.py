"""Recognising MIOpen's newest model files, whose features and networks we cannot reproduce."""

import os
import re
from contextlib import suppress
from pathlib import Path

from heurcache.errors import ModelCorrupt
from heurcache.formats.miopen.documents import parse_document
from heurcache.model.package import read_file

EMBEDDINGS_SUFFIX = "_kernel_config_embeddings.bin"
NEWER_KIND = (
    "is of a newer kind of MIOpen model than heurcache can read. `heurcache adapt` learns models "
    "from that MIOpen's databases instead."
)

_TUNANET_FILE = re.compile(r"(?P<arch>[a-z0-9]+)(?P<is_3d>_3d)?(?:_metadata)?\.tn\.model")
_TWO_TOWER_FILE = re.compile(
    r"(?P<stem>[a-z0-9]+_.+?)_(?:(?:input_encoder|kernel_config_encoder|metadata)\.tn\.model"
    r"|kernel_config_embeddings\.bin)"
)


def why_newer(path: Path) -> str | None:
    """Return an error's text if `path` belongs to a set of the newer kind, and otherwise `None`."""
    sign = _sign_of_newer_kind(path)
    return sign and f"{path}: this model, {sign}, {NEWER_KIND}"


def _sign_of_newer_kind(path: Path) -> str | None:
    if match := _TUNANET_FILE.fullmatch(path.name):
        if match["is_3d"]:
            return "a TunaNet for 3D problems"
        with suppress(ModelCorrupt):  # Loading the set will say what is wrong with the file.
            metadata = path.with_name(f"{match['arch']}_metadata.tn.model")
            document = parse_document(read_file(metadata)) if os.path.isfile(metadata) else {}
            if "encodings" in document and "stats" not in document:
                return 'a TunaNet whose metadata has no "stats"'
    match = _TWO_TOWER_FILE.fullmatch(path.name)
    if match and os.path.lexists(path.with_name(match["stem"] + EMBEDDINGS_SUFFIX)):
        return "which comes with a table of embeddings"
    return None
