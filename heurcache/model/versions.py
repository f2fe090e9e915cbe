"""The versions of MIOpen that a model has learnt from, which its provenance lists."""

import re
from collections.abc import Iterable

from heurcache.families.conv.solvers.versions import Version
from heurcache.model.metadata import Metadata

_KEY = "miopen_versions"  # It is stored in model files, so it must not change.
_VERSION = re.compile(r"[0-9]{1,4}\.[0-9]{1,4}\.[0-9]{1,4}")


def parse_version(text: object) -> Version | None:
    """Read a version such as "3.5.2". Anything else gives `None`."""
    if isinstance(text, str) and _VERSION.fullmatch(text):
        return tuple(map(int, text.split(".")))
    return None


def version_text(version: Version) -> str:
    return ".".join(map(str, version))


def learnt_versions(metadata: Metadata) -> list[Version]:
    """Return the versions that the model lists. There are none if its data did not tell."""
    listed = metadata.provenance.get(_KEY)
    return list(filter(None, map(parse_version, listed))) if isinstance(listed, list) else []


def with_versions(metadata: Metadata, versions: Iterable[Version]) -> Metadata:
    """Return the metadata with these versions added to those that it lists."""
    merged = sorted({*learnt_versions(metadata), *versions})
    if not merged:
        return metadata
    provenance = {**metadata.provenance, _KEY: list(map(version_text, merged))}
    return metadata._replace(provenance=provenance)
