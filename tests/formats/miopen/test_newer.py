"""MIOpen's newest model files are refused as such, however they are reached."""

import json

import pytest

from tests import toy
from tests.formats.miopen import sets
from tests.formats.miopen.sets import FWD


def without_stats(folder):
    """The network has a layer that we do not know too, and that must not be what is blamed."""
    sets.write_tunanet(folder)
    metadata, network = folder / "gfx942_metadata.tn.model", folder / "gfx942.tn.model"
    document = json.loads(metadata.read_text())
    del document["stats"]
    sets.save(metadata, document)
    network.write_text(network.read_text().replace('"Dense"', '"Attention"'))


def with_embeddings(folder):
    sets.write_two_tower(folder)
    encoder = folder / f"gfx942_{FWD}_kernel_config_encoder.tn.model"
    encoder.rename(folder / f"gfx942_{FWD}_kernel_config_embeddings.bin")


def for_3d(folder):
    sets.write_tunanet(folder, "gfx942_3d")


@pytest.mark.parametrize("write", [without_stats, with_embeddings, for_3d])
def test_each_file_and_the_folder_are_refused(cli, tmp_path, write):
    folder, output = tmp_path / "db", tmp_path / "out"
    write(folder)
    for path in (folder, *folder.iterdir()):
        status, _, err = cli("pack", path, "-o", output)
        assert (status, "is of a newer kind" in err, "heurcache adapt" in err) == (2, True, True)
    sets.write_tunanet(folder, "gfx908")
    status, _, err = cli("pack", folder, "-o", output)
    assert (status, "passed over models of a newer kind" in err) == (0, True)
    assert [path.name for path in output.iterdir()] == ["gfx908.hcm"]


@pytest.mark.parametrize(
    ("write", "options"), [(without_stats, []), (with_embeddings, ["--solver", FWD])]
)
def test_the_cache_refuses_them(cli, tmp_path, write, options):
    write(tmp_path)
    status, _, err = cli("rank", "--arch", "gfx942", "--models", tmp_path, *options, toy.PROBLEM)
    assert (status, "is of a newer kind" in err) == (2, True)
