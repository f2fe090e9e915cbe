"""The families of problems that models rank.

To add a family, subclass `base.Family` in a folder of its own, and list it in `FAMILIES`.
"""

from heurcache._runtime.text import brief
from heurcache.errors import ModelCorrupt
from heurcache.families.base import Family
from heurcache.families.conv import CONV
from heurcache.families.serving import SERVING
from heurcache.families.table import TABLE

FAMILIES: tuple[Family, ...] = (CONV, TABLE, SERVING)


def family_named(name: str) -> Family:
    """Return the family that a model's file names, or raise `ModelCorrupt`."""
    for family in FAMILIES:
        if family.name == name:
            return family
    known = ", ".join(family.name for family in FAMILIES)
    raise ModelCorrupt(f"it ranks problems of the family {brief(name)}; this heurcache has {known}")
