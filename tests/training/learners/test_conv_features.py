import numpy as np
import pytest

from heurcache import ConvProblem
from heurcache.families.conditions import all_hold
from heurcache.families.conv.convolution import ROW_FIELDS, conv_rows
from heurcache.families.conv.domain import close_domain, conv_domain
from heurcache.onnx_graph.builder import GraphBuilder, constants_of
from heurcache.onnx_graph.session import Session
from heurcache.training.learners.conv_features import (
    GEMM_TERMS,
    MIRRORED_TERMS,
    PLAIN_TERMS,
    ConvFeatures,
)


def conv(n=8, c=64, k=64, size=28, **options):
    return ConvProblem((n, c, size, size), (k, c, 3, 3), padding=1, **options)


ROWS = conv_rows([conv(n, c, 3 * c, s) for n in (1, 6, 64) for c in (3, 40, 256) for s in (7, 56)])


@pytest.fixture
def layer():
    random = np.random.default_rng(0)
    weight, bias = random.normal(size=(len(PLAIN_TERMS.features), 5)), random.normal(size=5)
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


def test_a_stored_first_layer_is_recovered_under_another_standardisation(layer):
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


def test_a_close_domain_keeps_layouts_and_groups_apart_and_needs_several_records():
    plain = [conv(n=n) for n in range(1, 9)]
    domain = close_domain([*plain, *[conv(n=1, layout="NHWC")] * 5, conv(dtype="fp16")])
    problems = conv(n=16), conv(n=17), conv(n=2, layout="NHWC"), conv(n=8, layout="NHWC")
    grouped = ConvProblem((8, 128, 28, 28), (128, 64, 3, 3), groups=2)
    inside = [
        any(all_hold(region, problem.facts()) for region in domain)
        for problem in (*problems, conv(dtype="fp16"), grouped)
    ]
    assert inside == [True, False, True, False, False, False]


def test_channels_seen_in_2d_count_in_3d():
    wide, narrow = (ConvProblem((8, 64, 4, 28, 28), (k, 64, 3, 3, 3)) for k in (64, 3))
    assert not any(all_hold(region, narrow.facts()) for region in conv_domain([wide, conv()]))
    assert any(all_hold(region, narrow.facts()) for region in conv_domain([wide, conv(k=3)]))


@pytest.mark.parametrize("terms", [MIRRORED_TERMS, GEMM_TERMS])
def test_the_graph_of_terms_with_products_matches_and_stays_finite(terms):
    graph = GraphBuilder()
    session = Session(graph.finish([terms.emit(graph, graph.input("row", len(ROW_FIELDS)))]), "t")
    largest = 2**31 - 1
    huge = ConvProblem((largest,) * 4, (3, largest, 1, 1), direction="backward_data")
    rows = np.vstack([ROWS, conv_rows([conv(c=24, direction="backward_data")])])
    np.testing.assert_allclose(session.run(rows)[0], terms(rows), atol=1e-4)
    assert np.isfinite(session.run(conv_rows([huge]))[0]).all()


def test_a_backward_problem_differs_from_the_mirrored_forward_one_only_in_its_flag():
    rows = conv_rows([conv(c=24, k=512), conv(c=512, k=24, direction="backward_data")])
    forward, backward = MIRRORED_TERMS(rows)
    assert np.count_nonzero(forward != backward) == 1
