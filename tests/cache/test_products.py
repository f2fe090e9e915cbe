"""NVIDIA's products of one arch have models of their own."""

import shutil
from pathlib import Path

import pytest

import heurcache as hc
from heurcache.devices.names import parse_arch
from heurcache.model.package import pack, unpack
from heurcache.ranking.verification import save

STORED = Path(__file__).parents[1] / "fixtures/format-1/sm90.mm.hcm"
PROBLEM = {"m": 5, "n": 1}


def make(folder, *names):
    package = unpack(STORED.read_bytes())
    for arch, units, product in map(parse_arch, names):
        device_fields = {"arch": arch, "compute_units": units, "product": product}
        trained_units = [units] if units else []
        metadata = package.metadata._replace(**device_fields, trained_compute_units=trained_units)
        save(package._replace(metadata=metadata), folder)
    return hc.ModelCache([folder])


def caveats(cache, device):
    found = cache.rank(device, PROBLEM, "mm", [{"a": 1, "b": 0}]).caveats
    return [caveat for caveat in found if "unlike the training data" not in caveat]


def test_each_product_gets_its_own_model_and_the_others_a_stored_one(tmp_path):
    shutil.copy(STORED, tmp_path)
    cache = make(tmp_path, "H20", "H100", "H200", "any")
    devices = ("NVIDIA H20", "NVIDIA_H100_80GB_HBM3", "H200", "H800", "sm90", "A100", "MI300X")
    assert [cache.get_model(device, "mm").path.name.split(".")[0] for device in devices] == [
        *("sm90@h20", "sm90@h100", "sm90@h200", "sm90", "sm90", "any", "any")
    ]
    assert not any(caveats(cache, device) for device in devices)
    with pytest.raises(hc.ModelNotFound):
        cache.get_model("cpu", "mm")


def test_another_products_model_is_used_with_a_caveat(tmp_path):
    cache = make(tmp_path, "H100")
    assert caveats(cache, "sm90") == []
    assert caveats(cache, "H200")[0].endswith("sm90@h200, and the model learnt from sm90@h100")
    assert caveats(cache, "H20")[0].endswith("78 compute units, and the model learnt from 132")
    cache = make(tmp_path, "H20")
    assert cache.get_model("H20-3e", "mm").path.name == "sm90@h20.mm.hcm"
    with pytest.raises(hc.ModelNotFound, match="sm90@h100, sm90@h20"):
        cache.get_model("sm90", "mm")


def test_a_model_stored_under_a_products_bare_name_still_answers(tmp_path):
    package = unpack(STORED.read_bytes())
    stored = package._replace(metadata=package.metadata._replace(arch="rtx4090"))
    (tmp_path / "rtx4090.mm.hcm").write_bytes(pack(stored))
    assert caveats(hc.ModelCache([tmp_path]), "rtx4090") == []
