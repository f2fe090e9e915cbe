"""Small models with seeded weights, for tests that need a model but not a good one."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from heurcache import ConvProblem
from heurcache.families.conv.convolution import ROW_FIELDS
from heurcache.model.build import assemble
from heurcache.model.metadata import KnownCandidate, Metadata, RecipeSpec
from heurcache.model.recipes.plain import CONV_SIDE
from heurcache.ranking.verification import save, with_checks

HANG_S = 30  # A timeout whose only purpose is to turn a hang into a failure.
PROBLEM = ConvProblem((128, 64, 56, 56), (64, 64, 3, 3), padding=1, dtype="fp16")
CANDIDATES = (
    KnownCandidate("FwdA", {"direction": "forward"}),
    KnownCandidate("FwdB", {"direction": "forward"}, {"dtype": ["fp16", "fp32"]}),
    KnownCandidate("Fwd1x1", {"direction": "forward", "filter_1x1": True}),
    KnownCandidate("Bwd", {"direction": "backward_data"}),
    KnownCandidate(
        "Wino", {"direction": ["forward", "backward_data"]}, {"dtype": ["fp16", "fp32"]}
    ),
)
WIDTH = 8


def graph(nodes, inputs, outputs, weights):
    """Serialise a graph. `nodes` are (operator, inputs, output); `inputs` maps names to widths."""

    def matrix(name, width):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", width])

    body = helper.make_graph(
        [helper.make_node(operator, sources, [result]) for operator, sources, result in nodes],
        "toy",
        [matrix(name, width) for name, width in inputs.items()],
        [matrix(name, None) for name in outputs],
        [numpy_helper.from_array(np.float32(value), name) for name, value in weights.items()],
    )
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(body, opset_imports=opsets, ir_version=8).SerializeToString()


def input_encoder(weights):
    """Return a graph that computes tanh(log(1 + row) @ weights)."""
    nodes = [
        ("Add", ["row", "one"], "shifted"),
        ("Log", ["shifted"], "logs"),
        ("MatMul", ["logs", "weights"], "sums"),
        ("Tanh", ["sums"], "encoding"),
    ]
    return graph(nodes, {"row": len(weights)}, ["encoding"], {"one": 1, "weights": weights})


def linear(*matrices):
    """Return a graph with one output, row @ matrix, for each matrix."""
    weights = {f"matrix{i}": matrix for i, matrix in enumerate(matrices)}
    nodes = [("MatMul", ["row", name], f"{name}_out") for name in weights]
    return graph(nodes, {"row": len(matrices[0])}, [node[2] for node in nodes], weights)


def weights(seed, count):
    """Return the weights of `package`: of its input encoder, its scores and its times."""
    random = np.random.default_rng(seed)
    return random.normal(0, 0.1, (len(ROW_FIELDS), WIDTH)), *random.normal(0, 1, (2, count, WIDTH))


def package(arch="gfx942", solver=None, *, seed=0, candidates=CANDIDATES, times=True, **fields):
    """Return a model of convolutions. Another seed gives other scores, and the same file size."""
    first, score, time = weights(seed, len(candidates))
    config = RecipeSpec("one-hot-1", [known.name for known in candidates])
    metadata = Metadata(arch, solver, CONV_SIDE, config, candidates, **fields)
    towers = input_encoder(first), linear(score, time) if times else linear(score)
    return with_checks(assemble(metadata, *towers), [PROBLEM])


def write(folder, *arguments, **options):
    """Save `package(...)` into `folder`, atomically, and return its path."""
    return save(package(*arguments, **options), folder)
