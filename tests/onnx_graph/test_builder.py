import numpy as np
import onnx
import pytest

from heurcache.onnx_graph import schema
from heurcache.onnx_graph.builder import GraphBuilder, opset_of, single_operator_graph
from heurcache.onnx_graph.head import with_head
from heurcache.onnx_graph.session import Session

ROWS = np.arange(6, dtype=np.float32).reshape(3, 2)


def doubling_graph(opset=17):
    graph = GraphBuilder(opset)
    return graph.finish([graph.node("Mul", graph.input("x", 2), 2, output="doubled")])


def test_a_graph_of_an_older_opset_can_be_inlined_twice():
    part = doubling_graph(opset=13)
    graph = GraphBuilder()
    (doubled,) = graph.inline(part, graph.input("x", 2))
    result = graph.finish(graph.inline(part, doubled), width=2, properties={"arch": "gfx942"})
    onnx.checker.check_model(result)
    assert (opset_of(part), opset_of(result)) == (13, 17)
    assert onnx.load_from_string(result).metadata_props[0].value == "gfx942"
    assert Session(result, "test").run(ROWS)[0].tolist() == (4 * ROWS).tolist()


def test_a_single_operator_takes_tensors_of_any_shape():
    session = Session(single_operator_graph("Concat", ["a", "b"], "out", axis=-1), "test")
    for shape in ((2, 3), (2, 3, 4)):
        tensor = np.ones(shape, np.float32)
        assert session.run(tensor, tensor)[0].shape == (*shape[:-1], 2 * shape[-1])


def test_a_head_gives_its_products_side_by_side():
    first, second = np.ones((2, 1), np.float32), np.eye(2, dtype=np.float32)
    graph = with_head(doubling_graph(), [("doubled", first), ("x", second)])
    doubled, head = Session(graph, "test").run(ROWS)
    assert head.tolist() == np.hstack([doubled @ first, ROWS]).tolist()


@pytest.mark.parametrize(
    ("numbers", "message"),
    [
        (schema.ModelField, onnx.ModelProto),
        (schema.OpsetField, onnx.OperatorSetIdProto),
        (schema.GraphField, onnx.GraphProto),
        (schema.NodeField, onnx.NodeProto),
        (schema.AttributeField, onnx.AttributeProto),
        (schema.TensorField, onnx.TensorProto),
        (schema.ValueInfoField, onnx.ValueInfoProto),
        (schema.TypeField, onnx.TypeProto),
        (schema.TensorTypeField, onnx.TypeProto.Tensor),
        (schema.DimensionField, onnx.TensorShapeProto.Dimension),
    ],
)
def test_our_field_numbers_are_those_of_onnx(numbers, message):
    short_names = {"FLOAT": "f", "INT": "i", "STRING": "s", "TENSOR": "t", "GRAPH": "g"}
    renamed = short_names if message is onnx.AttributeProto else {}
    for name in filter(str.isupper, vars(numbers)):
        field = message.DESCRIPTOR.fields_by_name[renamed.get(name, name.lower())]
        assert getattr(numbers, name) == field.number
