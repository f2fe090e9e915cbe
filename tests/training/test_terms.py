import numpy as np
import pytest

from heurcache.onnx_graph.reading import adds_its_inputs
from heurcache.training.terms import Linear, clip_each, compiled, join_sums, write_graph

X, Y = np.random.default_rng(0).normal(0, 3, (2, 50, 3)).astype(np.float32)


def test_folded_sums_give_what_numpy_gives():
    def body(x, y):
        x, y, z = Linear.of(x, 3), Linear.of(y, 3), Linear.of(x * y, 3)
        clipped = clip_each([(x[[2, 0]] * 2 - y[1], -1, 4), (z / [1, 2, 4] + 1, 0, 0.5)])
        return join_sums([*clipped, (x + y - z).log_within(1, 8), x[0] * 0 + 7])

    parts = [(X[:, [2, 0]] * 2 - Y[:, [1]]).clip(-1, 4), (X * Y / [1, 2, 4] + 1).clip(0, 0.5)]
    parts += [np.log2((X + Y - X * Y).clip(1, 8)), np.full((50, 1), 7)]
    assert compiled(body, x=3, y=3)(X, Y) == pytest.approx(np.hstack(parts), abs=1e-5)


@pytest.mark.parametrize(
    ("body", "adds"),
    [
        (lambda x, y: [(x + y).ceil()], True),
        (lambda x, y: [(x + y) * x], False),
        (lambda x, y: [(x * y).ceil()], False),
        (lambda x, y: [(x + x).ceil()], False),
    ],
)
def test_a_graph_that_reads_only_the_sum_of_its_inputs_is_recognised(body, adds):
    assert adds_its_inputs(write_graph(body, x=3, y=3)) == adds
