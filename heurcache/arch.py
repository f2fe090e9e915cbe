"""Architecture names, from the spellings that devices, databases and people use."""

import re
from typing import NamedTuple

from heurcache.errors import ModelNotFound
from heurcache.text import brief


class Arch(NamedTuple):
    """An architecture, and the device's compute units where its name tells them."""

    name: str
    compute_units: int | None = None

    def __str__(self) -> str:
        return self.name if self.compute_units is None else f"{self.name}@{self.compute_units}"


def parse_arch(text: str) -> Arch:
    """Normalise an arch name. The result's name is safe to use in a file name."""
    spelt = text.strip().lower().partition(":")[0] if isinstance(text, str) else ""
    match = re.fullmatch(r"([a-z0-9][a-z0-9_-]{0,63})(?:@([1-9][0-9]{0,4}))?", spelt)
    if match is None:
        raise ModelNotFound(f"arch {brief(text)} is not a name such as gfx942, MI300X or sm90")
    return Arch(match[1], int(match[2]) if match[2] else None)
