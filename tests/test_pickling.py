"""Every public value pickles and copies."""

import copy
import pickle

import pytest

import heurcache as hc
from heurcache import dispatch, gemm
from heurcache.dispatch.kernels import builtin_kernels
from tests import toy


def pickled(value):
    return pickle.loads(pickle.dumps(value))


each_way = pytest.mark.parametrize("duplicate", [pickled, copy.copy, copy.deepcopy])
PROBLEM = hc.ConvProblem((16, 64, 56, 56), (64, 64, 3, 3), padding=1, dtype="fp16", layout="NHWC")


def answers(ranking):
    found = {name: getattr(ranking, name) for name in dir(hc.Ranking) if name[0] != "_"}
    return found | {"explain": ranking.explain(), "repr": repr(ranking)}


@each_way
def test_a_ranking_keeps_all_its_answers(duplicate):
    tables = hc.ModelCache(["tests/fixtures/table-1"])
    for ranking in [
        hc.rank("MI300X", PROBLEM),
        hc.rank("MI300X", PROBLEM, candidates=["Unheard", "GemmFwdRest"]),
        hc.rank_many("MI300X", [toy.PROBLEM, PROBLEM], "ConvHipImplicitGemmGroupFwdXdlops")[1],
        tables.rank("sm90", {"m": 256, "dtype": "fp16", "causal": True}, "mm"),
    ]:
        twin = duplicate(duplicate(ranking))
        twin.names.clear()
        assert isinstance(twin, hc.Ranking) and answers(twin) == answers(ranking)
        with pytest.raises(AttributeError):
            twin.best = None


def test_a_pickled_ranking_is_small_and_needs_no_file(tmp_path):
    path = toy.write(tmp_path, "gfx942")
    ranking = hc.ModelCache([tmp_path]).rank_many("gfx942", [toy.PROBLEM] * 256)[9]
    data = pickle.dumps(ranking)
    path.unlink()
    assert len(data) < 2000 and answers(pickle.loads(data)) == answers(ranking)


def test_a_pickled_model_loads_only_from_the_same_file(tmp_path):
    toy.write(tmp_path, "gfx942")
    model = hc.ModelCache([tmp_path]).get_model("gfx942")
    data = pickle.dumps(model)
    assert pickle.loads(data).digest == model.digest
    toy.write(tmp_path, "gfx942", seed=1)
    assert copy.copy(model).digest == copy.deepcopy(model).digest == model.digest
    with pytest.raises(hc.ModelCorrupt, match="changed since"):
        pickle.loads(data)


@each_way
def test_plain_values(duplicate, tmp_path):
    cache = hc.ModelCache([tmp_path])
    for value in [
        PROBLEM,
        hc.rank,
        hc.default_cache().stats(),
        cache.refresh(),
        dispatch.Deadlines(1, 2, 4),
        dispatch.QuarantineEntry("cpu", "k", "hung", PROBLEM.key, "noon", ("a call",)),
        gemm.sm90_rank(512, 512, 512),
        gemm.sm90_registers(128, 128, "cooperative"),
        gemm.wave_quantisation(512, 512, 128, 128),
    ]:
        assert duplicate(value) == value
    for kernel in builtin_kernels(torch=False):
        assert duplicate(kernel).applies(PROBLEM) == kernel.applies(PROBLEM)


def with_subclasses(error):
    return [error, *(kind for child in error.__subclasses__() for kind in with_subclasses(child))]


@each_way
def test_errors(duplicate):
    public = {*hc.__all__, *dispatch.__all__, "NothingToRank"}
    for kind in with_subclasses(hc.HeurcacheError):
        if kind.__name__ in public:
            twin = duplicate(kind("the cause"))
            assert (type(twin), str(twin)) == (kind, "the cause")
