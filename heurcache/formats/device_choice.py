"""How `--device` chooses among the devices whose results a file holds."""

from collections.abc import Callable, Collection
from typing import TypeVar

_Device = TypeVar("_Device")


def matching_devices(
    wanted: str, devices: Collection[_Device], short_name: Callable[[_Device], str] = str
) -> list[_Device]:
    """Return the devices that the text `wanted` means, in their given order.

    A device whose full name (its `str`) or short name is exactly `wanted` is preferred, so that
    "MI300X" can be chosen beside "MI300X VF". Failing that, every device matches whose full name
    contains `wanted`, in any letter case.
    """
    exact = [device for device in devices if wanted in (str(device), short_name(device))]
    return exact or [device for device in devices if wanted.lower() in str(device).lower()]
