import pytest

from heurcache.families.base import Record
from heurcache.families.conditions import all_hold
from heurcache.families.conv import CONV
from heurcache.training.learners.solver.rules import known_solvers, last_resort_wins
from heurcache.training.learners.solver.screen import Screen, overruled
from tests.training.world import conv

BOTH_WAYS = ["forward", "backward_data"]


def known(name, *problems, others=()):
    """Return what is inferred of a solver that ran on `problems` and not on `others`."""
    records = [Record(p, (name,), (1.0,)) for p in problems]
    records += [Record(p, ("other",), (1.0,)) for p in others]
    solvers = known_solvers(records, Screen("gfx942", overruled=[name]))
    return next(solver for solver in solvers if solver.name == name)


@pytest.mark.parametrize(
    ("name", "problem", "requires"),
    [
        ("ConvDirectNaiveConvBwd", conv(direction="backward_data"), {"direction": "backward_data"}),
        (
            "ConvOclBwdWrW1x1",
            conv(side=1, direction="backward_weights"),
            {"direction": "backward_weights", "spatial_dim": 2, "filter_1x1": True},
        ),
        ("ConvOclDirectFwd", conv(), {"direction": BOTH_WAYS, "spatial_dim": 2}),
        ("ConvOclDirectFwd11x11", conv(side=11), {"direction": "forward", "spatial_dim": 2}),
        (
            "GemmFwd1x1_0_2",
            conv(side=1, stride=2),
            {"direction": "forward", "filter_1x1": True, "strided": True, "padded": False},
        ),
        ("my_Fwd1x1_kernel", conv(side=1), {}),
    ],
)
def test_a_name_says_what_a_solver_requires(name, problem, requires):
    assert known(name, problem).requires == requires


def test_a_record_overrules_the_name():
    assert known("ConvNewFwd1x1", conv(side=1), conv(side=3)).requires == {"direction": "forward"}


def test_absence_from_a_kind_of_shape_counts_only_with_evidence():
    plain = [conv(batch=n) for n in range(1, 40)]
    strided = [conv(batch=n, stride=2) for n in range(1, 40)]
    assert known("mine", *plain, others=strided).seen["strided"] == [False]
    assert "strided" not in known("mine", *plain, others=strided[:3]).seen


GTC, NAIVE = "ConvAsmImplicitGemmGTCDynamicFwdXdlopsNHWC", "ConvDirectNaiveConvFwd"


def test_a_run_that_breaks_miopens_rules_overrules_them():
    records = [Record(conv(layout="NHWC"), (GTC, "GemmFwdRest"), (1.0, 2.0))]
    assert overruled("gfx942", records) == ["GemmFwdRest"]
    assert Screen("gfx942", ["GemmFwdRest"]).runnable(records) == records
    assert Screen("gfx942").runnable(records)[0][1:] == ((GTC,), (1.0,))
    assert Screen("gfx906").runnable(records) == []


def test_a_solver_with_unknown_conditions_is_not_offered_for_a_type_that_it_never_ran():
    ck = "ConvHipImplicitGemmGroupFwdXdlops"
    records = [Record(conv(dtype="fp16"), (ck, GTC), (1.0, 2.0))]
    records += [Record(conv(batch=n), (NAIVE,), (1.0,)) for n in range(1, 40)]
    seen = {solver.name: solver.seen for solver in known_solvers(records, Screen("gfx942"))}
    assert seen == {ck: {"dtype": {"not": ["fp32"]}}, GTC: {}, NAIVE: {}}


def test_the_naive_solver_may_lead_only_up_to_the_work_at_which_it_won():
    def timed(batch, naive_ms):
        return Record(conv(2, batch), (NAIVE, GTC), (naive_ms, 1.0))

    wins = [timed(4, 0.5)] * 3 + [timed(16, 2.0)] * 9 + [timed(64, 0.5)]
    (region,) = last_resort_wins(wins)

    def may_lead(problem):
        return all_hold(region, problem.facts() | {"flops": CONV.flops(problem)})

    assert may_lead(conv(2, 1)) and may_lead(conv(2, 4))
    assert not (may_lead(conv(2, 16)) or may_lead(conv(16, 1, side=1)))
