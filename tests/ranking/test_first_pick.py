"""The shortcuts to the first pick agree with the full order, whatever the model's scores are."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import heurcache as hc
from heurcache.devices.names import Arch
from heurcache.errors import NothingToRank
from heurcache.model.build import open_package
from heurcache.model.errata import Erratum
from heurcache.model.model import network_of
from heurcache.ranking.candidates import Device, encode_candidates, own_candidates
from heurcache.ranking.eligibility_cache import EligibilityCache
from heurcache.ranking.first_pick import pick_batch
from heurcache.ranking.order import order_candidates
from tests.ranking import fixed_scores

CK_SOLVER = "ConvHipImplicitGemmGroupFwdXdlops"
# The models do not hold these. The rules know the first, and nothing knows the second.
NEW_SOLVERS = [fixed_scores.FURY, "ConvNew"]


@functools.cache
def network_named(name):
    if name == "measured":
        return network_of(open_package(fixed_scores.with_measurements()))
    return network_of(hc.get_model("gfx942", CK_SOLVER if name == "configurations" else None))


problems = st.builds(
    fixed_scores.conv,
    batch=st.integers(1, 7),  # The model "measured" has winners for several of these.
    size=st.sampled_from([3, 56, 56, 6000]),
    groups=st.sampled_from([1, 1, 2]),
    stride=st.sampled_from([1, 1, 3]),
    dtype=st.sampled_from(["fp16", "fp16", "fp32"]),
    layout=st.sampled_from(["NCHW", "NCHW", "NHWC"]),
)


@st.composite
def eligibility_caches(draw, network):
    """Draw a device, errata and perhaps a caller's list, short or long."""
    names = list(network.catalog.names)
    device = Device(draw(st.sampled_from([Arch("gfx942"), Arch("gfx942", 228), Arch("gfx90a")])))
    forbidden = draw(st.lists(st.sampled_from([*names, "Conv*"]), max_size=2))
    errata = [Erratum(None, kernel, {}, {}, {}, "hangs") for kernel in forbidden]
    own = EligibilityCache(own_candidates(network, device), errata)
    short_lists = st.lists(st.sampled_from(names + NEW_SOLVERS), min_size=1, max_size=6)
    passed = draw(st.none() | short_lists | st.just(names + NEW_SOLVERS))
    if passed is None:
        return own
    return EligibilityCache(encode_candidates(network, device, passed), errata, own)


@pytest.mark.parametrize("model", ["measured", "solvers", "configurations"])
@settings(max_examples=150, deadline=None)
@given(data=st.data(), batch=st.lists(problems, min_size=1, max_size=6), seed=st.integers(0, 999))
def test_a_shortcut_gives_the_first_of_the_full_order_or_nothing(model, data, batch, seed):
    network = network_named(model)
    cache = data.draw(eligibility_caches(network))
    try:
        eligibilities, pickers = zip(*cache.find_many(batch), strict=True)
    except NothingToRank:
        return
    width = len(cache.candidates.catalog.names) * (2 if network.has_times else 1)
    values = np.random.default_rng(seed).normal(0, 10, (len(batch), width)).astype(np.float32)

    batch_picks = pick_batch(eligibilities, pickers, batch, values)
    for row, problem in enumerate(batch):
        pick = pickers[row].pick(problem, values[row].tobytes())
        assert pick == batch_picks[row]
        if pick is not None:
            final_order = order_candidates(eligibilities[row], problem, values[row].tobytes(), None)
            assert pick == final_order.order[0]


@pytest.mark.parametrize("solver", [None, CK_SOLVER])
def test_an_ordinary_pick_needs_no_full_order(solver):
    ranking = hc.ModelCache(hc.default_cache().folders).rank(
        "gfx942", fixed_scores.conv(1234), solver
    )
    assert ranking._final_order is None
    assert ranking.best == ranking.names[0]


@pytest.mark.parametrize("model", ["solvers", "configurations"])
@pytest.mark.parametrize("bad_score", [np.nan, np.inf, -np.inf])
def test_a_score_that_is_not_finite_is_never_picked_from(model, bad_score):
    network, problem = network_named(model), fixed_scores.conv(1234)
    cache = EligibilityCache(own_candidates(network, Device(Arch("gfx942"))), ())
    eligibility, picker = cache.find(problem)
    values = np.zeros(2 * len(network.catalog.names), np.float32)
    values[eligibility.to_score[-1]] = bad_score
    assert picker.pick(problem, values.tobytes()) is None
