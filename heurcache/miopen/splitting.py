"""The smaller batches in which PyTorch gives MIOpen a tensor that is too large to index."""

import math
from collections.abc import Iterator

from heurcache.families.conv.convolution import MAX_SIZE
from heurcache.families.conv.problem import ConvProblem
from heurcache.workload.calls import with_changes

# PyTorch runs a tensor of 2**31 elements or more in batches of at most these many elements.
_PART_ELEMENTS = {"forward": 2**28, "backward_data": 2**27, "backward_weights": 2**29}


def smaller_batches(problem: ConvProblem) -> Iterator[ConvProblem]:
    """Yield the full part and any shorter last part, or nothing if the problem is not split."""
    batch = problem.input_shape[0]
    elements = max(math.prod(problem.input_shape), math.prod(problem.output_shape))
    elements_per_image = elements // batch
    part_batch = max(1, _PART_ELEMENTS[problem.direction] // elements_per_image)
    if elements > MAX_SIZE > part_batch * elements_per_image:
        for size in filter(None, (part_batch, batch % part_batch)):
            yield with_changes(problem, batch=size)
