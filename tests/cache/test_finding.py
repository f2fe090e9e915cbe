"""Tests of which model file answers a request."""

import errno
import os
from pathlib import Path

import pytest

import heurcache as hc
from heurcache import InvalidInput, ModelCache, ModelCorrupt, ModelNotFound
from heurcache.cache import settings
from heurcache.model.package import pack
from tests import toy
from tests.toy import PROBLEM

SHIPPED = Path(settings.SHIPPED)


def test_earlier_folders_win_and_no_other_is_searched(tmp_path, put):
    first = put(seed=1, folder=tmp_path / "a")
    put(folder=tmp_path / "b"), put("sm90", folder=tmp_path / "b")
    cache = ModelCache([tmp_path / "absent", tmp_path / "a", str(tmp_path / "b")])
    assert cache.get_model("gfx942").digest == first
    assert cache.get_model("sm90").path == tmp_path / "b" / "sm90.hcm"
    with pytest.raises(ModelNotFound):
        cache.get_model("gfx950")


def test_a_damaged_file_is_not_passed_over(tmp_path, put):
    put(folder=tmp_path / "later")
    (tmp_path / "gfx942.hcm").touch()
    with pytest.raises(ModelCorrupt, match="empty"):
        ModelCache([tmp_path, tmp_path / "later"]).get_model("gfx942")


@pytest.mark.parametrize("code", [errno.EACCES, errno.EIO, errno.ESTALE])
def test_a_folder_that_cannot_be_read_is_not_passed_over(tmp_path, put, monkeypatch, code):
    put()
    lstat = os.lstat

    def failing(path, **options):
        if "remote" in str(path):
            raise OSError(code, os.strerror(code))
        return lstat(path, **options)

    monkeypatch.setattr(os, "lstat", failing)
    with pytest.raises(ModelCorrupt, match=os.strerror(code)):
        ModelCache([tmp_path / "remote", tmp_path]).get_model("gfx942")


def test_a_missing_models_error_lists_every_file_tried_and_the_archs(cache, tmp_path):
    with pytest.raises(ModelNotFound) as caught:
        ModelCache([tmp_path, tmp_path / "absent"]).get_model("gfx90a@104", borrow="gfx908")
    for folder in (tmp_path, tmp_path / "absent"):
        for name in ("gfx90a@104.hcm", "gfx90a.hcm", "gfx90a_metadata.tn.model", "gfx908.hcm"):
            assert str(folder / name) in str(caught.value)
    assert "(not a folder)" in str(caught.value)
    assert "Archs with models: gfx942, gfx950." in str(caught.value)


def test_a_missing_solver_gets_the_archs_own_listed(cache, put):
    put("gfx942", "mm")
    with pytest.raises(ModelNotFound, match=r"Models for gfx942: \(no solver\), mm\."):
        cache.get_model("gfx942", "MM2")


def test_half_a_set_of_miopens_files_is_named(cache, tmp_path):
    (tmp_path / "gfx908.tn.model").touch()
    with pytest.raises(ModelNotFound, match=r"missing: gfx908_metadata\.tn\.model"):
        cache.get_model("gfx908")


def test_spellings_of_an_arch_share_one_load(cache):
    spellings = ("gfx942", "GFX942", "gfx942:sramecc+:xnack-", "MI300X", "gfx942@228")
    assert len({cache.get_model(name) for name in spellings}) == cache.stats().loads == 1


def test_a_model_is_borrowed_only_when_asked_for_and_needed(cache, put):
    own = cache.rank("gfx942", PROBLEM)
    borrowed = cache.rank("gfx90a", PROBLEM, borrow="gfx942")
    assert (borrowed.model, borrowed.names) == (own.model, own.names)
    assert not borrowed.in_domain and "borrows" in borrowed.caveats[0]
    assert not cache.rank_many("gfx90a", [PROBLEM], borrow="gfx942")[0].in_domain
    assert cache.rank("gfx942", PROBLEM).in_domain
    assert cache.rank("gfx950", PROBLEM, borrow="gfx942").model == put("gfx950")
    with pytest.raises(ModelNotFound):
        cache.rank("gfx90a", PROBLEM)


def test_a_model_for_the_devices_compute_units_wins(cache, put):
    general, exact = put(trained_compute_units=(304,)), put(seed=1, compute_units=228)
    rankings = [cache.rank(f"gfx942{units}", PROBLEM) for units in ("", "@304", "@228", "@80")]
    assert [ranking.model for ranking in rankings] == [general, general, exact, general]
    assert [ranking.in_domain for ranking in rankings] == [True, True, True, False]
    kept, dropped = cache.get_model("gfx942"), cache.get_model("gfx942@228")
    cache.invalidate("gfx942@228")
    assert cache.get_model("gfx942") is kept
    assert cache.get_model("gfx942@228") is not dropped


def test_preload_loads_all_of_an_archs_models_and_no_others(cache, put, tmp_path):
    put("gfx942", "mm"), put(compute_units=228)
    (tmp_path / "gfx942.mm (1).hcm").touch()

    def names(arch):
        return sorted(model.path.name for model in cache.preload(arch))

    assert names("gfx942@228") == ["gfx942.mm.hcm", "gfx942@228.hcm"]
    assert names("gfx942") == ["gfx942.hcm", "gfx942.mm.hcm", "gfx942@228.hcm"]
    cache.rank("gfx942", PROBLEM, "mm")
    assert cache.stats().loads == cache.stats().misses == 3
    with pytest.raises(ModelNotFound, match="Archs with models"):
        cache.preload("sm90")


def test_preload_raises_for_a_bad_model_after_loading_the_rest(cache, put, tmp_path):
    put("gfx942", "mm")
    (tmp_path / "gfx942.hcm").write_bytes(b"junk")
    with pytest.raises(ModelCorrupt):
        cache.preload("gfx942")
    assert cache.stats().loads == 1


@pytest.mark.parametrize(
    "name", ["../gfx942", "x/../../gfx942", "..", "", "a\0b", "a\\b", "x" * 9999, "/", 942, ["a"]]
)
def test_no_name_reaches_outside_the_folders(tmp_path, put, monkeypatch, name):
    put(), put(folder=tmp_path / "inner")
    cache, seen, lstat = ModelCache(tmp_path / "inner"), [], os.lstat
    monkeypatch.setattr(os, "lstat", lambda path, **k: (seen.append(path), lstat(path, **k))[1])
    for call in (
        lambda: cache.get_model(name),
        lambda: cache.get_model("gfx942", name),
        lambda: cache.rank("gfx942", PROBLEM, borrow=name),
        lambda: cache.preload(name),
        lambda: cache.invalidate("gfx942", name),
    ):
        with pytest.raises(ModelNotFound):
            call()
    assert not seen


@pytest.mark.parametrize("folders", [None, [3], [b"models"], ["a\0b"]])
def test_folders_must_be_paths(folders):
    with pytest.raises(InvalidInput, match="path"):
        ModelCache(folders)


def test_the_default_cache_looks_in_the_model_path_and_then_the_shipped(tmp_path, put, monkeypatch):
    mine, cache = put(folder=tmp_path / "b"), hc.default_cache()
    monkeypatch.setenv("HEURCACHE_MODEL_PATH", os.pathsep.join(["", f"{tmp_path}/a", "b"]))
    monkeypatch.chdir(tmp_path)
    cache.clear()
    try:
        assert cache.folders == (tmp_path / "a", tmp_path / "b", SHIPPED)
        assert hc.rank("gfx942", PROBLEM).model == mine
        assert hc.get_model("gfx950").path.parent == SHIPPED
        assert ModelCache([SHIPPED]).get_model("gfx942").digest != mine
        monkeypatch.delenv("HEURCACHE_MODEL_PATH")
        cache.refresh()
        assert hc.get_model("gfx942").path.parent == SHIPPED
    finally:
        cache.clear()


def test_a_model_saved_under_a_products_name_still_wins_for_it(tmp_path):
    general = toy.write(tmp_path, "gfx906")
    old = toy.package("gfx906", seed=1)
    own = tmp_path / "radeonvii.hcm"
    own.write_bytes(pack(old._replace(metadata=old.metadata._replace(arch="radeonvii"))))
    (tmp_path / "mi60.hcm").write_bytes(general.read_bytes())
    cache = ModelCache(tmp_path)
    assert [cache.get_model(name).path for name in ("radeonvii", "MI60")] == [own, general]
    assert cache.rank("radeonvii", toy.PROBLEM).in_domain
