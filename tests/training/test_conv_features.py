import numpy as np
import pytest

from heurcache import ConvProblem
from heurcache.conditions import all_hold
from heurcache.conv.problem import ROW_FIELDS
from heurcache.model.onnx_graph import GraphBuilder, constants_of
from heurcache.model.recipes.conv import conv_rows
from heurcache.model.session import Session
from heurcache.training.conv_features import WIDTH, ConvFeatures
from heurcache.training.domain import conv_domain


def conv(n=8, c=64, k=64, size=28, **options):
    return ConvProblem((n, c, size, size), (k, c, 3, 3), padding=1, **options)


ROWS = conv_rows([conv(n, c, 3 * c, s) for n in (1, 6, 64) for c in (3, 40, 256) for s in (7, 56)])


@pytest.fixture
def layer():
    random = np.random.default_rng(0)
    weight, bias = random.normal(size=(WIDTH, 5)), random.normal(size=5)
    features, graph = ConvFeatures.fit(ROWS), GraphBuilder()
    output = features.emit(graph, graph.input("row", len(ROW_FIELDS)), weight, bias)
    return features, weight, bias, graph.finish([output])


def test_the_graph_computes_what_training_saw(layer):
    features, weight, bias, graph = layer
    served = Session(graph, "test").run(ROWS)[0]
    np.testing.assert_allclose(served, features(ROWS) @ weight + bias, atol=2e-3)


def test_the_graph_is_finite_at_the_extremes(layer):
    rows = np.float32([[size] * len(ROW_FIELDS) for size in (0, 1, 2**24 + 2, 2**31 - 1)])
    assert np.isfinite(Session(layer[-1], "test").run(rows)[0]).all()


def test_a_folded_layer_unfolds_under_other_statistics(layer):
    features, weight, bias, graph = layer
    other, stored = ConvFeatures.fit(ROWS[:5]), constants_of(graph)
    new_weight, new_bias = other.unfold(stored["first.weight"], stored["first.bias"])
    np.testing.assert_allclose(
        other(ROWS) @ new_weight + new_bias, features(ROWS) @ weight + bias, atol=2e-3
    )


def test_divisibility_stands_out_even_for_large_sizes():
    a, b, c = ConvFeatures.fit(ROWS)(conv_rows([conv(c=c) for c in (4096, 4095, 4093)]))
    assert np.abs(a - b).max() > 10 * np.abs(b - c).max()


@pytest.mark.parametrize(
    ("problem", "inside"),
    [
        (conv(n=32, c=200), True),
        (conv(dtype="fp16", direction="backward_data"), True),
        (conv(direction="backward_data"), False),
        (conv(dtype="bf16"), False),
        (conv(layout="NHWC"), False),
        (conv(tf32=True), False),
        (conv(n=33), False),
        (conv(size=6), False),
        (ConvProblem((8, 64, 4, 28, 28), (64, 64, 3, 3, 3)), False),
    ],
)
def test_the_domain_is_the_forms_seen_with_a_margin_on_sizes(problem, inside):
    domain = conv_domain([conv(), conv(dtype="fp16", direction="backward_data")])
    assert any(all_hold(region, problem.facts()) for region in domain) == inside
