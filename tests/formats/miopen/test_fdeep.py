import math

import numpy as np
import pytest

from heurcache import ModelCorrupt
from heurcache.formats.miopen.documents import blame
from heurcache.formats.miopen.fdeep import translate
from heurcache.onnx_graph.session import Session
from tests.formats.miopen import sets

X = np.float32([[-2, -0.5, 0.5, 3], [1, 2, 4, -8]])
A, B, C, D = np.float32([[1, 2, 3, 4], [0.5, 0, -1, 2], [2, 1, 0, -1], [4, 3, 2, 1]])
SQUARE = np.arange(16).reshape(4, 4) / 10


def run(document, rows=X):
    with blame("file"):
        return Session(translate(document).graph, "test").run(rows)[0]


@pytest.mark.parametrize("keras", [2, 3])
def test_a_residual_network_matches_numpy(keras):
    document, forward = sets.tower(4, 300, 0, keras)
    document["architecture"]["config"]["layers"].reverse()
    np.testing.assert_allclose(run(document), [forward(row) for row in X], atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "config", "arrays", "expected"),
    [
        ("Dense", {"units": 4, "use_bias": False}, {"weights": SQUARE}, X @ SQUARE),
        (
            "Dense",
            {"units": 4, "activation": "tanh"},
            {"weights": SQUARE, "bias": A},
            np.tanh(X @ SQUARE + A),
        ),
        ("Dropout", {"rate": 0.5}, {}, X),
        (
            "ReLU",
            {"max_value": 2.5, "negative_slope": 0.1, "threshold": 1},
            {},
            [[-0.3, -0.15, -0.05, 2.5], [0, 2, 2.5, -0.9]],
        ),
        ("Activation", {"activation": "sigmoid"}, {}, 1 / (1 + np.exp(-X))),
        ("Activation", {"activation": "swish"}, {}, X / (1 + np.exp(-X))),
        ("Activation", {"activation": "elu"}, {}, np.where(X > 0, X, np.expm1(X))),
        ("Activation", {"activation": "softmax"}, {}, np.exp(X) / np.exp(X).sum(1)[:, None]),
        (
            "Activation",
            {"activation": "gelu"},
            {},
            X * (1 + np.vectorize(math.erf)(X / 2**0.5)) / 2,
        ),
        (
            "BatchNormalization",
            {"axis": [1], "epsilon": 0.1},
            {"gamma": A, "beta": B, "moving_mean": C, "moving_variance": D},
            A * (X - C) / np.sqrt(D + 0.1) + B,
        ),
        (
            "BatchNormalization",
            {"axis": -1, "epsilon": 0.1, "scale": False, "center": False},
            {"moving_mean": C, "moving_variance": D},
            (X - C) / np.sqrt(D + 0.1),
        ),
        (
            "LayerNormalization",
            {"axis": [-1], "epsilon": 0.1},
            {"gamma": A, "beta": B},
            A * (X - X.mean(1)[:, None]) / np.sqrt(X.var(1)[:, None] + 0.1) + B,
        ),
    ],
)
def test_each_layer_matches_numpy(kind, config, arrays, expected):
    document = sets.network([("only", kind, config, ["x"])], {"only": arrays}, 4)
    np.testing.assert_allclose(run(document), expected, atol=1e-5)


@pytest.mark.parametrize("keras", [2, 3])
def test_a_shared_layer_with_plain_numbers_for_weights(keras):
    dense = ("twice", "Dense", {"units": 4, "use_bias": False})
    joined = ("join", "Concatenate", {"axis": -1}, [("twice", 1), "x"])
    document = sets.network([(*dense, ["x"]), (*dense, ["twice"]), joined], {}, 4, keras=keras)
    document["trainable_params"] = {"twice": {"weights": SQUARE.ravel().tolist()}}
    np.testing.assert_allclose(run(document), np.hstack([X @ SQUARE @ SQUARE, X]), atol=1e-4)


@pytest.mark.parametrize(
    ("layers", "arrays", "named"),
    [
        ([("a", "Conv1D", {}, ["x"])], {}, "'a' is a 'Conv1D', which is not supported"),
        ([("a", "Activation", {"activation": "mish"}, ["x"])], {}, "layer 'a'.* 'mish'"),
        ([("a", "Dense", {"units": 4}, ["x"])], {"weights": SQUARE}, "layer 'a': it lacks 'bias'"),
        ([("a", "Dense", {"units": 3}, ["x"])], {"weights": SQUARE}, "16 weights values"),
        ([("a", "Dense", {"units": 1}, ["x"])], {"weights": A * np.nan}, "NaN"),
        ([("a", "Concatenate", {"axis": 0}, ["x", "x"])], {}, "axis"),
        ([("a", "ReLU", {}, ["gone"])], {}, "'gone'"),
        ([("a", "ReLU", {}, ["b"]), ("b", "ReLU", {}, ["a"])], {}, "cycle"),
        ([("a", "ReLU", {}, ["x"])] * 600, {}, "more than 512 layers"),
        ([("a", "Concatenate", {}, ["x"] * 5000)], {}, "width must be"),
    ],
)
def test_what_cannot_be_translated_is_named(layers, arrays, named):
    with pytest.raises(ModelCorrupt, match=named):
        run(sets.network(layers, {"a": arrays}, 4))


def test_weights_that_fail_the_embedded_test_are_refused():
    document, _ = sets.tower(4, 3, 0)
    document["trainable_params"]["last"] = sets.tower(4, 3, 1)[0]["trainable_params"]["last"]
    with pytest.raises(ModelCorrupt, match="fails its test vector 1"):
        run(document)
