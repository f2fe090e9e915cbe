import numpy as np
import onnx
import pytest
from onnx import parser
from onnx.reference import ReferenceEvaluator

from heurcache import ConvProblem, InvalidInput
from heurcache.workload import Workload

HEADER = '<ir_version: 9, opset_import: ["" : 18, "local" : 1, "com.microsoft" : 1]>'
PLAIN = "g (float[batch,4,height,9] x, float[6,4,3,3] w) => (float[] y) { y = Conv(x, w) }"


@pytest.fixture
def read(tmp_path):
    def run(text, **sizes):
        onnx.save(parser.parse_model(HEADER + text), tmp_path / "net.onnx")
        return Workload.read(tmp_path / "net.onnx", sizes=sizes)

    return run


def test_dynamic_sizes_are_given_by_name_or_as_a_shape(read):
    wanted = {ConvProblem((8, 4, 7, 9), (6, 4, 3, 3)): 1}
    assert read(PLAIN, batch=8, height=7).counts == wanted
    assert read(PLAIN, x=(8, 4, 7, 9)).counts == wanted
    for sizes, words in [
        ({"batch": 8}, "'x' is 8 x 4 x height x 9.*--size height=8"),
        ({"bacth": 8}, "no dynamic size or input is named 'bacth'.*'batch'"),
        ({"x": (8, 3, 7, 9)}, "is batch x 4 x height x 9, not"),
        ({"batch": 0}, "whole numbers from 1"),
        ({"batch": (1, 2)}, "is one number"),
        ({"batch": 1, "height": 2}, "output height would be below 1"),
    ]:
        with pytest.raises(InvalidInput, match=words):
            read(PLAIN, **sizes)


@pytest.mark.parametrize(
    ("operator", "attributes", "extra"),
    [
        ("Conv", "strides = [2, 1], pads = [1, 0, 1, 0], dilations = [1, 2]", 0),
        ("Conv", "strides = [2, 2], pads = [0, 0, 1, 1]", 0),
        ("Conv", 'strides = [2, 2], auto_pad = "SAME_UPPER"', 0),
        ("Conv", 'auto_pad = "VALID"', 0),
        ("ConvTranspose", "strides = [2, 2], pads = [1, 1, 1, 1], output_padding = [1, 0]", 0),
        ("ConvTranspose", 'strides = [2, 2], auto_pad = "SAME_LOWER"', 1),  # Cropped afterwards.
    ],
)
def test_padding_gives_the_output_that_onnx_computes(read, operator, attributes, extra):
    text = (
        "g (float[1,2,8,9] x, float[2,2,3,3] w) => (float[] y) "
        f"{{ y = {operator}<{attributes}>(x, w) }}"
    )
    (problem,) = read(text).counts
    feeds = {"x": np.ones((1, 2, 8, 9), "f"), "w": np.ones((2, 2, 3, 3), "f")}
    (y,) = ReferenceEvaluator(parser.parse_model(HEADER + text)).run(None, feeds)
    result = problem.output_shape if operator == "Conv" else problem.input_shape
    assert result == (1, 2, y.shape[2] + extra, y.shape[3] + extra)


def test_functions_branches_and_other_operators(read):
    found = read("""
        g (float16[1,4,8,8] x, float16[4,4,1,1] w, bool c, int8[1,1,3,3] q) => (float16[] y) {
            a = local.Twice(x, w)
            b = com.microsoft.FusedConv<activation = "Relu", strides = [2, 2]>(a, w)
            unused = ConvInteger(q, q)
            y = If(c) <then_branch = t () => (float16[] u) { u = Conv(b, w) },
                       else_branch = e () => (float16[] v) { v = Identity(b) }>
        }
        <domain: "local", opset_import: ["" : 18]>
        Twice (x, w) => (y) { t = Conv(x, w)  y = Conv(t, w) }
    """)
    assert list(found.counts.items()) == [
        (ConvProblem((1, 4, 8, 8), (4, 4, 1, 1), dtype="fp16"), 2),
        (ConvProblem((1, 4, 8, 8), (4, 4, 1, 1), 2, dtype="fp16"), 1),
        (ConvProblem((1, 4, 4, 4), (4, 4, 1, 1), dtype="fp16"), 1),
    ]
    assert "1 call of ConvInteger passed over" in found.notes[0]
    assert "1 call within 'If' counted once" in found.notes[1]


def test_functions_that_would_inline_to_too_many_nodes_are_refused(read):
    functions = "".join(
        f'<domain: "local", opset_import: ["" : 18, "local" : 1]> F{i} (x) => (y) '
        f"{{ t = local.F{i + 1}(x)  y = local.F{i + 1}(t) }}"
        for i in range(40)
    )
    with pytest.raises(InvalidInput, match="1,000,000 nodes"):
        read("g (float[1] x) => (float[1] y) { y = local.F0(x) }" + functions)


def test_a_shape_that_depends_on_data_and_a_cut_file_are_named(read, tmp_path):
    text = """g (float[1,4,8,8] x, int64[4] s, float[4,4,1,1] w) => (float[] y)
        { t = Reshape(x, s)  y = Conv(t, w) }"""
    with pytest.raises(InvalidInput, match="reaches 'y' cannot be worked out"):
        read(text)
    with pytest.raises(InvalidInput, match=r"reaches 'y' is lost at com\.microsoft\.QuickGelu"):
        read(text.replace("t = Reshape(x, s)", "u = com.microsoft.QuickGelu(x)  t = Relu(u)"))
    path = tmp_path / "net.onnx"
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(InvalidInput, match=r"net\.onnx: a damaged or cut ONNX file"):
        Workload.read(path)


@pytest.mark.filterwarnings("ignore")
def test_an_exported_network_gives_its_modules_workload_without_its_weights(tmp_path):
    torch = pytest.importorskip("torch")
    from tests.workload.networks import UNet

    class Resizing(UNet):
        def forward(self, x):
            x = torch.nn.functional.pad(x, (0, x.shape[3] % 2, 0, x.shape[2] % 2))
            x = torch.nn.functional.interpolate(x, size=(x.shape[2] * 2, x.shape[3] + 2))
            return super().forward(x)

    net, path = Resizing().eval(), tmp_path / "net.onnx"
    axes = {"x": {0: "batch", 2: "height", 3: "width"}}
    example = (torch.ones(1, 3, 4, 4),)
    torch.onnx.export(net, example, path, input_names=["x"], dynamic_axes=axes, dynamo=False)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights")
    (tmp_path / "weights").unlink()
    found = Workload.read(path, sizes={"batch": 5, "height": 9, "width": 14})
    assert found == Workload.from_module(net, torch.ones(5, 3, 9, 14))
    assert sum(found.counts.values()) == 6


@pytest.mark.parametrize("domain", ["", "com.microsoft."])
def test_a_convolution_in_qdq_form_is_not_read_as_fp32(read, domain):
    found = read(
        f"""g (float[1,4,9,9] x, int8[4,4,3,3] w, float[6,4,1,1] v, float s, int8 z) => (float[] y)
        {{
            quantised = {domain}QuantizeLinear(x, s, z)
            restored = {domain}DequantizeLinear(quantised, s, z)
            moved = Transpose <perm = [0, 1, 3, 2]> (restored)
            weights = {domain}DequantizeLinear(w, s, z)
            in_int8 = Conv(moved, weights)
            weights_only = Conv(in_int8, weights)
            y = Conv(restored, v)
        }}"""
    )
    floats = [ConvProblem((1, 4, 7, 7), (4, 4, 3, 3)), ConvProblem((1, 4, 9, 9), (6, 4, 1, 1))]
    assert found.counts == dict.fromkeys(floats, 1)
    assert "1 call passed over as quantised to int8" in found.notes[0]
