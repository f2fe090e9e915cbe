from pathlib import Path

import pytest

from heurcache._runtime.process import Done
from heurcache.errors import InvalidInput
from heurcache.model.package import read_file, unpack
from heurcache.training.manifest import MAX_BYTES, objections, read_manifest
from tests.training.world import records, write_find_db
from tools import package_models

ROOT = Path(__file__).parents[2]
MANIFEST = """
credit = "our lab"
system_db_version = "3.3.0"
[[model]]
arch = "gfx942"
data = ["db/*.fdb.txt"]
settings = {{ hidden = [24, 15], steps = {steps}, batch = 64, rate = 0.02 }}
"""


@pytest.fixture
def package(tmp_path, capsys):
    pytest.importorskip("torch")
    write_find_db(tmp_path / "db" / "gfx942130.HIP.fdb.txt", records())

    def run(*arguments, steps=100):
        (tmp_path / "models.toml").write_text(MANIFEST.format(steps=steps))
        common = "--data", tmp_path, "--manifest", tmp_path / "models.toml", "-o", tmp_path
        return package_models.main(list(map(str, common + arguments))), *capsys.readouterr()

    return run


def test_it_rebuilds_the_same_bytes_and_refuses_a_worse_model(package, tmp_path, monkeypatch):
    assert package()[0] == 0  # In a worker process; the rest run here, to save importing torch.
    first = (tmp_path / "gfx942.hcm").read_bytes()
    assert unpack(first).metadata.provenance["credit"] == "our lab"
    assert unpack(first).metadata.provenance["miopen_versions"] == ["3.3.0"]
    monkeypatch.setattr(
        package_models,
        "run_tasks",
        lambda run, items, **_: (Done(item, run(item)) for item in items),
    )
    assert package("gfx94*")[0] == 0
    status, out, _ = package(steps=1)
    assert status == 1
    assert "refused" in out
    assert "the old model" in out
    assert (tmp_path / "gfx942.hcm").read_bytes() == first


def test_missing_data_and_unknown_names_fail_before_any_training(package, tmp_path):
    assert package("gfx1")[::2] == (2, "error: the manifest has no model gfx1; it has gfx942.hcm\n")
    status, _, err = package("--data", tmp_path / "elsewhere")
    assert status == 2
    assert "found 0" in err


def test_each_objection():
    old = unpack(read_file(ROOT / "models" / "gfx950.hcm")).metadata
    entry = old.held_out[0]
    old = old._replace(held_out=[entry])

    def changed(**fields):
        return old._replace(held_out=[{**entry, **fields}])

    assert objections(old, MAX_BYTES, old) == []
    assert "exceed" in objections(old, MAX_BYTES + 1, old)[0]
    assert "fixed order" in objections(changed(beats_fixed_order=False), 1, None)[0]
    assert "no held-out score" in objections(changed(data="other"), 1, old)[0]
    for worse in ({"slowdown": 0.5}, {"open": 0.5}):
        assert "the old model" in objections(changed(model=entry["model"] | worse), 1, old)[0]


def test_the_manifest_lists_every_shipped_gpu_model():
    listed = {entry.name for entry in read_manifest(ROOT / "tools" / "models.toml", Path())}
    assert listed == {path.name for path in (ROOT / "models").glob("*.hcm")} - {"cpu.hcm"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[model", "not TOML"),
        ("seed = 1", r"no \[\[model\]\]"),
        ('[[model]]\narch = "gfx942"', "model 1: it has no data"),
        ('[[model]]\narch = "gfx942"\ndata = "a"', "data must be a list"),
        ('[[model]]\narch = "gfx942"\ndata = ["/a"]', "paths under the data folder"),
        ('[[model]]\narch = "gfx942"\ndate = ["a"]', "'date' is not one of"),
        ('data = ["a"]\narch = "gfx942"\n[[model]]\n[[model]]', "gfx942.hcm twice"),
    ],
)
def test_a_bad_manifest_is_named(tmp_path, text, message):
    (tmp_path / "models.toml").write_text(text)
    with pytest.raises(InvalidInput, match=message):
        read_manifest(tmp_path / "models.toml", tmp_path)
