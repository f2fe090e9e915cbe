import gzip
import json

import pytest

from heurcache import InvalidInput
from heurcache.workload import Workload, trace

torch = pytest.importorskip("torch")
from tests.workload.networks import UNet, profile, unet_counts  # noqa: E402

X = torch.ones(2, 3, 12, 12)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    net = UNet()
    return profile(lambda: net(X).sum().backward(), tmp_path_factory.mktemp("trace") / "run.json")


def test_a_real_run_is_what_the_module_predicts(recorded):
    found = Workload.read(recorded)
    assert found.counts == unet_counts(training=True)
    assert list(found.counts) == list(Workload.from_module(UNet(), X, training=True).counts)
    assert not found.notes


def test_a_call_counts_once_with_autocasts_type(tmp_path):
    net = UNet().to(memory_format=torch.channels_last)
    with torch.autocast("cpu"):
        path = profile(lambda: net(X), tmp_path / "run.json")
    assert Workload.read(path).counts == unet_counts(dtype="bf16", layout="NHWC")
    document = json.loads(path.read_text())
    for event in document["traceEvents"]:
        if event["name"] == "aten::convolution":  # On a GPU, autocast can come within this call.
            event["args"]["Input type"][0] = "float"
    path.write_text(json.dumps(document))
    assert Workload.read(path).counts == unet_counts(dtype="bf16", layout="NHWC")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_torchscript_run(tmp_path):
    net = torch.jit.trace(UNet().eval(), X, check_trace=False)
    with torch.jit.optimized_execution(False):
        assert Workload.read(profile(lambda: net(X), tmp_path / "t.json")).counts == unet_counts()


def test_other_spellings_read_alike_across_block_ends(recorded, tmp_path, monkeypatch):
    monkeypatch.setattr(trace, "MAX_EVENT_LENGTH", 3000)
    monkeypatch.setattr(trace, "_BLOCK_LENGTH", 701)
    events = json.loads(recorded.read_text())["traceEvents"]
    for content in [
        gzip.compress(recorded.read_bytes()),
        recorded.read_text().replace("\n", "\r\n").encode("utf-16"),
        json.dumps(events[::-1]).encode(),
    ]:
        (tmp_path / "run").write_bytes(content)
        assert Workload.read(tmp_path / "run") == Workload.read(recorded)


def test_a_trace_without_shapes_says_how_to_record_them(tmp_path):
    path = profile(lambda: UNet()(X), tmp_path / "run.json", record_shapes=False)
    with pytest.raises(InvalidInput, match=r"run.json.*lacks the shapes.*record_shapes=True"):
        Workload.read(path)


def test_a_cut_trace_is_refused(recorded, tmp_path):
    (tmp_path / "run.json").write_text(recorded.read_text()[:30_000])
    with pytest.raises(InvalidInput, match="cut short"):
        Workload.read(tmp_path / "run.json")


def test_notes_say_what_was_assumed_or_skipped(recorded, tmp_path):
    document = json.loads(recorded.read_text().replace("Input Strides", "Unknown"))
    document["traceEvents"].append({"name": "aten::miopen_convolution_relu", "ts": 0, "dur": 1})
    (tmp_path / "run.json").write_text(json.dumps(document))
    fused, strides = Workload.read(tmp_path / "run.json").notes
    assert fused.endswith("1 call of aten::miopen_convolution_relu passed over")
    assert "12 calls taken for channels-first" in strides
    (tmp_path / "run.json").write_text('{"traceEvents": [{"name": "aten::mm"}, 3]}')
    with pytest.raises(InvalidInput, match="no convolution in this trace"):
        Workload.read(tmp_path / "run.json")


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_calls_that_the_compiler_makes_are_not_counted(tmp_path, dynamic):
    torch.compiler.reset()
    net = torch.compile(torch.nn.Conv2d(3, 4, 3), backend="aot_eager", dynamic=dynamic)
    first, second = (
        Workload.read(profile(lambda: net(X).sum().backward(), tmp_path / name))
        for name in ("first.json", "second.json")
    )
    assert list(first.counts.values()) == [1, 1] and first == second
    assert "while compiling" in first.notes[0] and not second.notes


@pytest.mark.parametrize(
    ("name", "thread_offset", "notes"),
    [
        ("backward._backward_impl (dynamo_timed)", 1, 0),
        ("CUDAGraphNode.record (dynamo_timed)", 0, 0),
        ("hipGraphLaunch", 0, 1),
    ],
)
def test_real_calls_count_beside_a_compiler_or_a_graph(
    recorded, tmp_path, name, thread_offset, notes
):
    events = json.loads(recorded.read_text())["traceEvents"]
    call = next(event for event in events if event["name"] == "aten::convolution")
    events.append(call | {"name": name, "tid": call["tid"] + thread_offset, "dur": 10**9})
    (tmp_path / "run.json").write_text(json.dumps(events))
    found = Workload.read(tmp_path / "run.json")
    assert (found.counts, len(found.notes)) == (unet_counts(training=True), notes)
