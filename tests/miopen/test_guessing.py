"""Which problems get a record, and what the record lists."""

import re

import pytest

import heurcache as hc
from heurcache import ConvProblem
from heurcache.families.conv.keys import format_perf_key
from heurcache.miopen import Advisor
from heurcache.miopen.records import Policy
from heurcache.workload import Workload
from tests import fixed
from tests.miopen.folder import (
    CK,
    CK_WRW,
    FIND,
    GEMM,
    GTC,
    GTC_WRW,
    MEASURED,
    NAIVE,
    PERF,
    TIMES,
    TUNED,
    WEIGHTS,
    WINOGRADS,
    A,
    layer,
    measure,
    records,
    solvers_in,
)

CK_3D = "ConvHipImplicitGemm3DGroupFwdXdlops"
VIDEO = ConvProblem((1, 256, 11, 130, 130), (256, 256, 3, 3, 3), dtype="bf16")
DEPTHWISE = ConvProblem((32, 384, 14, 14), (384, 1, 7, 7), padding=3, groups=384, dtype="bf16")


def advise(folder, name, problem, arch=None, **policy):
    """Ask the shipped models, for the build that has this name."""
    return Advisor(folder / f"{name}.ufdb.txt", arch=arch, policy=Policy(**policy)).advise(problem)


def test_a_record_lists_the_pick_and_the_fall_backs_ahead_of_the_naive_solver(export, db):
    assert export(A).written == [A]
    assert (db / FIND).read_text().splitlines() == [
        MEASURED,
        f"{A.key}={CK}:0.250000000000,212992,miopenConvolutionFwdAlgoImplicitGEMM;"
        "GemmFwdRest:0.250251000000,147456,miopenConvolutionFwdAlgoGEMM",
    ]
    assert (db / PERF).read_text() == f"{TUNED}\n{format_perf_key(A)}={CK}:Guess<1>\n"


def test_a_long_record_is_cut_to_what_pytorch_takes(export, models, db):
    new = {f"ConvDirectNew{number}": 0.01 for number in range(12)}
    fixed.write(models, new | TIMES)
    export(A, no_immediate=True)
    assert solvers_in(db / FIND, A) == list(new)[:10]


def test_a_record_ends_before_a_solver_whose_workspace_is_unknown(export, models, db):
    assert "unknown workspace" in export(WEIGHTS).left[WEIGHTS]
    export(WEIGHTS, no_immediate=True)
    (first, _, size, _), (second, _, exact, _) = records(db / FIND)[WEIGHTS.key]
    assert (first, size, second, exact) == (CK_WRW, "0", GTC_WRW, "212992")
    fixed.write(models, {GTC_WRW: 1, CK_WRW: 2, "GemmWrwUniversal": 4, **WINOGRADS})
    export(WEIGHTS)
    assert solvers_in(db / FIND, WEIGHTS) == [GTC_WRW]


def test_a_workspace_is_unknown_once_this_build_has_needed_more_than_the_formula(export, db):
    measure(db / FIND, layer(7), {CK: 1}, workspace_bytes=10**7)
    assert f"{CK}, has an unknown workspace" in export(A).left[A]


def test_the_naive_solver_is_the_pick_only_where_this_build_measured_it_to_win(export, models, db):
    fixed.write(models, {NAIVE: 0.1} | TIMES)
    (db / FIND).write_text("")
    assert "naive solver" in export(A).left[A]
    measure(db / FIND, layer(8), {NAIVE: 1, GEMM: 2})
    measure(db / FIND, layer(32), {NAIVE: 4, GEMM: 3})
    measure(db / FIND, layer(64, dtype="fp16"), {NAIVE: 1, GEMM: 2})
    assert export(A, layer(16), layer(48)).written == [A]
    assert solvers_in(db / FIND, A)[0] == NAIVE


def test_the_shipped_models_pin_no_layer_to_the_naive_solver(tmp_path):
    assert "Naive" in hc.rank("MI355X", DEPTHWISE).best
    advice = advise(tmp_path, "gfx950100.HIP.3_5_2_a", DEPTHWISE, out_of_domain=True)
    assert (advice.action, "naive solver" in advice.reason) == ("find", True)


def test_a_solver_that_the_model_does_not_know_withdraws_the_guess(export, models, db):
    export(A)
    fixed.write(models, {name: ms for name, ms in TIMES.items() if name != GTC})
    done = export(A)
    assert (done.withdrawn, A.key in records(db / FIND)) == (1, False)
    assert done.left[A] == f"{GTC} may win, and the model has not seen it"
    assert export(A, out_of_domain=True).written == [A]


def test_a_solver_that_only_this_builds_measurements_name_may_win(export, db):
    measure(db / FIND, layer(10), {"ConvFuture": 1, GEMM: 2})
    done = export(A, WEIGHTS, no_immediate=True)
    assert done.left == {A: "ConvFuture may win, and the model has not seen it"}


def test_a_solver_that_always_loses_in_this_builds_measurements_is_no_rival(export, db):
    for batch in range(10, 29):
        measure(db / FIND, layer(batch), {"ConvFuture": 3, GEMM: 2})
    pointwise = ConvProblem((2, 64, 8, 8), (64, 64, 1, 1))  # No measured problem is of its kind.
    assert export(pointwise).written == []
    measure(db / FIND, layer(29), {"ConvFuture": 3, GEMM: 2})
    assert export(pointwise).written == [pointwise]


def test_a_related_gpus_model_tells_where_ck_cannot_win(tmp_path):
    for policy in ({}, {"out_of_domain": True}):
        advice = advise(tmp_path, "gfx90a68.HIP.3_5_2_a", VIDEO, **policy)
        assert advice.reason == f"{CK_3D} may win, and the model has not seen it"
    pointwise = ConvProblem((1, 256, 9, 128, 128), (128, 256, 1, 1, 1), dtype="bf16")
    assert advise(tmp_path, "gfx90a68.HIP.3_5_2_a", pointwise).guess.solver == "GemmFwd1x1_0_1"


@pytest.mark.parametrize(
    ("stem", "before", "after", "dtype", "rival"),
    [
        ("gfx950100", "3_5_2", "3_6_0", "fp16", "ConvWinoRageRxS<2-3>"),
        ("gfx950100", "3_6_2", "3_6_3", "bf16", "ConvHipConv"),
    ],
)
def test_a_solver_that_a_later_version_added_may_win(tmp_path, stem, before, after, dtype, rival):
    layout = "NHWC" if rival == "ConvHipConv" else "NCHW"
    stride = 2 if rival == "ConvHipConv" else 1
    problem = ConvProblem(
        (32, 256, 56, 56), (256, 256, 3, 3), stride, 1, dtype=dtype, layout=layout
    )
    assert advise(tmp_path, f"{stem}.HIP.{before}_a", problem).action == "guessed"
    assert advise(tmp_path, f"{stem}.HIP.{after}_a", problem).reason.startswith(f"{rival} may win")


def test_a_record_holds_only_what_this_build_has_or_has_timed(tmp_path):
    problem = ConvProblem((64, 256, 14, 14), (256, 256, 1, 1))

    def listed(name):
        return advise(tmp_path, name, problem, out_of_domain=True).guess.record

    assert all(part in listed("gfx90a6e.HIP.3_4_0_") for part in ("ConvAsm", "Wino", "Mlir"))
    assert not re.search("ConvAsm|Wino", listed("gfx90a_xnack6e.HIP.3_4_0_"))
    assert not re.search("ConvOcl|Mlir", listed("gfx90a6e.HIP.3_6_2_a"))
    measure(tmp_path / "gfx90a6e.HIP.3_6_2_a.ufdb.txt", A, {"ConvMlirIgemmFwdXdlops": 1})
    assert "Mlir" in listed("gfx90a6e.HIP.3_6_2_a")


def test_no_pick_takes_more_workspace_than_the_card_can_spare(tmp_path):
    def advised(depth, arch=None, **policy):
        problem = ConvProblem((1, 128, depth, 258, 258), (128, 128, 3, 3, 3), dtype="bf16")
        name, options = "gfx120140.HIP.3_5_2_a", {"borrow": "gfx1030", "out_of_domain": True}
        return advise(tmp_path, name, problem, arch, **options, **policy)

    # Each slice of the depth takes 0.42 GiB. The name fits cards of 16 and of 32 GB.
    assert advised(18).guess.solver == advised(36, "R9700").guess.solver == GEMM
    assert "more workspace than the GPU can spare" in advised(30, "RX 9070 XT").reason
    assert "more workspace than the GPU can spare" in advised(45).reason
    assert advised(30, "RX 9070 XT", max_workspace=12 * 2**30).guess.solver == GEMM
    assert "naive solver" in advised(45, "RX 9070 XT", max_workspace=2**40).reason


def test_a_stated_workspace_limit_picks_the_best_that_fits(export, db):
    export(A, max_workspace=150_000)
    assert solvers_in(db / FIND, A) == [GEMM]


@pytest.mark.parametrize(
    ("version", "ending"), [("3_4_0_", ">"), ("3_5_0_a", ">+1"), ("3_6_2_a", ">+1")]
)
def test_ck_configurations_are_spelt_as_this_version_wants(
    export, models, tmp_path, version, ending
):
    solver, backward = CK.replace("Fwd", "Bwd"), layer(direction="backward_data")
    fixed.write(models, {solver: 1})
    fixed.write(models, {"Kernel<1>": 1}, solver=solver)
    name = f"gfx942130.HIP.{version}"
    export(backward, folder=tmp_path / "new", name=f"{name}.ufdb.txt", out_of_domain=True)
    assert (tmp_path / "new" / f"{name}.udb.txt").read_text().endswith(f"Kernel<1{ending}\n")


def test_a_split_fp16_configuration_is_not_written_for_odd_channels(export, models, db):
    split = "fwd,nhwc,fp16,0,1,256,128,32,32,32,8,2,1,2,2,0,1,1,0,0,"
    split += "1,8,4,1,1,4,1,64,1,8,2,1,1,4,1,64,76[1]"
    fixed.write(models, {GTC: 1})
    fixed.write(models, {split: 1, "Whole": 2}, solver=GTC)
    odd, even = (ConvProblem((1, 256, 14, 14), (k, 256, 1, 1), dtype="fp16") for k in (255, 256))
    export(odd, even, out_of_domain=True)
    written = [line.partition(":")[2] for line in (db / PERF).read_text().splitlines()[1:]]
    assert written == ["Whole", split]


def test_the_reason_names_what_really_keeps_a_problem_out_of_the_domain(export, models):
    flat = {"dtype": ["bf16", "fp16"], "layout": "NCHW"}
    fixed.write(models, {GEMM: 1}, domain=[flat, {"dtype": "bf16", "layout": "NCDHW"}])
    half = ConvProblem((1, 8, 4, 8, 8), (8, 8, 3, 3, 3), dtype="fp16")
    assert export(half).left[half].endswith("(see --out-of-domain): dtype is fp16, not bf16")
    assert export(half, out_of_domain=True).written == [half]


def test_errata_rule_a_solver_out_of_the_record(export, db, tmp_path):
    (tmp_path / "errata.toml").write_text(
        f'[[erratum]]\narch = "*"\nkernel = "{CK}"\nreason = "hangs"\n'
    )
    export(A, errata=tmp_path / "errata.toml")
    assert solvers_in(db / FIND, A) == [GEMM]


def test_pytorchs_parts_of_a_huge_batch_are_added(export):
    batch = 2**19 + 3
    assert export(layer(batch)).written[-2:] == [layer(2**16), layer(3)]


@pytest.mark.parametrize("arch", ["gfx942130", "gfx950100"])
def test_written_items_are_as_in_amds_databases(data, tmp_path, cli, arch):
    (real,) = data.glob(f"user-db/{arch}.*.ufdb.txt")
    assert cli("export", "miopen", real, "--db", tmp_path / real.name, "--out-of-domain")[0] == 0
    theirs, compared = records(real), 0
    for key, items in records(tmp_path / real.name).items():
        times = [float(item[1]) for item in items]
        assert times == sorted(set(times))
        known = {name: rest for name, _, *rest in theirs[key]}
        for name, _, size, algorithm in items:
            if name in known:
                assert 0 <= int(size) - int(known[name][0]) < 256
                assert algorithm == known[name][1]
                compared += 1
    assert compared > 0.95 * sum(map(len, theirs.values()))


def test_a_gpu_without_tf32_gets_the_key_that_miopen_looks_up(cli, tmp_path):
    Workload({layer(tf32=True): 1}).save(log := tmp_path / "run.log")
    (database := tmp_path / FIND.replace("gfx942130", "gfx90a68")).touch()
    cli("export", "miopen", log, "--arch", "MI250", "--db", tmp_path, "--out-of-domain")
    assert list(records(database)) == [A.key]
