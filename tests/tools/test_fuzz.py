import pytest

from heurcache import InvalidInput
from tools.check import fuzz


@pytest.mark.parametrize("name", fuzz.TARGETS)
def test_the_seeds_give_no_finding(tmp_path, name):
    findings = tmp_path / "findings"
    findings.mkdir()
    seeds = list(fuzz.TARGETS[name].seeds())
    for seed in seeds:
        data = seed.encode() if isinstance(seed, str) else seed
        fuzz.try_input(fuzz.TARGETS[name], data, tmp_path / "input", findings)
    assert seeds
    assert [path.read_text() for path in findings.glob("*.txt")] == []


def test_a_foreign_error_or_a_hang_is_a_finding_and_ours_is_not(tmp_path, monkeypatch):
    def parse(path):
        while path.read_text() == "hang":
            pass
        raise InvalidInput("bad") if path.read_text() == "bad" else KeyError("crash")

    monkeypatch.setattr(fuzz, "MAX_CPU_S", 0.05)
    findings = tmp_path / "findings"
    findings.mkdir()
    for data in (b"bad", b"hang", b"a long crash", b"crash"):
        fuzz.try_input(fuzz.Target(parse, list, ()), data, tmp_path / "input", findings)
    inputs = [path for path in findings.iterdir() if path.suffix != ".txt"]
    found = {path.name.partition("-")[0]: path.read_bytes() for path in inputs}
    assert found == {"TooSlow": b"hang", "KeyError": b"crash"}
