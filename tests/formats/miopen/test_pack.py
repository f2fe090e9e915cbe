import json
import zipfile

import numpy as np
import pytest

from heurcache import ModelCache
from heurcache.families.conv.convolution import ROW_FIELDS
from tests import toy
from tests.formats.miopen import sets
from tests.formats.miopen.sets import FWD

OWN = {"arch": "sm_90", "solver": "mm", "input_params": ["m", "n"], "config_params": ["a", "b"]}


def file_names(folder):
    return sorted(path.name for path in folder.iterdir())


def write_own(folder, metadata, widths=(2, 2)):
    """Write a user's own files. The score is input[0] * config[0] + 10 * input[1] * config[1]."""
    paths = [folder / name for name in ("input.onnx", "config.onnx", "about.json")]
    paths[0].write_bytes(toy.linear(np.eye(widths[0], 2) * [1, 10]))
    paths[1].write_bytes(toy.linear(np.eye(widths[1], 2)))
    paths[2].write_text(json.dumps(metadata), "utf-8-sig")
    return paths


def test_packed_sets_answer_as_the_loose_ones_and_are_reproducible(cli, tmp_path):
    loose, first, second = tmp_path / "loose", tmp_path / "first", tmp_path / "second"
    sets.write_tunanet(loose)
    sets.write_two_tower(loose, engineered=True)
    assert cli("pack", *loose.iterdir(), "-o", second)[0] == 0
    (loose / "gfx90a_Old_encoder.ktn.model").touch()
    status, _, warning = cli("pack", loose, "-o", first)
    assert (status, "gfx90a_Old_encoder.ktn.model" in warning) == (0, True)
    assert file_names(first) == [f"gfx942.{FWD}.hcm", "gfx942.hcm"]
    assert all(path.read_bytes() == (second / path.name).read_bytes() for path in first.iterdir())
    for arguments in ((None, None), (FWD, ["Plain<64, 32, Default>", "Unnamed<16>"])):
        old, new = (ModelCache([f]).rank("MI308X", toy.PROBLEM, *arguments) for f in (loose, first))
        assert (new.names, new.scores, new.caveats) == (old.names, old.scores, old.caveats)


def test_the_arch_option_chooses_a_set_and_its_compute_units(cli, tmp_path):
    for arch in ("gfx942", "gfx950"):
        sets.write_tunanet(tmp_path, arch)
    status, _, error = cli("pack", tmp_path, "-o", tmp_path / "one.hcm")
    assert (status, "2 models" in error) == (2, True)
    assert cli("pack", tmp_path, "--arch", "gfx908", "-o", tmp_path / "out")[0] == 2
    assert cli("pack", tmp_path, "--arch", "gfx942@80", "-o", tmp_path / "out")[0] == 0
    assert file_names(tmp_path / "out") == ["gfx942@80.hcm"]
    status, _, note = cli("pack", tmp_path, "--arch", "MI355X", "-o", tmp_path / "one.hcm")
    assert (status, "gfx950.hcm" in note, (tmp_path / "one.hcm").is_file()) == (0, True, True)


def test_nothing_is_replaced_unless_every_set_passes(cli, tmp_path):
    loose, out = tmp_path / "loose", tmp_path / "out"
    sets.write_tunanet(loose, "gfx942")
    sets.write_tunanet(loose, "gfx950", num_outputs=3)
    before = toy.write(out).read_bytes()
    status, _, error = cli("pack", loose, "-o", out)
    assert (status, "gfx950_metadata.tn.model" in error) == (2, True)
    assert (file_names(out), (out / "gfx942.hcm").read_bytes()) == (["gfx942.hcm"], before)


@pytest.mark.parametrize("given", ["files", "sorted", "folder"])
def test_a_users_encoders_of_named_fields_are_packed(cli, tmp_path, given):
    paths = write_own(tmp_path, OWN)
    paths = {"files": paths, "sorted": sorted(paths), "folder": [tmp_path]}[given]
    assert cli("pack", *paths, "-o", tmp_path)[0] == 0
    passed = [{"a": 1, "b": 0}, {"a": 0, "b": 1}]
    assert ModelCache([tmp_path]).rank("H100", {"m": 2, "n": 3}, "mm", passed).scores == [30, 2]
    assert "1 test vectors" in cli("verify", tmp_path / "sm90.mm.hcm")[1]


def test_a_users_encoders_of_convolutions_and_names_are_packed(cli, tmp_path):
    candidates = ["A", {"name": "B", "requires": {"direction": "forward"}}]
    write_own(tmp_path, {"input": "conv-1", "candidates": candidates, "x": 1}, (len(ROW_FIELDS), 2))
    status, _, warning = cli("pack", tmp_path, "--arch", "MI300X", "-o", tmp_path)
    assert (status, "unknown fields ['x']" in warning) == (0, True)
    cache = ModelCache([tmp_path])
    ranking = cache.rank("gfx942", toy.PROBLEM)
    assert (ranking.names, ranking.scores) == (["B", "A"], [640, 128])
    assert cache.rank("gfx942", "conv -F 2").names == ["A"]
    assert not cache.rank("MI308X", toy.PROBLEM).in_domain


def test_a_users_encoders_with_miopens_metadata_are_packed(cli, tmp_path):
    write_own(tmp_path, sets.two_tower_metadata(), (20, 8))
    assert cli("pack", tmp_path, "-o", tmp_path)[0] == 0
    ranking = ModelCache([tmp_path]).rank("gfx942", toy.PROBLEM, FWD, ["Plain<2, 1, Default>"])
    assert ranking.scores == [56 * 10 * 2]


def test_an_unzipped_model_packs_into_the_same_file(cli, tmp_path):
    original = toy.write(tmp_path, compute_units=80)
    with zipfile.ZipFile(original) as archive:
        archive.extractall(tmp_path / "parts")
    status, _, error = cli("pack", tmp_path / "parts", "-o", tmp_path / "out")
    assert (status, error) == (0, "")
    assert (tmp_path / "out" / original.name).read_bytes() == original.read_bytes()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"arch": None}, "--arch"),
        ({"arch": "../up"}, "is not a name"),
        ({"solver": "a/b"}, "not a solver's name"),
        ({"input_params": None}, "input_params"),
        ({"config_params": None}, "config_params"),
        ({"input_params": ["m"]}, "input.onnx a width of 1"),
        ({"candidates": [{"a": 1}]}, "no value for b"),
        ({"candidates": "A"}, "must be a list"),
        ({"domain": [{"m": {"above": 1}}]}, "'above'"),
        ({"checks": [{"problem": {"m": 1, "n": 1}, "encoding": [1, 1]}]}, "test vector 1"),
    ],
)
def test_bad_metadata_is_one_error_and_no_file(cli, tmp_path, changes, named):
    status, _, error = cli("pack", *write_own(tmp_path, OWN | changes), "-o", tmp_path / "out")
    assert (status, error.count("\n")) == (2, 1)
    assert named in error
    assert not (tmp_path / "out").exists()


def test_bad_paths_are_named(cli, tmp_path):
    paths = write_own(tmp_path, OWN)
    (tmp_path / "empty").mkdir()
    paths[1].write_bytes(b"not a graph")
    for given, named in (
        (paths[:2], "cannot pack"),
        (paths, "config.onnx: it is not a well-formed ONNX graph"),
        ([tmp_path / "absent"], "absent: cannot read it"),
        ([tmp_path / "empty"], "nothing to pack"),
    ):
        status, _, error = cli("pack", *given, "-o", tmp_path / "out")
        assert status == 2
        assert named in error


def test_only_a_model_file_is_replaced(cli, tmp_path):
    paths, output = write_own(tmp_path, OWN), tmp_path / "mine.hcm"
    output.write_text("notes")
    assert "--force" in cli("pack", *paths, "-o", output)[2]
    assert output.read_text() == "notes"
    assert cli("pack", *paths, "-o", output, "--force")[0] == 0
    assert cli("pack", *paths, "-o", output)[0] == 0
