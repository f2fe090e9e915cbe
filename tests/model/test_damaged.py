import contextlib
import io
import json
import os
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heurcache import HeurcacheError, ModelCache, ModelCorrupt
from heurcache.model import package as hcm
from heurcache.model.model import load_model
from heurcache.ranking.ranker import Ranker
from heurcache.ranking.verification import verify
from tests import toy

PACKAGE = toy.package()
INTACT = hcm.pack(PACKAGE)
FIRST, SCORE, TIME = toy.weights(0, len(toy.CANDIDATES))
PATH = Path("gfx942.hcm")


def members_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, content in members.items():
            if content is not None:
                archive.writestr(name, content)
    return buffer.getvalue()


def with_raw(name, content):
    """Replace a member, and leave its old checksum in the metadata."""
    return zipped(members_of(INTACT) | {name: content})


def with_member(name, content):
    """Replace a member and its checksum."""
    return hcm.pack(PACKAGE._replace(members={**PACKAGE.members, name: content}))


def with_metadata(**fields):
    return with_raw(hcm.METADATA, json.dumps(json.loads(members_of(INTACT)[hcm.METADATA]) | fields))


def with_graph(change):
    model = onnx.load_from_string(PACKAGE.members[hcm.INPUT_ENCODER])
    change(model.graph)
    return with_member(hcm.INPUT_ENCODER, model.SerializeToString())


def make_external(tensor):
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="weights.bin")


def external_constant(graph):
    tensor = graph.initializer.pop()
    make_external(tensor)
    graph.node.insert(0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))


def flipped(data, bit):
    changed = bytearray(data)
    changed[bit // 8] ^= 1 << bit % 8
    return bytes(changed)


DAMAGE = {
    "empty": (lambda: b"", "empty"),
    "truncated": (lambda: INTACT[:-30], "truncated"),
    "text": (lambda: b"hello\n" * 99, "not a zip"),
    "lfs": (lambda: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "bit flipped": (lambda: flipped(INTACT, 4 * len(INTACT)), "damaged"),
    "checksum": (lambda: with_raw(hcm.ENCODINGS, bytes(160)), "does not match its checksum"),
    "no member": (lambda: with_raw(hcm.CONFIG_ENCODER, None), "config_encoder.onnx is missing"),
    "no metadata": (lambda: with_raw(hcm.METADATA, None), "no metadata.json"),
    "stray member": (lambda: with_raw("../run.py", "pass"), "unknown member"),
    "many members": (lambda: zipped({f"{i}": b"" for i in range(999)}), "too many members"),
    "bzip2": (lambda: zipped(members_of(INTACT), zipfile.ZIP_BZIP2), "neither stored nor deflated"),
    "bad json": (lambda: with_raw(hcm.METADATA, "{"), "JSON cannot be read"),
    "deep json": (lambda: with_raw(hcm.METADATA, "[" * 10**6), "nested too deeply"),
    "deep options": (
        lambda: with_metadata(provenance={"a": json.loads("[" * 99 + "]" * 99)}),
        "nested too deeply",
    ),
    "newer": (lambda: with_metadata(format=3), "format version is 3.*Upgrade"),
    "another arch": (lambda: with_metadata(arch="gfx950"), "gfx950 solver model, not the gfx942"),
    "another solver": (lambda: with_metadata(solver="Other"), "gfx942 Other model"),
    "wrong type": (lambda: with_metadata(candidates=7), "candidates must be list"),
    "twice": (lambda: with_metadata(candidates=[{"name": "FwdA"}] * 5), "candidate twice"),
    "bad rule": (lambda: with_metadata(domain=[{"batch": {"mn": 1}}]), "domain: batch: 'mn'"),
    "recipe": (lambda: with_metadata(input={"recipe": "os.system"}), "needs the recipe"),
    "encoders' widths": (
        lambda: with_member(hcm.INPUT_ENCODER, toy.input_encoder(FIRST[:, :5])),
        "widths disagree: 5 for a problem, 8 for a candidate",
    ),
    "input width": (
        lambda: with_member(hcm.INPUT_ENCODER, toy.input_encoder(FIRST[:9])),
        "takes a width of 9, but is given 32",
    ),
    "stored width": (lambda: with_member(hcm.ENCODINGS, bytes(16)), "widths disagree"),
    "nan weights": (
        lambda: with_member(hcm.INPUT_ENCODER, toy.input_encoder(FIRST * np.nan)),
        "input_encoder.onnx.*NaN",
    ),
    "infinite weights": (
        lambda: with_member(hcm.CONFIG_ENCODER, toy.linear(SCORE, TIME * np.inf)),
        "config_encoder.onnx.*infinite",
    ),
    "nan encodings": (
        lambda: with_member(hcm.ENCODINGS, np.float32(SCORE * np.nan).tobytes()),
        "encodings.f32.*NaN",
    ),
    "not onnx": (lambda: with_member(hcm.INPUT_ENCODER, b"\x80\x04pickle"), "ONNX graph"),
    "external": (lambda: with_graph(lambda g: make_external(g.initializer[1])), "external data"),
    "external constant": (lambda: with_graph(external_constant), "external data"),
    "loop": (lambda: with_graph(lambda g: setattr(g.node[1], "op_type", "Loop")), "'Loop'"),
    "custom": (lambda: with_graph(lambda g: setattr(g.node[1], "domain", "mine")), "standard ONNX"),
    "dangling": (lambda: with_graph(lambda g: g.node.pop(0)), "cannot be loaded"),
}


def failure(folder):
    with pytest.raises(ModelCorrupt) as caught:
        ModelCache([folder]).rank("gfx942", toy.PROBLEM)
    assert str(folder / PATH) in str(caught.value)
    return caught


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named_with_its_file(tmp_path, capfd, kind):
    make, cause = DAMAGE[kind]
    (tmp_path / PATH).write_bytes(make())
    failure(tmp_path).match(cause)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (Path.mkdir, "a directory"),
        (os.mkfifo, "not a regular file"),
        (lambda path: path.symlink_to("gone"), "cannot be read: No such file"),
        (lambda path: path.symlink_to(path), "cannot be read: Too many levels"),
    ],
)
def test_a_path_that_is_not_a_regular_file_is_refused(tmp_path, make, cause):
    make(tmp_path / PATH)
    failure(tmp_path).match(cause)


def test_an_unreadable_file_is_named(tmp_path, monkeypatch):
    def refuse(*_):  # Permission bits do not stop root.
        raise PermissionError(13, "Permission denied")

    (tmp_path / PATH).write_bytes(INTACT)
    monkeypatch.setattr(hcm, "open", refuse, raising=False)
    failure(tmp_path).match("cannot be read: Permission denied")


@pytest.mark.parametrize("kind", ["inflates", "lies", "large"])
def test_an_oversized_file_is_refused_in_little_memory(tmp_path, kind):
    data = bytearray(zipped({hcm.ENCODINGS: bytes(hcm.MAX_BYTES + 1)}))
    if kind == "lies":
        size_at = data.rindex(b"PK\x01\x02") + 24
        data[size_at : size_at + 4] = (100).to_bytes(4, "little")
    (tmp_path / PATH).write_bytes(data)
    if kind == "large":
        os.truncate(tmp_path / PATH, 2**32)
    tracemalloc.start()
    try:
        failure(tmp_path).match("damaged" if kind == "lies" else "limit of 64 MiB")
        assert tracemalloc.get_traced_memory()[1] < 4 * 2**20
    finally:
        tracemalloc.stop()


def scores(data):
    return Ranker(load_model(PATH, data)).rank(toy.PROBLEM).scores


@settings(max_examples=400)
@given(st.lists(st.integers(-8 * len(INTACT), 8 * len(INTACT) - 1), min_size=1, max_size=3))
def test_flipped_bits_never_change_an_answer(bits):
    data = INTACT
    for bit in bits:
        data = flipped(data, bit)
    with contextlib.suppress(ModelCorrupt):
        assert scores(data) == scores(INTACT)


@given(st.integers(0, len(INTACT) - 1))
def test_every_truncation_is_refused(size):
    with pytest.raises(ModelCorrupt):
        load_model(PATH, INTACT[:size])


def use_fully(data):
    """Load and use a model. It may raise only our own errors, and its rankings must be sorted."""
    with contextlib.suppress(HeurcacheError):
        model = load_model(PATH, data)
        for candidates in (None, ["FwdA", "new"]):
            ranking = Ranker(model).rank(toy.PROBLEM, candidates)
            assert ranking.scores == sorted(ranking.scores, reverse=True)
            assert ranking.best == ranking.names[0]
            assert ranking.model in ranking.explain()
        verify(model)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "FwdA", "min"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["name", "batch", "min", "not"]), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=300)
@given(st.data())
def test_any_value_in_any_field_of_the_metadata_raises_only_our_errors(data):
    parent = document = json.loads(members_of(INTACT)[hcm.METADATA])
    while True:
        key = data.draw(
            st.sampled_from(list(parent) if type(parent) is dict else range(len(parent)))
        )
        if not (isinstance(parent[key], (dict, list)) and parent[key] and data.draw(st.booleans())):
            break
        parent = parent[key]
    parent[key] = data.draw(JSON)
    use_fully(with_raw(hcm.METADATA, json.dumps(document)))


@settings(max_examples=300)
@given(st.sampled_from([hcm.INPUT_ENCODER, hcm.CONFIG_ENCODER]), st.integers(-800, 1600))
def test_a_flipped_bit_in_a_graph_with_a_matching_checksum_raises_only_our_errors(member, bit):
    use_fully(with_member(member, flipped(PACKAGE.members[member], bit)))
