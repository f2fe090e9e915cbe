"""A head whose matrix is mostly zeros is computed from its other entries alone."""

import numpy as np
import onnx
import pytest

from heurcache.onnx_graph.builder import GraphBuilder
from heurcache.onnx_graph.head import with_head
from heurcache.onnx_graph.session import Session

WIDTH, CANDIDATES = 400, 500


def identity(opset):
    graph = GraphBuilder(opset)
    return graph.finish([graph.node("Identity", graph.input("row", WIDTH), output="encoding")])


def sparse_matrix(random):
    """Its columns have from 0 to 12 entries."""
    matrix = np.zeros((WIDTH, CANDIDATES), np.float32)
    for column in range(CANDIDATES):
        rows = random.choice(WIDTH, column % 13, replace=False)
        matrix[rows, column] = random.normal(size=len(rows))
    return matrix


@pytest.mark.parametrize(("opset", "dense_products"), [(17, 1), (13, 1), (11, 2)])
@pytest.mark.parametrize("row_count", [1, 5])
def test_it_gives_the_plain_product(opset, dense_products, row_count):
    random = np.random.default_rng(0)
    matrices = sparse_matrix(random), random.normal(size=(WIDTH, CANDIDATES)).astype(np.float32)
    model = with_head(identity(opset), [("encoding", matrix) for matrix in matrices])
    operators = [node.op_type for node in onnx.load_model_from_string(model).graph.node]
    assert operators.count("MatMul") == dense_products
    rows = random.normal(size=(row_count, WIDTH)).astype(np.float32)
    _, values = Session(model, "a head").run(rows)
    assert values == pytest.approx(rows @ np.hstack(matrices), abs=1e-3)


def test_an_encoding_that_is_not_finite_still_runs():
    model = with_head(identity(17), [("encoding", sparse_matrix(np.random.default_rng(0)))])
    _, values = Session(model, "a head").run(np.full((1, WIDTH), np.nan, np.float32))
    assert np.isnan(values).all()


def test_a_matrix_with_too_many_entries_is_multiplied_densely():
    matrix = np.tile(sparse_matrix(np.random.default_rng(0)), 12)  # About 36,000 entries.
    graph = onnx.load_model_from_string(with_head(identity(17), [("encoding", matrix)])).graph
    assert [node.op_type for node in graph.node] == ["Identity", "MatMul"]
