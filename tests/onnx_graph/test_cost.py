"""The bound on a graph's cost. The shapes that it rests on are compared with onnxruntime's."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from heurcache import ModelCache, ModelCorrupt
from heurcache.model import package as hcm
from heurcache.onnx_graph.builder import GraphBuilder
from heurcache.onnx_graph.reading import vet
from heurcache.onnx_graph.session import Session
from heurcache.onnx_graph.shape_rules import RULES
from heurcache.onnx_graph.shapes import ROWS_AT_ONCE, evaluate_length
from tests import toy

WIDTH = 6
END = 2**63 - 1


def build(*steps, opset=17, width=WIDTH):
    """Serialise a graph with one node for each step.

    A step is (operator, *inputs), and may end with a dict of attributes. The graph's input is
    called "x", and the result of step i is called str(i). The pseudo-attribute "others" gives a
    node that many further outputs, before its result.
    """
    nodes, constants = [], []
    for index, (operator, *inputs) in enumerate(steps):
        options = dict(inputs.pop()) if isinstance(inputs[-1], dict) else {}
        outputs = [f"{index}/{i}" for i in range(options.pop("others", 0))] + [str(index)]
        for position, operand in enumerate(inputs):
            if not isinstance(operand, str):
                name = f"c{len(constants)}"
                constants.append(numpy_helper.from_array(np.asarray(operand), name))
                inputs[position] = name
        nodes.append(helper.make_node(operator, inputs, outputs, **options))
    given = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", width])
    results = [helper.make_empty_tensor_value_info(nodes[-1].output[-1])]
    graph = helper.make_graph(nodes, "test", [given], results, constants)
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def ones(*shape):
    return np.ones(shape, np.float32)


CUBE = ("Reshape", "x", [0, 2, -1])
ROW_COUNT = [("Shape", "x"), ("Gather", "0", 0), ("Unsqueeze", "1", [0])]
VALID = {
    "broadcast": [("Unsqueeze", "x", [-1, 1]), ("Sum", "0", ones(5), ones(4, 1, 1))],
    "where": [("Less", "x", ones(1)), ("Where", "0", ones(2, 1, 1), "x")],
    "prelu": [("Unsqueeze", "x", [2]), ("PRelu", "0", ones(1))],
    "rows by rows": [("Gemm", "x", "x", {"transB": 1})],
    "gemm": [("Gemm", "x", "x", {"transA": 1})],
    "matmul": [CUBE, ("MatMul", ones(4, 1, 5, 2), "0")],
    "vectors": [CUBE, ("MatMul", "0", ones(3))],
    "einsum": [CUBE, ("Einsum", "0", ones(3, 5), {"equation": "...j, jk -> k..."})],
    "implicit einsum": [CUBE, ("Einsum", "0", ones(3, 5), {"equation": "zyj,ja"})],
    "reduce": [CUBE, ("ReduceMax", "0", {"axes": [-2], "keepdims": 0})],
    "reduce all": [("ReduceSum", "x")],
    "reduce none": [("ReduceSum", "x", np.zeros(0, int), {"noop_with_empty_axes": 1})],
    "argmax": [("ArgMax", "x", {"axis": 1})],
    "gather": [CUBE, ("Gather", "0", [[0, 1, 1]] * 4, {"axis": 1})],
    "gather elements": [("GatherElements", "x", [[0] * 9], {"axis": 1})],
    "concat": [("Concat", "x", ones(2, 6), "x", {"axis": -2})],
    "slice": [("Slice", "x", [0, -1], [END, -END], [0, 1], [1, -2])],
    "split": [("Split", "x", [1, 5], {"axis": 1, "others": 1})],
    "even split": [("Split", "x", {"axis": 1, "others": 2})],
    "flatten": [CUBE, ("Flatten", "0", {"axis": -1})],
    "transpose": [CUBE, ("Transpose", "0", {"perm": [2, 0, 1]}), ("Transpose", "1")],
    "squeeze": [("Unsqueeze", "x", [0, 2]), ("Squeeze", "0", [-2])],
    "view": [*ROW_COUNT, ("Concat", "2", [3, -1], {"axis": 0}), ("Reshape", "x", "3")],
    "chunk": [("Shape", "x", {"start": 1}), ("Div", "0", [2]), ("Slice", "x", [0], "1", [1])],
    "heads": [
        *ROW_COUNT,
        ("Mul", "2", [3]),
        ("Concat", "3", [2], {"axis": 0}),
        ("Reshape", "x", "4"),
    ],
    "an axis from the back": [("Mod", [-1], [2]), ("Add", "0", [1]), ("Unsqueeze", "x", "1")],
    "constant": [("Constant", {"value_ints": [-1, 3]}), ("Reshape", "x", "0")],
    "tensor": [
        ("Constant", {"value": helper.make_tensor("", onnx.TensorProto.INT64, [2], [-1, 2])}),
        ("Reshape", "x", "0"),
    ],
    "opset 9": [("Slice", "x", {"starts": [1], "ends": [4], "axes": [1]})],
}


@pytest.mark.parametrize("kind", VALID)
def test_the_inferred_shape_matches_onnxruntime(monkeypatch, kind):
    model = build(*VALID[kind], opset=9 if kind == "opset 9" else 17)
    operator = VALID[kind][-1][0].encode()
    rule = RULES[operator]
    results = []

    def recording_rule(step):
        results.append(rule(step))
        return results[-1]

    monkeypatch.setitem(RULES, operator, recording_rule)
    vet(model, [WIDTH])
    inferred = results[-1][-1].shape
    for rows in (1, 7):
        expected = Session(model, kind).run(ones(rows, WIDTH))[0].shape
        assert tuple(evaluate_length(length, rows) for length in inferred) == expected


def doubling(operator, **options):
    return [("Identity", "x"), *((operator, str(i), str(i), options) for i in range(40))]


TALL, FLAT = ones(2000, 1, 1), ones(2000, 1, 1, 1)
SQUARE = ("Add", ones(2000, 1), ones(2000))
COSTLY = {
    "broadcast": ([("Add", "x", TALL), ("Add", "0", FLAT)], "too costly: by its Add node"),
    "folded at load": ([SQUARE, ("Mul", "0", TALL)], "too costly: by its Mul"),
    "concat": (doubling("Concat", axis=1), "too costly"),
    "gather": ([SQUARE, ("Gather", "0", np.zeros(2**16, int))], "too costly: by its Gather"),
    "products": ([SQUARE, ("MatMul", "0", "0")], "8,0.* multiply-adds for"),
    "einsum": ([("Einsum", *[ones(999)] * 4, {"equation": "a,b,c,d->"})], "too costly"),
    "many reads": ([SQUARE, *[("ReduceLogSumExp", "0")] * 999], "multiply-adds for"),
    "many operands": ([SQUARE, ("Sum", *["0"] * 999)], "multiply-adds for"),
    "rows to a power": (
        [
            ("Reshape", "x", [-1, 1, 1]),
            ("Reshape", "x", [-1, 1]),
            ("Reshape", "x", [-1]),
            ("Sum", "0", "1", "2"),
        ],
        "too costly",
    ),
    "from nothing": ([("Reshape", ones(0), [0, 2**40], {"allowzero": 1})], "too costly"),
    "sizes from data": (
        [("Cast", "x", {"to": 7}), ("Gather", "0", 0), ("Reshape", "x", "1")],
        "computes its shape",
    ),
    "only for few rows": ([("Slice", "x", [-9], [5], [0])], "slices by rows"),
    "a stray label": ([("Einsum", "x", {"equation": "ab->c"})], "do not fit"),
    "text": ([("Cast", "x", {"to": onnx.TensorProto.STRING})], "holds text"),
    "wide": ([("Gather", "x", np.zeros(2**15, int), {"axis": 1})], "16,384 wide"),
}


@pytest.mark.parametrize("kind", COSTLY)
def test_a_small_graph_with_a_large_or_unbounded_cost_is_refused(kind):
    steps, cause = COSTLY[kind]
    with pytest.raises(ModelCorrupt, match=cause):
        vet(build(*steps), [WIDTH])


@pytest.mark.parametrize("member", [hcm.INPUT_ENCODER, hcm.CONFIG_ENCODER, hcm.SCORER])
def test_each_graph_of_a_model_is_bounded_even_if_it_states_no_width(tmp_path, member):
    builder = GraphBuilder()
    names = ["a", "b"] if member == hcm.SCORER else ["a"]
    inputs = [builder.input(name, None) for name in names]
    large = builder.node("Add", inputs[0], ones(2**16, 1, 1))
    costly = builder.finish([builder.node("ReduceMax", large, axes=[0], keepdims=0)])
    package = toy.package()
    package = package._replace(members={**package.members, member: costly})
    (tmp_path / "gfx942.hcm").write_bytes(hcm.pack(package))
    with pytest.raises(ModelCorrupt, match=f"{member}: it is too costly"):
        ModelCache([tmp_path]).get_model("gfx942")


def test_no_run_has_more_rows_than_the_bound_assumes():
    counts = build(("Sign", "x"), ("CumSum", "0", 0))
    (result,) = Session(counts, "test").run(ones(2 * ROWS_AT_ONCE + 1, WIDTH))
    assert len(result) == 2 * ROWS_AT_ONCE + 1 and result.max() == ROWS_AT_ONCE
