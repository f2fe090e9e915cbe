"""The JSON files of MIOpen's models: reading one, and blaming it for what is wrong in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from heurcache.errors import ModelCorrupt
from heurcache.model.package import parse_json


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
    """Turn whatever comes of reading a malformed document into a `ModelCorrupt` that names it."""
    try:
        yield
    except ModelCorrupt as error:
        raise ModelCorrupt(f"{where}: {error}") from error.__cause__
    except KeyError as error:
        raise ModelCorrupt(f"{where}: it lacks {str(error)[:200]}") from error
    except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise ModelCorrupt(f"{where}: it is malformed: {str(error)[:200]}") from error
