import numpy as np
import pytest

from heurcache import ConvProblem, ModelCache, ModelCorrupt
from tests.formats.miopen import sets

BACKWARD = ConvProblem(
    (8, 4, 9, 11), (6, 4, 3, 2), 2, (1, 0), dtype="fp16", direction="backward_data"
)
RAW = np.array([4, 9, 11, 6, 5, 5, 3, 2, 1, 0, 2, 2, 1, 1, 8, 2, 0, 1])


@pytest.mark.parametrize(
    ("arch", "features"),
    [("gfx90a", (RAW - 1) / 0.5), ("gfx942", (RAW - 2) / ([8] + [0.5] * 17))],
)
def test_passed_solvers_get_the_networks_last_outputs(tmp_path, arch, features):
    forward = sets.write_tunanet(tmp_path, arch)
    ranking = ModelCache([tmp_path]).rank(arch, BACKWARD, candidates=sets.SOLVERS)
    assert ranking.scores == pytest.approx(forward(features)[2:][ranking.order], abs=1e-4)
    assert ranking.times_ms is None


def test_its_own_candidates_are_those_of_the_problems_direction(tmp_path):
    sets.write_tunanet(tmp_path)
    cache = ModelCache([tmp_path])
    offered = [
        set(cache.rank("gfx942", problem).names) for problem in ConvProblem.parse_all("conv")
    ]
    assert offered == [
        {"GemmFwdRest", "Winograd", "fft"},
        {"GemmBwdRest", "Winograd", "fft"},
        {"ConvWinograd3x3MultipassWrW<3-2>", "Winograd"},
    ]


@pytest.mark.parametrize(
    ("command", "archs"),
    [
        ("convbfp16 -u 2 -v 2", ["gfx908", "gfx942"]),
        ("conv -O NHWC", ["gfx908", "gfx942"]),
        ("conv -O NHWC -F 2", []),
        ("conv -I NHWC", []),
        ("convint8", []),
        ("conv -_ 3", []),
        ("conv -u 2", []),
        ("conv -l 2", []),
        ("conv -l 2 -j 2", ["gfx942"]),
        ("conv -c 4 -g 2", ["gfx942"]),
        ("conv -y 1", ["gfx942"]),
        ("conv -p 1", ["gfx942"]),
    ],
)
def test_the_domain_is_where_miopen_would_use_it(tmp_path, command, archs):
    both = ["gfx908", "gfx942"]
    for arch in both:
        sets.write_tunanet(tmp_path, arch)
    name, _, flags = command.partition(" ")
    problem, cache = ConvProblem.parse(f"{name} -F 1 {flags}"), ModelCache([tmp_path])
    assert [arch for arch in both if cache.rank(arch, problem).in_domain] == archs


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"num_outputs": 9}, "9 outputs"),
        ({"num_solvers": 2}, "encodings.solver"),
        ({"stats": {}}, "lacks 'test'"),
        ({"conv_params_used_as_features": ["Inp_0"]}, "1 inputs"),
    ],
)
def test_metadata_that_does_not_fit_is_refused(tmp_path, changes, named):
    sets.write_tunanet(tmp_path, **changes)
    with pytest.raises(ModelCorrupt, match=f"gfx942_metadata.tn.model: .*{named}"):
        ModelCache([tmp_path]).get_model("gfx942")
