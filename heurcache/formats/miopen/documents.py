"""Reading the JSON files of MIOpen's models, with errors that name the file at fault."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from heurcache.errors import ModelCorrupt
from heurcache.model.package import parse_json

_MAX_CAUSE_CHARACTERS = 200


def parse_document(data: bytes) -> dict[str, Any]:
    """Parse a JSON object, or raise `ModelCorrupt` with the cause."""
    if not data.strip():
        raise ModelCorrupt("it is empty")
    if data.startswith(b"version https://git-lfs"):
        raise ModelCorrupt("it is a Git LFS pointer, not the model. Run `git lfs pull`.")
    document = parse_json(data)
    if not isinstance(document, dict):
        raise ModelCorrupt("it is not a JSON object")
    return document


@contextmanager
def blame(where: Path | str) -> Iterator[None]:
    """Turn the errors of reading a malformed document into a `ModelCorrupt` that names `where`.

    Code inside this block may therefore index into a document without checking its structure.
    """
    try:
        yield
    except ModelCorrupt as error:
        raise ModelCorrupt(f"{where}: {error}") from error.__cause__
    except KeyError as error:
        key = str(error)[:_MAX_CAUSE_CHARACTERS]
        raise ModelCorrupt(f"{where}: it lacks {key}") from error
    except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
        cause = str(error)[:_MAX_CAUSE_CHARACTERS]
        raise ModelCorrupt(f"{where}: it is malformed: {cause}") from error
