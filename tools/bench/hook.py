"""Measure what the hook adds to a convolution, for a shape seen before and for a new shape.

    python tools/bench/hook.py --data DIR

The convolutions are tiny and run on the CPU, in a rehearsal. For a shape seen before, the figure is
the difference between medians with and without the hook. "Bare" is as in picks.py.
Needs PyTorch.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean, median, quantiles

import torch

from heurcache import ConvProblem
from heurcache.miopen import Advisor, enable, torch_kernels
from tools.bench.timing import Bare, time_per_item

_NAME = "gfx942130.HIP.3_5_2_bench.ufdb.txt"
_NEW_SHAPES = 1500  # Enough to reach the limit at which old guesses are dropped.


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    bare = Bare(parser.parse_args().data)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        find_db = Path(scratch, _NAME)
        find_db.touch()
        image, weight = torch.ones(1, 1, 2, 2), torch.ones(1, 1, 1, 1)
        ratios = []
        for _ in range(21):
            plain = median(_seconds([lambda: torch.conv2d(image, weight)] * 500))
            with enable(scratch, rehearse=True):
                hooked = median(_seconds([lambda: torch.conv2d(image, weight)] * 500))
            ratios.append((hooked - plain) / time_per_item(bare.run, range(500)))
        print(f"a shape seen before adds {median(ratios):.2f} of a bare call")

        weight = torch.ones(64, 64, 3, 3).bfloat16()
        sizes = [(8 + number // 40, 8 + number % 40) for number in range(_NEW_SHAPES)]
        spent_s: list[float] = []
        with enable(scratch, rehearse=True) as hook:
            # Only the hook's own part is timed, since these convolutions take long on a CPU.
            notice = torch_kernels._KERNELS["CPU"]._notice  # noqa: SLF001
            settings = ([1, 1], [1, 1], [1, 1], False, [0, 0], 1)
            for size in sizes:
                image = torch.empty(1, 64, *size, dtype=torch.bfloat16)
                start = time.perf_counter()
                notice(image, weight, settings, True, False, False)
                spent_s.append(time.perf_counter() - start)
        _say(f"a new shape, by the model ({hook.stats().guessed:,} guessed)", spent_s[1:])

        find_db.write_text("".join(map(_measured_line, range(2, 202))))
        advisor = Advisor(find_db.rename(find_db.with_name(_NAME.replace("3_5_2", "3_5_9"))))
        problems = [_layer(1, size) for size in sizes]
        spent_s = _seconds([partial(advisor.prepare, problem) for problem in problems])
        guessed = len(advisor.user_find_db.guessed) + advisor.databases.dropped
        _say(f"a new shape, by 200 measured neighbours (about {guessed:,} guessed)", spent_s[1:])


def _layer(batch: int, size: tuple[int, int]) -> ConvProblem:
    return ConvProblem((batch, 64, *size), (64, 64, 3, 3), padding=1, dtype="bf16")


def _measured_line(batch: int) -> str:
    """The times are made up. They only give the advisor neighbours to work through."""
    items = (
        "ConvHipImplicitGemmGroupFwdXdlops:1,0,miopenConvolutionFwdAlgoImplicitGEMM",
        "GemmFwdRest:3,0,miopenConvolutionFwdAlgoGEMM",
        "ConvDirectNaiveConvFwd:90,0,miopenConvolutionFwdAlgoDirect",
    )
    return f"{_layer(batch, (20, 20)).key}={';'.join(items)}\n"


def _seconds(calls: Sequence[Callable[[], object]]) -> list[float]:
    spent_s = []
    for call in calls:
        start = time.perf_counter()
        call()
        spent_s.append(time.perf_counter() - start)
    return spent_s


def _say(title: str, spent_s: Sequence[float]) -> None:
    figures = (median(spent_s), fmean(spent_s), quantiles(spent_s, n=100)[-1])
    print(
        "{}: median {:.2f} ms, mean {:.2f}, 99th percentile {:.2f}".format(
            title, *(1000 * s for s in figures)
        )
    )


if __name__ == "__main__":
    main()
