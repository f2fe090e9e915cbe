import importlib.util
import random
import re

import pytest

from heurcache import ConvProblem
from heurcache.errors import InvalidProblem
from heurcache.families.conv import CONV, solvers
from heurcache.families.conv.convolution import kind_of
from heurcache.families.conv.solvers.needs import RULE_BITS
from heurcache.families.conv.solvers.shape import Conv
from heurcache.families.conv.solvers.table import SOLVERS
from heurcache.families.conv.solvers.versions import Build
from heurcache.families.conv.traits import EXTREME_BIT
from tests.pinned.pins import DIRECTIONS

GTC = "ConvAsmImplicitGemmGTCDynamicFwdXdlopsNHWC"
CK_WRW = "ConvHipImplicitGemmGroupWrwXdlops"
RAGE = "ConvWinoRageRxS<2-3>"
ARCHS = ("gfx906", "gfx908", "gfx90a", "gfx942", "gfx950", "gfx1030")


def layer(**options):
    return ConvProblem((8, 64, 56, 56), (128, 64 // options.get("groups", 1), 3, 3), **options)


def random_problems(count):
    """Yield random problems of every kind, the same ones each time."""
    source = random.Random(0)
    while count:
        pick, dims = source.choice, source.choice((2, 2, 2, 3))
        groups, window = pick((1, 1, 1, 2, 32)), pick(((1, 1), (3, 3), (5, 5), (7, 1), (5, 10)))
        inputs, outputs = (pick((1, 3, 4, 16, 64, 70, 1024)) for _ in range(2))
        try:
            yield ConvProblem(
                (pick((1, 4, 8, 64, 600)), inputs * groups, *[pick((1, 7, 28, 1100))] * dims),
                (outputs * groups, inputs, *window[: dims - 2], *window),
                *(pick(choices) for choices in ((1, 1, 2, 4), (0, 0, 1, 2), (1, 1, 1, 2))),
                groups,
                dtype=pick(("fp32", "fp32", "fp16", "bf16", "int8")),
                layout=pick(("NCHW", "NCHW", "NHWC")),
                direction=pick(DIRECTIONS),
            )
            count -= 1
        except InvalidProblem:
            continue


@pytest.mark.parametrize(
    ("arch", "solver", "problem", "reason"),
    [
        ("gfx942", GTC, layer(), None),
        ("gfx942", GTC, layer(groups=2), "needs one group"),
        ("gfx906", GTC, layer(), "does not run on gfx906"),
        ("gfx908", GTC, layer(dtype="bf16"), "does not run bf16 on gfx908"),
        ("gfx942", "GemmFwdRest", layer(layout="NHWC"), "needs the layout NCHW"),
        ("gfx942", "ConvBinWinogradRxSf3x2", layer(stride=3), "needs stride 1 or 2"),
        ("gfx942", "MyOwnKernel", layer(), None),
        ("gfx942", "ConvBinWinogradRxSf2x3", layer(), "needs groups, except for backward weights"),
        ("gfx942", "ConvBinWinogradRxSf2x3", layer(groups=2), None),
        ("gfx906", "ConvCkIgemmFwdV6r1DlopsNchw", layer(), "is off by default, since 2024"),
    ],
)
def test_a_rule_gives_its_reason(arch, solver, problem, reason):
    assert solvers.why_not(arch, solver, problem) == reason


@pytest.mark.parametrize(
    ("arch", "solver", "problem", "runs", "refuses"),
    [
        ("gfx90a", "ConvOclDirectFwd", layer(), Build((3, 5, 2)), Build((3, 6, 0))),
        ("gfx90a", "ConvMlirIgemmFwdXdlops", layer(), Build((3, 4, 0)), Build((3, 6, 2))),
        ("gfx950", RAGE, layer(dtype="fp16"), Build((3, 6, 0)), Build((3, 5, 2))),
        ("gfx950", "ConvHipConv", layer(dtype="bf16"), Build((3, 6, 3)), Build((3, 6, 2))),
        ("gfx90a", GTC, layer(), Build(), Build(xnack=True)),
        ("gfx90a", "ConvBinWinogradRxSf3x2", layer(), Build(), Build(xnack=True)),
        (
            *(
                "gfx942",
                "GemmFwdRest",
                ConvProblem((1, 64, 2600, 2600), (8, 64, 3, 3), dtype="fp16"),
            ),
            *(Build((3, 5, 0)), Build((3, 4, 0))),
        ),
    ],
)
def test_the_rules_go_by_the_build(arch, solver, problem, runs, refuses):
    assert solvers.why_not(arch, solver, problem) is None
    assert solvers.why_not(arch, solver, problem, runs) is None
    objection = solvers.why_not(arch, solver, problem, refuses)
    assert solvers.disproved_by_timing(arch, solver, problem, refuses) == [objection]
    timed = refuses._replace(disproved=frozenset([(solver, objection)]))
    assert solvers.why_not(arch, solver, problem, timed) is None


def test_a_timing_never_clears_a_solver_that_crashes_or_gives_wrong_results():
    def gradient(batch):
        shapes = (batch, 512, 32, 32), (512, 512, 1, 1)
        return ConvProblem(*shapes, dtype="fp16", direction="backward_weights")

    weights = GTC.replace("Fwd", "Wrw")
    assert solvers.why_not("gfx942", weights, gradient(2047)) is None
    for arch, solver, problem in [
        ("gfx942", weights, gradient(2048)),
        ("gfx1030", "ConvOclDirectFwdFused", layer()),
    ]:
        assert re.search("wrong|crashes", solvers.why_not(arch, solver, problem))
        assert solvers.disproved_by_timing(arch, solver, problem, Build()) == []


def test_a_workspace_is_exact_or_unknown():
    assert solvers.workspace_bytes("GemmFwdRest", layer()) == 4 * 64 * 9 * 54 * 54
    assert solvers.workspace_bytes(GTC, layer(layout="NHWC")) == 0
    assert solvers.workspace_bytes(CK_WRW, layer(direction="backward_weights")) is None
    assert solvers.workspace_bytes("MyOwnKernel", layer()) is None


def test_an_unknown_workspace_fits_only_a_limit_above_its_bound():
    problem = layer(direction="backward_weights")
    assert "may need up to" in solvers.over_workspace(CK_WRW, problem, 2**20)
    assert solvers.over_workspace(CK_WRW, problem, 2**30) is None


def test_no_size_limit_is_reached_by_a_problem_that_is_called_ordinary():
    source, ordinary = random.Random(0), 0
    needs = {need for row in SOLVERS.values() for need in row.needs}
    limits = [need for need in needs if re.search(r"2\^|GiB|limits|tiny", need.description)]
    for _ in range(12_000):
        n, c, k, h, w = (int(2 ** (18 * source.random() ** 3)) for _ in range(5))
        side, direction = source.choice((1, 1, 3, 31)), source.choice(DIRECTIONS)
        problem = ConvProblem((n, c, h, w), (k, c, side, side), 1, side // 2, direction=direction)
        if not kind_of(problem) & EXTREME_BIT:
            conv, ordinary = Conv(problem), ordinary + 1
            for need in limits:
                assert not need.is_same_for_kind(conv) or need.is_met(conv), need.description
    assert ordinary > 500


def test_what_is_screened_for_one_problem_holds_for_its_kind():
    screened = {}
    for problem in random_problems(600):
        kind = kind_of(problem) & RULE_BITS
        for name in SOLVERS:
            found = screened.setdefault((kind, name), solvers.screen("gfx908", name, problem))
            refused = found(problem) if callable(found) else found
            assert bool(refused) == bool(solvers.why_not("gfx908", name, problem)), (name, problem)


def test_an_independent_transcription_of_miopens_rules_agrees(data):
    path = data.parent / "miopen_rules.py"
    if not path.exists():
        pytest.skip(f"{path} is absent")
    spec = importlib.util.spec_from_file_location("second_reading", path)
    second = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(second)
    added_later = set(
        filter(re.compile("Transposed|Depthwise|HipDirect|HipBwd|HipConv").search, SOLVERS)
    )
    stricter = set()
    for number, problem in enumerate(random_problems(900)):
        arch, key = ARCHS[number % len(ARCHS)], problem.key
        for name in SOLVERS.keys() - added_later:
            their_arch = "gfx1100" if "Fury" in name else arch
            refused = solvers.why_not(arch, name, problem)
            theirs = second.cannot_run(name, key, their_arch, True)
            # Our table also has the rules that running MIOpen showed, which tests/miopen checks.
            assert refused or not theirs or (name, arch) == (RAGE, "gfx950"), (name, key)
            if refused and not theirs:
                stricter.add(name)
            if not refused:
                ours = solvers.workspace_bytes(name, problem), solvers.algorithm(name, problem)
                assert ours == (second.workspace(name, key), second.algorithm(name, key)), name
    assert not [name for name in stricter if re.search("^Gemm|Naive|Group|Mlir|^fft", name)]


def test_real_records_keep_our_rules_and_workspace_sizes(data):
    from tools.check.solvers import faults_in

    paths = [*data.glob("user-db/*.ufdb.txt"), *data.glob("system-db/gfx942*.fdb.txt.bz2")]
    for path in paths:
        counts = faults_in(path)
        assert counts.pop("items") > 1000
        assert counts.keys() <= {"workspace unknown"}


def test_rules_with_a_memory_limit_leave_the_shared_family_unchanged():
    problem = ConvProblem((1, 64, 2600, 2600), (8, 64, 3, 3), dtype="fp16")
    test = CONV.with_memory(4 << 30).rules.screen("gfx942", "GemmFwdRest", problem)
    assert test(problem) == "needs more workspace than a GPU of 4 GiB can spare"
    assert CONV.rules.screen("gfx942", "GemmFwdRest", problem) is None


def test_no_time_is_below_the_cards_peak_rate():
    large = ConvProblem((256, 512, 56, 56), (512, 512, 3, 3), padding=1)
    direct, winograd = CONV.rules.min_times_ms("gfx942", [GTC, "ConvBinWinogradRxSf2x3"], large)
    assert CONV.flops(large) / direct / 1e9 == pytest.approx(163.4, abs=0.05)
    assert winograd == pytest.approx(direct / 2.25)
    assert CONV.rules.min_times_ms("cpu", [GTC], large) == [0]
