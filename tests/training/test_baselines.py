import pytest

from heurcache.model.package import unpack
from heurcache.ranking.verification import save
from heurcache.training.manifest import build, read_manifest
from tests.training.world import records, write_find_db
from tools.bench import baselines

pytest.importorskip("lightgbm")


def test_lightgbm_is_scored_on_the_records_that_the_model_held_out(quick, tmp_path, capsys):
    db, manifest = tmp_path / "gfx942130.HIP.fdb.txt", tmp_path / "models.toml"
    write_find_db(db, records())
    manifest.write_text('[[model]]\narch = "gfx942"\ndata = ["*.fdb.txt"]')
    package = unpack(build(read_manifest(manifest, tmp_path)[0]))
    save(package, tmp_path)
    arguments = [f"--data={tmp_path}", f"--manifest={manifest}", f"--models={tmp_path}"]
    assert baselines.main(arguments) == 0
    header, _, row = (line[2:-2].split(" | ") for line in capsys.readouterr().out.split("\n")[:3])
    cells = dict(zip(header, row, strict=True))
    assert cells["Records"] == str(package.metadata.held_out[0]["model"]["records"])
    assert float(cells["LightGBM"][:-1]) < 1 < float(cells["Fixed order"][:-1])

    write_find_db(db, records() + records("backward_data"))
    assert baselines.main(arguments) == 2
    assert "scored on other records" in capsys.readouterr().err
