"""Which device a model is made for, and which device each dataset counts as measured on."""

import logging
from collections.abc import Sequence

from heurcache.devices.names import ANY, Arch, parse_arch
from heurcache.errors import InvalidInput
from heurcache.formats.base import Dataset

_log = logging.getLogger(__name__)


def choose_target(arch: str | None, datasets: Sequence[Dataset]) -> Arch:
    """Return the device that the model is for: the one that `arch` names, or else the datasets'.

    A model usually serves a whole arch. It is tied to one device only if that is an NVIDIA
    product, or if `arch` spells out a count of compute units, as "gfx942@80" does.
    """
    devices = {dataset.sources[0]: dataset.device for dataset in datasets if dataset.device}
    if arch is None:
        return _common_target(set(devices.values()))
    named = parse_arch(arch)
    target = named if "@" in arch or named.product else Arch(named.name)
    for path, device in devices.items():
        if ANY not in (device, target) and device.name != target.name:
            _log.warning("%s is from %s, but the model is for %s", path, device.name, target.name)
    return target


def measuring_device(dataset: Dataset, target: Arch) -> Arch:
    """Return the device that a dataset counts as measured on, when it trains a model for `target`.

    Data that is given for an arch counts as that arch's, whatever its file is called. The dataset's
    own device is kept only if it is of that arch and tells its compute units.
    """
    device = dataset.device
    if device and device.name == target.name and device.compute_units:
        return device
    return target


def _common_target(devices: set[Arch]) -> Arch:
    names = {device.name for device in devices}
    if ANY.name in names:
        return ANY
    if len(names) != 1:
        raise InvalidInput("the files do not name one arch, so give --arch")
    first, *others = devices
    return first if first.product and not others else Arch(first.name)
