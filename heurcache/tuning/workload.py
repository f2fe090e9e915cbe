"""A workload's problems, as the dispatcher would run them."""

import math
from collections import Counter
from collections.abc import Iterable

from heurcache.families.conv.problem import ConvProblem


def runnable(
    problems: Iterable[ConvProblem],
    *,
    max_batch: int | None = None,
    max_bytes: float = math.inf,
) -> tuple[list[ConvProblem], Counter[str]]:
    """Return distinct forward, channels-first fp32 or fp16 problems, and counts of the changes."""
    found: dict[ConvProblem, None] = {}
    notes: Counter[str] = Counter()
    for problem in dict.fromkeys(problems):
        batch, *image = problem.input_shape
        plain = ConvProblem(
            (min(batch, max_batch or batch), *image),
            problem.weight_shape,
            *(problem.stride, problem.padding, problem.dilation, problem.groups),
            dtype="fp16" if problem.dtype == "fp16" else "fp32",
        )
        shapes = plain.input_shape, plain.weight_shape, plain.output_shape
        if 4 * sum(map(math.prod, shapes)) > max_bytes:
            notes[f"passed over, with arrays above {max_bytes / 2**30:g} GiB (--max-gib)"] += 1
            continue
        changes = {
            "backward, timed as the layer's forward convolution": problem.direction != "forward",
            "of another type, timed in fp32": problem.dtype != plain.dtype,
            "of another layout, timed channels first": problem.layout != plain.layout,
            f"timed at batch {max_batch}": batch != plain.input_shape[0],
            "then the same as another, timed once": plain in found,
        }
        notes.update(note for note, made in changes.items() if made)
        found[plain] = None
    return list(found), notes
