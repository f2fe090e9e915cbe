"""Tests against the real models and databases that AMD ships with MIOpen."""

import bz2
import json
import re
import sqlite3

import numpy as np
import pytest

from heurcache import ConvProblem, ModelCache, ModelCorrupt, ModelNotFound
from heurcache.families.conv.keys import PERF_FIELDS, format_perf_key
from heurcache.formats.miopen.databases import read_database
from heurcache.formats.miopen.models import load_any
from heurcache.formats.miopen.perf_db import perf_db_lines

FORWARD = "3-224-224-7x7-64-112-112-32-3x3-2x2-1x1-0-NCHW-FP32-F"
BACKWARD = "512-28-28-1x1-256-56-56-32-0x0-2x2-1x1-0-NCHW-FP16-B"
WEIGHTS = "128-13-17-3x3-64-25-34-8-1x1-2x2-1x1-0-NCHW-BF16-W"
# For each of the three problems: its raw features, and then the five best solvers of any direction,
# each as a short name followed by its score.
TUNANET = {
    "gfx908": [
        (
            "3 1 224 224 1 7 7 64 1 112 112 32 1 3 3 1 2 2 1 1 0 0 2 1",
            "AsmFwd 4.8435 Wino2x3g1 4.1109 AsmWrw 0.8634 GemmFwd1x1_0_1 -1.2671 "
            "GemmFwd1x1_0_2 -1.8623",
        ),
        (
            "256 1 56 56 1 1 1 512 1 28 28 32 1 0 0 1 2 2 1 1 0 1 0 1",
            "GemmBwd1x1_stride2 4.1419 AsmBwd 2.9896 GemmBwd1x1_stride1 0.0650 "
            "GemmBwdRest -0.3230 Wino2x3g1 -1.4264",
        ),
        (
            "64 1 25 34 1 3 3 128 1 13 17 8 1 1 1 1 2 2 1 1 0 2 1 1",
            "AsmWrw 3.5738 AsmFwd -0.9873 GemmBwdRest -1.0740 Wino2x3g1 -1.8018 AsmBwd -2.1797",
        ),
    ],
    "gfx90a": [
        (
            "3 224 224 64 112 112 7 7 3 3 2 2 1 1 32 0 2 1",
            "Wino3x2 6.5746 AsmFwd 5.8283 Wino2x3g1 3.5821 GemmFwdRest 1.9859 NaiveFwd 0.1063",
        ),
        (
            "256 56 56 512 28 28 1 1 0 0 2 2 1 1 32 1 0 1",
            "AsmBwd 9.4143 GemmBwd1x1_stride2 7.7480 NaiveBwd 3.4125 GemmBwdRest 3.3361 "
            "GemmBwd1x1_stride1 2.4330",
        ),
        (
            "64 25 34 128 13 17 3 3 1 1 2 2 1 1 8 2 1 1",
            "AsmWrw 7.5043 GemmWrwUniversal 3.7605 AsmFwd 1.4602 NaiveWrw 1.0909 AsmBwd 0.5521",
        ),
    ],
    "gfx942": [
        (
            "3 224 224 64 112 112 7 7 3 3 2 2 1 1 32 1 2 1",
            "Wino3x2 4.7230 Wino2x3g1 4.3718 AsmFwd 4.2700 GroupFwd 3.6192 GemmFwdRest 3.2073",
        ),
        (
            "256 56 56 512 28 28 1 1 0 0 2 2 1 1 32 2 0 1",
            "AsmBwd 4.7654 GemmBwd1x1_stride2 4.6008 GroupBwd 4.2716 Wino3x2 3.9176 "
            "Wino2x3g1 3.3171",
        ),
        (
            "64 25 34 128 13 17 3 3 1 1 2 2 1 1 8 0 1 1",
            "AsmWrw 3.2394 GemmWrwUniversal 2.1284 NaiveWrw 0.5231 AsmBwd -7.8879 GroupWrw -8.1184",
        ),
    ],
}
FAMILIES = {
    "Asm": "ConvAsmImplicitGemmGTCDynamic{}XdlopsNHWC",
    "Group": "ConvHipImplicitGemmGroup{}Xdlops",
    "Naive": "ConvDirectNaiveConv{}",
    "Wino": "ConvBinWinogradRxSf{}",
    "": "{}",
}


def full_name(short):
    family = next(prefix for prefix in FAMILIES if short.startswith(prefix))
    return FAMILIES[family].format(short.removeprefix(family))


@pytest.mark.parametrize("arch", TUNANET)
def test_tunanet_scores_as_in_miopen(data, arch):
    cache = ModelCache([data / "miopen-models"])
    model = cache.get_model(arch)
    for key, (raw, best) in zip((FORWARD, BACKWARD, WEIGHTS), TUNANET[arch], strict=True):
        problem, words = ConvProblem.parse(key), best.split()
        assert model._network.input.rows([problem])[0].tolist() == list(map(float, raw.split()))
        ranking = cache.rank(arch, problem, candidates=model.candidates)
        assert list(ranking.names[:5]) == list(map(full_name, words[::2]))
        assert ranking.scores[:5] == pytest.approx(list(map(float, words[1::2])), abs=1e-3)
        assert ranking.in_domain


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("generation", ["raw", "engineered", "engineered-wrw"])
def test_two_tower_sets_score_as_expected(data, generation, packed, cli, tmp_path):
    folder = data / "two-tower" / generation
    expected = json.loads((folder / "expected.json").read_text())
    if packed:
        assert cli("pack", folder, "-o", tmp_path)[0] == 0
    cache = ModelCache([tmp_path if packed else folder])
    for case in expected["cases"]:
        problem, solver = ConvProblem.parse(case["problem"]), case["solver"]
        model = cache.get_model("gfx942", solver)
        rows = np.float32([model._network.config.row(name) for name in case["candidates"]])
        np.testing.assert_allclose(
            model._network.features([problem])[0], case["input_vector"], 1e-5
        )
        np.testing.assert_allclose(
            model._network.config.features(rows), case["config_vectors"], 1e-5
        )
        ranking = cache.rank("gfx942", problem, solver, case["candidates"])
        np.testing.assert_allclose(
            ranking.scores, np.take(case["scores"], ranking.order), 1e-4, 1e-4
        )
        assert ranking.in_domain
    probe = expected["threading_probe"]
    assert (len(model.input_params), model.config_width) == (29, probe["encoded_width"])
    encoding = model.encode_input(dict.fromkeys(model.input_params, 1.0))
    score = model.encode_configs(np.zeros((1, model.config_width))) @ encoding
    np.testing.assert_allclose(score, [probe["score"]], 1e-4, 1e-4)


def test_kernel_tuning_net_is_named_as_unsupported(data, tmp_path):
    folder = data / "miopen-models"
    encoder = folder / "gfx90a_ConvHipIgemmGroupFwdXdlops_encoder.ktn.model"
    with pytest.raises(ModelNotFound, match="KernelTuningNet"):
        load_any(encoder)
    (tmp_path / "gfx90a.tn.model").symlink_to(encoder)
    (tmp_path / "gfx90a_metadata.tn.model").symlink_to(folder / "gfx90a_metadata.tn.model")
    with pytest.raises(ModelCorrupt, match="LSTM"):
        load_any(tmp_path / "gfx90a.tn.model")


@pytest.mark.parametrize("stem", ["gfx942130", "gfx950100"])
def test_user_databases_print_back_as_they_are(data, stem):
    (timed,) = (data / "user-db").glob(f"{stem}*.ufdb.txt")
    (tuned,) = (data / "user-db").glob(f"{stem}*.udb.txt")
    keys = [line.partition("=")[0] for line in timed.read_text().splitlines()]
    assert [record.problem.key for record in read_database(timed)[0].records] == keys
    picks = [(r.problem, d.solver, *r.candidates) for d in read_database(tuned) for r in d.records]
    found = perf_db_lines(picks), tuned.read_text().splitlines()
    ours, theirs = (sorted(sorted(re.split("[=;]", line)) for line in lines) for lines in found)
    assert ours == theirs


def test_a_system_find_db_prints_back_as_it_is(data):
    path = data / "system-db" / "gfx942130.HIP.fdb.txt.bz2"
    lines = bz2.decompress(path.read_bytes()).decode().splitlines()
    keys = [record.problem.key for record in read_database(path)[0].records]
    assert keys == [line.partition("=")[0] for line in lines]


def test_the_system_perf_db_is_read_whole(data, tmp_path):
    path, plain = data / "system-db" / "gfx942130.db.bz2", tmp_path / "plain.db"
    plain.write_bytes(bz2.decompress(path.read_bytes()))
    connection = sqlite3.connect(plain)
    rows = connection.execute(f"SELECT {', '.join(PERF_FIELDS)} FROM config").fetchall()
    connection.close()
    datasets = read_database(path)
    assert datasets[0].summary == f"{path}: 16,185 records"
    keys = {format_perf_key(record.problem) for dataset in datasets for record in dataset.records}
    assert keys == {"x".join(map(str, row)) for row in rows}
