"""Reading a serving problem. Layers are remembered, which must not show in the results."""

from types import MappingProxyType

import pytest

from heurcache import InvalidProblem
from heurcache.families.serving.layer import read_layer

LAYER = {"device": "H100", "experts": 8, "n": 1, "m": 64}


def test_a_remembered_layer_is_read_as_any_other_mapping_is():
    for m in (1, 64, 2**24):
        given = LAYER | {"m": m}
        assert list(read_layer(given).items()) == list(read_layer(MappingProxyType(given)).items())


@pytest.mark.parametrize("change", [{"n": True}, {"m": True}, {"m": 0}, {"m": 2**24 + 1}], ids=str)
def test_a_bad_value_is_refused_though_its_layer_is_remembered(change):
    read_layer(LAYER)
    with pytest.raises(InvalidProblem, match=f"{next(iter(change))} must be a whole number"):
        read_layer(LAYER | change)


def test_changing_a_result_does_not_change_the_next():
    read_layer(LAYER)["n"] = 2
    assert read_layer(LAYER)["n"] == 1
