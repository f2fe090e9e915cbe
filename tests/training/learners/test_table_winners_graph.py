"""The shortcuts in the graph of a model of winners give what the plain formulas give."""

import numpy as np
import onnx
import pytest

from heurcache.onnx_graph.reading import vet
from heurcache.onnx_graph.session import Session
from heurcache.training.terms import Linear, write_graph

pytest.importorskip("torch")

from heurcache.training.learners.table.winners import vote
from heurcache.training.learners.table.winners.classes import emit_marginals
from heurcache.training.learners.table.winners.distances import source_params
from heurcache.training.learners.table.winners.lookups import LookupGraphBuilder, Lookups

PARAMS, COORDINATES_A_PARAM = 4, 20
WIDTH = PARAMS * COORDINATES_A_PARAM


def made_up_voters(problem_count, class_count, winner_counts, has_dense_size=False):
    """Each param has 12 values, and determines 20 coordinates. The last class never wins."""
    random = np.random.default_rng(0)
    rows = random.integers(0, 12, (problem_count, PARAMS))
    patterns = random.integers(-8, 9, (PARAMS, 12, COORDINATES_A_PARAM))
    points = np.hstack([patterns[param, rows[:, param]] for param in range(PARAMS)]).astype("f4")
    counts = np.resize(winner_counts, problem_count)
    winners = [random.choice(class_count - 1, count, replace=False) for count in counts]
    sizes = random.uniform(1, 99, problem_count).astype("f4")
    return vote.Voters(
        scales=np.ones(WIDTH, "f4"),
        points=points,
        sources=source_params(rows.astype("f4"), points),
        problem_of=np.repeat(np.arange(problem_count), counts),
        class_of=np.concatenate(winners),
        class_count=class_count,
        dense_size=vote.DenseSize(0, sizes, 0.5) if has_dense_size else None,
    )


def graph_of(voters):
    return write_graph(lambda row: [vote.emit_vote(voters, row, row, Lookups(row))], row=WIDTH)


def plain_vote(voters, query):
    squares = np.square(voters.points - query, dtype=np.float64).sum(axis=1)
    weights = np.exp(-np.sqrt(squares / vote.GRID**2 + vote.SOFTENING))
    if voters.dense_size:
        size, (_, sizes, power) = max(query[0], 0), voters.dense_size
        weights /= (abs(size - sizes) / (size + sizes) + vote.MIN_GAP) ** power
    shares = weights / weights.sum() / np.bincount(voters.problem_of)
    return np.bincount(voters.class_of, shares[voters.problem_of], voters.class_count)


@pytest.mark.parametrize("has_dense_size", [False, True])
@pytest.mark.parametrize("winner_counts", [[1], [2, 11], [1, 1, 3]], ids=["sole", "tied", "mixed"])
@pytest.mark.parametrize("problem_count", [1, 30, 3000])
def test_it_equals_the_plain_formula(problem_count, winner_counts, has_dense_size):
    voters = made_up_voters(problem_count, 40, winner_counts, has_dense_size)
    queries = np.random.default_rng(1).integers(-9, 10, (4, WIDTH)).astype("f4")
    queries[0] = voters.points[0]
    [votes] = Session(graph_of(voters), "a vote").run(queries)
    expected = np.array([plain_vote(voters, query) for query in queries])
    assert votes == pytest.approx(expected, abs=1e-5)


def test_repeated_coordinates_are_stored_once():
    voters = made_up_voters(3000, 40, [1])
    constants = onnx.load_model_from_string(graph_of(voters)).graph.initializer
    assert sum(np.prod(constant.dims) for constant in constants) < voters.points.size / 10


@pytest.mark.parametrize("has_dense_size", [False, True])
def test_the_most_problems_and_ties_fit_the_bounds_of_the_format(has_dense_size):
    problem_count, class_count = 11_000, 1024
    further_winners = vote.max_pairs(problem_count, class_count, has_dense_size) - problem_count
    # Problems with just two winners cost the most for their number of pairs.
    winner_counts = 1 + np.bincount(np.arange(further_winners) % problem_count, None, problem_count)
    voters = made_up_voters(problem_count, class_count, winner_counts, has_dense_size)
    assert vet(graph_of(voters), [WIDTH])


@pytest.mark.parametrize("entries", [1, 3])
def test_a_large_sparse_product_is_written_as_lookups(entries):
    random = np.random.default_rng(0)
    matrix, bias = np.zeros((200, 300)), random.normal(size=300)
    for column in range(1, 300):
        matrix[random.integers(0, 200, entries), column] = random.normal(size=entries)
    graph = LookupGraphBuilder(200)
    model = graph.finish([Linear.of(graph.row, 200).dense(matrix, bias).name])
    assert len(model) < matrix.size
    rows = random.normal(size=(3, 200)).astype("f4")
    assert Session(model, "a product").run(rows)[0] == pytest.approx(rows @ matrix + bias, abs=1e-4)


@pytest.mark.parametrize("class_count", [20, 1000])
def test_marginals_are_the_plain_product(class_count):
    random = np.random.default_rng(0)
    tile_of, other_of = random.integers(0, 60, (2, class_count))
    flags = np.hstack([np.eye(60)[tile_of], np.eye(60)[other_of]]).astype("f4")
    graph = LookupGraphBuilder(class_count)
    model = graph.finish([emit_marginals(graph.row, flags, tile_of, graph.lookups).name])
    assert (b"CumSum" in model) == (class_count == 1000)
    rows = random.dirichlet(np.ones(class_count), 3).astype("f4")
    assert Session(model, "marginals").run(rows)[0] == pytest.approx(rows @ flags, abs=1e-5)
