import pytest

from heurcache.errors import InvalidInput
from heurcache.families.base import Record
from heurcache.model.build import open_package
from heurcache.model.metadata import LossCurve
from heurcache.model.package import FORMAT_VERSION, INPUT_ENCODER, read_file, unpack
from heurcache.ranking.ranker import Ranker
from heurcache.training.extension import extend
from tests import fixed
from tests.training.world import conv, dataset

NAME = "gfx942130.HIP.3_5_0_abc.ufdb.txt"
BORROWED = {"dtype": "fp16"}


@pytest.fixture
def package(tmp_path):
    """A model that prefers A, and that has borrowed the domain of fp16 from another device."""
    path = fixed.write(
        tmp_path,
        {"A": 1, "B": 2},
        format=FORMAT_VERSION,
        domain=[{"dtype": "bf16"}, BORROWED],
        doubt=LossCurve([1.0], [0.0], lent_regions=1, lent_loss=0.5),
        provenance={"data": ["old"], "miopen_versions": ["3.5.2"]},
    )
    return unpack(read_file(path))


def timed(winner, loser, batches, **options):
    return [Record(conv(batch=batch, **options), (winner, loser), (1.0, 2.0)) for batch in batches]


def test_a_model_gains_the_domain_the_winners_and_the_version(package, monkeypatch):
    monkeypatch.setattr("heurcache.evaluation.scoring.best_fixed_order", lambda _: ["B", "A"])
    records = timed("A", "B", range(2, 20, 2), dtype="fp16") + timed("B", "A", [20], dtype="fp16")
    extended = extend(package, [], [dataset(records, NAME)])
    assert extended.members[INPUT_ENCODER] == package.members[INPUT_ENCODER]
    assert extended.metadata.provenance["miopen_versions"] == ["3.5.0", "3.5.2"]
    assert extended.metadata.held_out[-1]["model"]["top1"] == 0.9
    ranker = Ranker(open_package(extended))
    assert ranker.rank(conv(batch=20, dtype="fp16")).best == "B"
    assert ranker.rank(conv(batch=7, dtype="fp16")).expected_slowdown == 0  # It is not borrowed.
    assert ranker.rank(conv(batch=999, dtype="fp16")).expected_slowdown > 0.5


def test_a_database_on_which_the_network_is_poor_is_refused(package):
    with pytest.raises(InvalidInput, match="the network must be fitted to it"):
        extend(package, [], [dataset(timed("B", "A", range(1, 9)), NAME)])
