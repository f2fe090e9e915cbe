"""Which layers each version of PyTorch gives to MIOpen as channels-last.

The rules are those of PyTorch's `ConvUtils.h`.
"""

import importlib.metadata
import os
import re
import sys

from heurcache.families.conv.solvers.versions import NEWEST_MEASURED, Version

# The environment variable that overrides the default of PyTorch.
NHWC_SWITCH = "PYTORCH_MIOPEN_SUGGEST_NHWC"


def sends_channels_last(spatial_dim: int, miopen_version: Version = NEWEST_MEASURED) -> bool:
    """Say whether this machine's PyTorch, in this environment, keeps a layer channels-last.

    If it does not, it gives MIOpen a channels-first copy of each tensor.
    """
    version, switch = torch_version(), os.environ.get(NHWC_SWITCH)
    if version is not None and version < (2, 9) and spatial_dim == 3:
        return False
    if switch in ("0", "1"):
        return switch == "1"
    return version in ((2, 9), (2, 10)) and miopen_version >= (3, 5)


def torch_version() -> Version | None:
    """Return PyTorch's major and minor version without importing it, if it is installed."""
    try:
        imported = getattr(sys.modules.get("torch"), "__version__", None)
        text = imported or importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return None
    return tuple(map(int, re.findall("[0-9]+", text)[:2]))
