"""What any sound model of these devices answers. Retraining must not change this file."""

import collections
import json
import lzma
import math
import re
from statistics import fmean, geometric_mean

import pytest

import heurcache as hc
from tests.pinned.pins import DIRECTIONS, ROOT, SHIPPED

GPUS = ["gfx906", "gfx908", "gfx90a", "gfx942", "gfx950", "gfx1030"]
RESNET = [
    hc.ConvProblem(
        (64, width, size, size),
        (outputs, width, window, window),
        padding=window // 2,
        dtype=dtype,
        direction=direction,
    )
    for width, size in ((64, 56), (128, 28), (256, 14), (512, 7))
    for outputs, window in ((width, 3), (4 * width, 1))
    for dtype in ("fp32", "fp16")
    for direction in DIRECTIONS
]
TILED = [
    path.stem for path in SHIPPED if re.fullmatch(r"gfx\w+\.Conv\w*ImplicitGemm\w+", path.stem)
]


@pytest.fixture(scope="module")
def cache():
    return hc.ModelCache([ROOT / "models"])


@pytest.mark.parametrize("arch", GPUS)
def test_the_naive_solver_trails_on_resnet(cache, arch):
    rankings = cache.rank_many(arch, RESNET)
    assert not [ranking.best for ranking in rankings if "Naive" in ranking.best]
    assert fmean("Naive" in " ".join(ranking.names[-2:]) for ranking in rankings) > 0.7


@pytest.mark.parametrize("arch", [*GPUS, "cpu"])
def test_a_high_score_goes_with_a_low_predicted_time(cache, arch):
    problems = [problem for problem in RESNET if arch != "cpu" or problem.direction == "forward"]
    rankings = [cache.rank(arch, problem) for problem in problems]
    predicted = [list(filter(None, ranking.times_ms)) for ranking in rankings]
    assert fmean(times_ms[0] <= 1.25 * min(times_ms) for times_ms in predicted) > 0.8
    assert fmean(times_ms[0] < times_ms[-1] for times_ms in predicted) > 0.9


def test_a_newer_gpu_is_faster(cache):
    def typical_ms(arch):
        return geometric_mean(ranking.times_ms[0] for ranking in cache.rank_many(arch, RESNET))

    assert typical_ms("gfx950") < typical_ms("gfx942") < typical_ms("gfx90a") < typical_ms("gfx906")
    assert typical_ms("gfx942") < typical_ms("gfx908") < typical_ms("gfx906")
    assert typical_ms("gfx908") < typical_ms("gfx1030")


@pytest.mark.parametrize("arch", ["gfx906", "gfx1030"])
def test_a_gpu_without_matrix_cores_is_offered_no_kernel_for_them(cache, arch):
    assert not [name for name in cache.get_model(arch).candidates if "Xdlops" in name]


def test_the_cpu_model_picks_what_was_measured_to_be_fast(cache):
    times = collections.defaultdict(dict)
    with lzma.open(ROOT / "tools" / "cpu-timings.jsonl.xz", "rt") as lines:
        for row in map(json.loads, lines):
            times[row["problem"]][row["kernel"]] = row["time_ms"] or math.inf
    slowdowns = [
        measured[cache.rank("cpu", key, candidates=sorted(measured)).best] / min(measured.values())
        for key, measured in times.items()
    ]
    assert geometric_mean(slowdowns) < 1.1


def tile_area(configuration):
    """Return M x N of a tile, from a CK instance's name or an assembly kernel's fields."""
    if "<" in configuration:
        return math.prod(map(int, re.findall(r"\d+", configuration.partition("<")[2])[1:3]))
    return math.prod(map(int, configuration.split(",")[5:7]))


@pytest.mark.parametrize("stem", TILED)
def test_a_large_problem_gets_a_larger_tile_than_a_small_one(cache, stem):
    arch, solver = stem.split(".")
    dims = 3 if "3D" in solver else 2
    if "Wrw" in solver:
        direction = "backward_weights"
    elif "Bwd" in solver:
        direction = "backward_data"
    else:
        direction = "forward"

    def typical_area(batch, width, size):
        problems = [
            hc.ConvProblem(
                (batch, width, *[size] * dims),
                (width, width, *[window] * dims),
                padding=window // 2,
                dtype=dtype,
                layout="NDHWC" if dims == 3 else "NHWC",
                direction=direction,
            )
            for window in (1, 3)
            for dtype in (["fp32"] if "Wrw" in solver else ["fp16", "bf16"])
        ]
        rankings = cache.rank_many(arch, problems, solver)
        return geometric_mean(tile_area(name) for ranking in rankings for name in ranking.names[:3])

    assert typical_area(64, 512, 28) > 2 * typical_area(1, 32, 8)
