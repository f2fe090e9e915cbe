"""The full names that drivers report for the products that are sold in several variants."""

import re

from heurcache.devices.gpus import GPUS

_RTX_PRO_6000 = "NVIDIA RTX PRO 6000 Blackwell"
_OTHER_NAMES = (
    *("Tesla V100-SXM2-16GB", "Tesla V100-SXM2-32GB", "Tesla V100-PCIE-16GB"),
    *("Tesla V100-PCIE-32GB", "NVIDIA A100 80GB PCIe", "NVIDIA A100-PCIE-40GB"),
    *("NVIDIA GH200 120GB", "NVIDIA GH200 480GB", "NVIDIA GH200 144G HBM3e"),
    *(f"{_RTX_PRO_6000} Server Edition", f"{_RTX_PRO_6000} Workstation Edition"),
    f"{_RTX_PRO_6000} Max-Q Workstation Edition",
    *("NVIDIA RTX PRO 5000 Blackwell", "NVIDIA RTX PRO 5000 72GB Blackwell"),
)
_REPORTED_NAMES = (*(gpu.reported for gpu in GPUS if gpu.reported), *_OTHER_NAMES)
_MAKERS = frozenset(["nvidia", "amd", "tesla", "geforce"])


def variants_of(text: str) -> list[str]:
    """Return the reported names that have all the words of `text`.

    If one of them has no other words, it is the only one returned.
    """
    words = _words(text)
    if not any(re.search("[0-9]", word) for word in words):
        return []
    names = [name for name in _REPORTED_NAMES if words <= _words(name)]
    return [name for name in names if words == _words(name)] or names


def _words(text: str) -> set[str]:
    spaced = re.sub(r"(rtx|pro)(?=pro|[0-9])", r"\1 ", text.lower())
    return set(re.findall("[a-z0-9]+", spaced)) - _MAKERS
