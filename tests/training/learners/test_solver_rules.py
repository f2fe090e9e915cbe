import pytest

from heurcache.families.base import Record
from heurcache.families.conditions import all_hold
from heurcache.formats.miopen.databases import read_database
from heurcache.training.learners.solver.rules import known_solvers
from tests.training.world import conv

BOTH_WAYS = ["forward", "backward_data"]


def known(name, *problems, others=()):
    records = [Record(p, (name,), (1.0,)) for p in problems]
    records += [Record(p, ("other",), (1.0,)) for p in others]
    return next(one for one in known_solvers(records) if one.name == name)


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


def test_rules_learnt_from_one_database_hold_on_another(data):
    def read(pattern):
        return read_database(next(data.glob(pattern)))[0].records

    rules = {one.name: one.requires for one in known_solvers(read("system-db/gfx942*.fdb.*"))}
    pairs = [(r.problem, n) for r in read("user-db/gfx950*ufdb*") for n in r.candidates]
    checked = [all_hold(rules[name], problem.facts()) for problem, name in pairs if name in rules]
    assert len(checked) > 900
    assert all(checked)
