import hashlib
from pathlib import Path

import onnx
import pytest

from heurcache import InvalidInput, ModelCache, ModelCorrupt, ModelNotFound
from heurcache.model import package as hcm
from heurcache.onnx_graph.shape_rules import RULES
from heurcache.ranking.verification import save, verify
from tests import toy

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "format-1"


def test_a_version_1_conv_model_gives_the_answers_that_it_always_gave():
    cache = ModelCache([VERSION_1])
    ranking = cache.rank("gfx942", toy.PROBLEM)
    assert ranking.names == ["FwdB", "FwdA", "Wino"]
    assert ranking.scores == pytest.approx([4.72367, 1.03923, -2.38609], abs=1e-4)
    assert ranking.times_ms == pytest.approx([0.237, 0.0131, 0.193], rel=5e-3)
    assert verify(cache.get_model("gfx942")) == 1


def test_a_version_1_model_with_a_scorer_gives_the_answers_that_it_always_gave():
    passed = [{"a": 1, "b": 0}, {"a": 4, "b": 2}]
    ranking = ModelCache([VERSION_1]).rank("sm90", {"m": 5, "n": 1}, "mm", passed)
    assert (ranking.order, ranking.scores) == ([1, 0], [-2, -5])


def test_packing_is_reproducible_and_the_digest_is_the_files(tmp_path):
    first, second = toy.write(tmp_path / "a"), toy.write(tmp_path / "b")
    assert first.read_bytes() == second.read_bytes()
    assert hcm.pack(hcm.unpack(first.read_bytes())) == first.read_bytes()
    model = ModelCache([first.parent]).get_model("gfx942")
    assert (model.path, model.digest) == (first, hashlib.sha256(first.read_bytes()).hexdigest())


@pytest.mark.parametrize(
    ("stale", "cause"), [(hcm.INPUT_ENCODER, "test vector 1"), (hcm.ENCODINGS, "stored encodings")]
)
def test_a_model_that_fails_its_checks_replaces_nothing(tmp_path, stale, cause):
    path = toy.write(tmp_path)
    before, new = path.read_bytes(), toy.package(seed=1)
    mixed = new._replace(members={**new.members, stale: toy.package().members[stale]})
    with pytest.raises(ModelCorrupt, match=cause):
        save(mixed, tmp_path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_names_that_would_leave_the_folder_are_not_saved(tmp_path):
    for arch, solver in (("../gfx942", None), ("gfx942", "../x"), ("gfx942", "a/b")):
        with pytest.raises(ModelNotFound, match="is not a"):
            toy.write(tmp_path, arch, solver)
    with pytest.raises(InvalidInput, match="must be spelt gfx942"):
        toy.write(tmp_path, "GFX942")
    assert toy.write(tmp_path, "gfx942", "mm", compute_units=80).name == "gfx942@80.mm.hcm"


def test_every_allowed_operator_exists():
    assert all(onnx.defs.has(name.decode()) for name in RULES)
