"""The most that a GPU can compute and move in a second, from AMD's data sheets."""

from typing import NamedTuple


class Rates(NamedTuple):
    """Dense peaks, on matrix cores where there are any. FLOPs are by type, in 10^12 a second."""

    card: str
    teraflops: dict[str, float]
    gigabytes: float


def _rates(card: str, gigabytes: float, **teraflops: float) -> Rates:
    return Rates(card, teraflops, gigabytes)


# One card an arch: the fastest of those whose timings the shipped models may have learnt from.
RATES = {
    "gfx950": _rates("MI355X", 8000, fp32=157.3, fp16=2516.6, bf16=2516.6, int8=5033.2),
    "gfx942": _rates("MI300X", 5300, fp32=163.4, fp16=1307.4, bf16=1307.4, int8=2614.9),
    "gfx90a": _rates("MI250X, one die", 1638, fp32=47.9, fp16=191.5, bf16=191.5, int8=191.5),
    "gfx908": _rates("MI100", 1229, fp32=46.1, fp16=184.6, bf16=92.3, int8=184.6),
    "gfx906": _rates("MI50", 1024, fp32=13.3, fp16=26.5, bf16=13.3, int8=53.0),
    "gfx1030": _rates("RX 6800 XT", 512, fp32=20.7, fp16=41.5, bf16=20.7, int8=83.0),
}


def least_ms(arch: str, dtype: str, flops: float, size_bytes: float) -> float:
    """Return the time that this work takes at best; 0 on an arch whose rates are not known.

    A type that is not listed gets the card's highest rate.
    """
    rates = RATES.get(arch)
    if rates is None:
        return 0.0
    peak = rates.teraflops.get(dtype) or max(rates.teraflops.values())
    return max(flops / peak / 1e9, size_bytes / rates.gigabytes / 1e6)
