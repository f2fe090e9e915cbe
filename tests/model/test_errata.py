import math

import numpy as np
import pytest

from heurcache import ConvProblem, InvalidInput, ModelCache
from heurcache.model.build import assemble
from heurcache.model.metadata import KnownCandidate, Metadata, RecipeSpec
from heurcache.ranking.verification import save
from tests import toy

ERRATUM = """\
[[erratum]]
arch = "gfx942"
kernel = "FwdB"
reason = "hangs"
when = { batch = { min = 17, max = 31 }, dtype = "FP16" }
"""


def conv(batch, dtype="fp16"):
    return ConvProblem((batch, 64, 56, 56), (64, 64, 3, 3), padding=1, dtype=dtype)


@pytest.fixture
def cache_with(tmp_path):
    toy.write(tmp_path)
    toy.write(tmp_path, "gfx950")
    toy.write(tmp_path, solver="Tuned")

    def make(text, encoding="utf-8"):
        (tmp_path / "errata.toml").write_bytes(text.encode(encoding))
        return ModelCache([tmp_path], errata=tmp_path / "errata.toml")

    return make


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("candidates", [None, ["FwdB", "Wino"]])
def test_an_erratum_puts_its_kernel_last_where_its_conditions_hold(
    cache_with, encoding, candidates
):
    cache = cache_with(ERRATUM.replace("\n", "\r\n"), encoding)
    problems = [conv(16), conv(20), conv(32), conv(20, "fp32")]
    singly = [cache.rank("gfx942", problem, None, candidates) for problem in problems]
    for rankings in (singly, cache.rank_many("gfx942", problems, None, candidates)):
        assert [ranking.best == "FwdB" for ranking in rankings] == [True, False, True, True]
        hit = rankings[1]
        assert (hit.names[-1], hit.scores[-1]) == ("FwdB", -math.inf)
        assert "FwdB: errata: hangs" in hit.explain()
    assert cache.rank("gfx950", conv(20)).best == "FwdB"


def test_a_borrowing_arch_keeps_its_own_errata(cache_with):
    cache = cache_with(ERRATUM.replace("gfx942", "gfx1100"))
    assert cache.rank("gfx1100", conv(20), borrow="gfx942").best != "FwdB"
    assert cache.rank("gfx942", conv(20)).best == "FwdB"


@pytest.mark.parametrize(("device", "hit"), [("@80", True), ("@304", False), ("", True)])
def test_an_erratum_with_compute_units_spares_devices_that_state_another_count(
    cache_with, device, hit
):
    cache = cache_with(ERRATUM.replace("gfx942", "gfx942@80"))
    assert (cache.rank("gfx942" + device, conv(20)).best != "FwdB") == hit


@pytest.mark.parametrize("kernels", [["*"], ["Bwd", "Wino"]])
def test_with_everything_ruled_out_the_best_is_still_one_that_could_serve(cache_with, kernels):
    entry = '[[erratum]]\narch = "*"\nkernel = "{}"\nreason = "all bad"\n'
    cache = cache_with("".join(map(entry.format, kernels)))
    problem = ConvProblem((1, 1, 3, 3), (1, 1, 3, 3), direction="backward_data")
    for ranking in (cache.rank("gfx942", problem), *cache.rank_many("gfx942", [problem])):
        assert (ranking.best, ranking.names) == ("Bwd", ["Bwd", "Wino"])
        assert ranking.scores == [-math.inf] * 2


def test_an_erratum_for_a_solver_covers_its_configurations(cache_with):
    cache = cache_with(ERRATUM.replace("FwdB", "Tuned"))
    assert set(cache.rank("gfx942", conv(20), "Tuned").reasons) == {"errata: hangs"}
    assert set(cache.rank("gfx942", conv(20)).reasons) == {None}


def test_an_erratum_rules_out_a_tables_configurations_by_their_values(cache_with, tmp_path):
    sides = RecipeSpec("fields-1", ["m"]), RecipeSpec("fields-1", ["tile"])
    metadata = Metadata(
        "sm90", "mm", *sides, [KnownCandidate({"tile": 64}), KnownCandidate({"tile": 256})]
    )
    save(assemble(metadata, toy.linear(np.eye(1)), toy.linear(np.eye(1))), tmp_path)
    cache = cache_with(
        '[[erratum]]\narch = "sm90"\nkernel = "mm"\nreason = "spills"\n'
        "config = { tile = { min = 200 } }\nwhen_fields = { m = { multiple_of = 2 } }"
    )
    assert [cache.rank("sm90", {"m": m}, "mm").best["tile"] for m in (3, 4)] == [256, 64]


def test_removing_an_erratum_drops_remembered_rankings(cache_with, tmp_path):
    cache = cache_with(ERRATUM)
    assert cache.rank("gfx942", conv(20)).best != "FwdB"
    (tmp_path / "errata.toml").write_text("# None are left.")
    assert cache.refresh().swapped == (tmp_path / "errata.toml",)
    assert cache.rank("gfx942", conv(20)).best == "FwdB"


@pytest.mark.parametrize("content", [b"", b" \r\n", b"\xef\xbb\xbf"])
def test_a_file_that_is_found_empty_leaves_the_old_errata_in_force(cache_with, tmp_path, content):
    cache = cache_with(ERRATUM)
    cache.rank("gfx942", conv(20))
    (tmp_path / "errata.toml").write_bytes(content)
    for _ in range(2):
        assert "it is empty" in str(cache.refresh().errors[0])
        assert cache.rank("gfx942", conv(20)).best != "FwdB"
    assert cache_with("").rank("gfx942", conv(20)).best == "FwdB"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("FwdB", "fwdb"),
        ("FwdB", "FWD B*"),
        ('dtype = "FP16"', 'variant = "PLAIN"'),
        ('"FP16"', '"fp16/FP16/fp16"'),
        ('dtype = "FP16"', 'variant = { not = "Bias,TF32" }'),
    ],
)
def test_other_spellings_match(cache_with, caplog, old, new):
    assert cache_with(ERRATUM.replace(old, new)).rank("gfx942", conv(20)).best != "FwdB"
    assert not caplog.records


@pytest.mark.parametrize(
    ("old", "new", "warning"),
    [
        ("FwdB", "FwddB", "no model has the kernel 'FwddB'"),
        ("FwdB", "Tunned", "Is it Tuned?"),
        ("gfx942", "gfx924", "arch gfx924. Is it gfx942?"),
        ("when =", "when_fields =", "go under when."),
        ("when =", "config =", "config fits none"),
    ],
)
def test_what_would_match_nothing_is_reported_once(cache_with, caplog, old, new, warning):
    cache = cache_with(ERRATUM.replace(old, new))
    for arch in ("gfx942", "MI300X"):
        cache.rank(arch, conv(20))
    (message,) = caplog.messages
    assert "errata.toml: erratum 1 may match nothing" in message
    assert warning in message


@pytest.mark.parametrize("kernel", ["FwdB", "Tuned"])
@pytest.mark.parametrize("solver", [None, "Other"])
def test_an_erratum_for_another_model_or_gpu_gives_no_warning(
    cache_with, tmp_path, caplog, kernel, solver
):
    write_table(tmp_path, "gfx942", "Other")
    cache = cache_with(ERRATUM.replace("FwdB", kernel) + ERRATUM.replace("gfx942", "RX 7600"))
    cache.get_model("gfx942", solver)
    assert not caplog.records


def write_table(folder, arch="sm90", solver="mm"):
    def side(number, text, texts):
        parts = [f"={value}" for value in texts]
        columns = [{"name": number}, {"name": text, "parts": parts, "texts": texts}]
        return RecipeSpec(
            "table-1", [number, *(text + part for part in parts)], {"columns": columns}
        )

    sides = side("M", "dtype", ["fp16", "bf16"]), side("TILE", "order", ["Row", "Col"])
    known = [
        KnownCandidate({"TILE": 64, "order": "Row"}),
        KnownCandidate({"TILE": 256, "order": "Col"}),
    ]
    graphs = toy.linear(np.eye(3)), toy.linear(np.eye(3))
    save(assemble(Metadata(arch, solver, *sides, known), *graphs), folder)


@pytest.mark.parametrize(
    ("conditions", "warning"),
    [
        ('when_fields = { dtype = "torch.float16", m = "32" }', None),
        ('when_fields = { DTYPE = ["half"], M = { not = "64" } }', None),
        ('config = { tile = "256", order = "COL" }', None),
        ("when_fields = { n = 32 }", "no field 'n', only M, dtype"),
        ('when_fields = { dtype = "fp61" }', "no dtype that it learnt from"),
        ('when_fields = { M = "large" }', "no M that it learnt from"),
        ("config = { tiel = 256 }", "config fits none"),
        ("when = { batch = 32 }", "go under when_fields"),
    ],
)
def test_a_tables_fields_match_as_in_a_ranking(cache_with, tmp_path, caplog, conditions, warning):
    write_table(tmp_path)
    cache = cache_with(f'[[erratum]]\narch = "H100"\nkernel = "MM"\nreason = "x"\n{conditions}')
    for candidates in (None, [{"Tile": "256", "order": "col"}]):
        ranking = cache.rank("sm90", {"m": 32.0, "dtype": "float16"}, "mm", candidates)
        assert ranking.reasons[-1] == (None if warning else "errata: x")
    if warning:
        assert warning in caplog.text
    else:
        assert not caplog.records


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('dtype = "FP16"', 'variant = "normal"', "variant 'normal' is not one of"),
        ('"FP16"', '"fp16/bf16"', "write a list"),
        ('"FP16"', "[]", "empty list"),
        ('dtype = "FP16"', "in_alignment = 64", "can only be 1, 2, 4"),
        ('dtype = "FP16"', "groups = 0", "groups is never 0"),
        ('dtype = "FP16"', 'spatial_dim = 3, layout = "NHWC"', "can only be NCDHW, NDHWC"),
        ("batch", "bacth", "erratum 1: when: 'bacth' is not one of batch"),
        ("FP16", "half", "dtype 'half' is not one of"),
        ("min = 17", "least = 17", "'least' is not min, max"),
        ("min = 17", "min = 99", "min above its max"),
        ("min = 17", "min = nan", "min cannot be nan"),
        ("{ min = 17, max = 31 }", '"20"', "batch must be a number"),
        ('reason = "hangs"', "", "reason must be given"),
        ("kernel", "kernal", "unknown key 'kernal'"),
        ("[[erratum]]", "[[errata]]", r"must start with \[\[erratum\]\]"),
        ('"hangs"', "hangs", "not valid TOML.*line 4"),
        ('"hangs"', "[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_faulty_file_is_an_error_not_a_silent_pass(cache_with, old, new, message):
    with pytest.raises(InvalidInput, match=rf"errata\.toml: .*{message}"):
        cache_with(ERRATUM.replace(old, new)).rank("gfx942", conv(20))
