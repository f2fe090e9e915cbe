"""Measuring a layer, with replayed times in place of a GPU."""

import json
import math
import shutil
from pathlib import Path

import pytest

import heurcache as hc
from heurcache.export.measure import run
from heurcache.export.measure.layer import layer_for
from heurcache.export.measure.log import open_log
from heurcache.export.measure.timer import Timing
from heurcache.families.serving.launch import KEYS
from heurcache.families.serving.layer import gpu_for
from heurcache.formats.serving.files import FileName, rows_text
from tools.bench.measure import ReplayedTimer, layer_of, plain_default, simulated_time

LAYER = layer_of(experts=48, width=2560, hidden=4096, top_k=8)
TOKEN_COUNTS = (8, 1024)
SHIPPED = dict(zip(KEYS, (32, 32, 32, 3, 2, 2), strict=True))  # It is none of the candidates.
FIXTURE = Path(__file__).parents[2] / "fixtures/moe-timings-1"


def simulated(tokens, config):
    """Return a made-up time. The default is so slow that any model finds something faster."""
    return 1000.0 if config == plain_default(tokens) else simulated_time(LAYER, tokens, config)


@pytest.fixture
def measure(tmp_path):
    """A function that measures until `tries` new configurations have been tried."""

    def run_measure(timer, tries, layer=LAYER, gpu="H100", rows=None, cache=None, **options):
        request = run.Request(
            layer,
            gpu_for(gpu),
            rows or {},
            minutes=tries,
            folder=tmp_path,
            path=tmp_path / "rows.json",
            **{"token_counts": TOKEN_COUNTS, **options},
        )
        return run.measure(request, cache or hc.default_cache(), timer, clock=timer.clock)

    return run_measure


@pytest.fixture
def engine_ships_a_row(monkeypatch):
    monkeypatch.setattr(run, "shipped_row", lambda *_, **__: SHIPPED)


def cache_forbidding(condition, folder):
    errata = folder / "errata.toml"
    errata.write_text(
        f'[[erratum]]\narch="sm90"\nkernel="fused_moe"\nconfig={{{condition}}}\nreason="hangs"'
    )
    return hc.ModelCache(hc.default_cache().folders, errata=errata)


def fast_if(is_fast):
    return ReplayedTimer(lambda _, config: 1.0 if is_fast(config) else 2.0)


def test_it_writes_the_fastest_that_it_timed_and_shares_the_time_evenly(measure):
    timer = ReplayedTimer(simulated)
    result = measure(timer, tries=20)
    assert [outcome.tried_count for outcome in result.outcomes] == [10, 10]
    for outcome in result.outcomes:
        times = [simulated(*call) for call in timer.calls if call[0] == outcome.tokens]
        assert simulated(outcome.tokens, result.rows[outcome.tokens]) == min(times)
        assert outcome.default.time_ms == simulated(outcome.tokens, plain_default(outcome.tokens))
        assert outcome.winner.time_ms < outcome.default.time_ms


def test_the_exported_rows_are_tried_first_and_their_token_counts_are_measured(measure):
    rows = {8: SHIPPED, 5000: SHIPPED}
    result = measure(fast_if(SHIPPED.__eq__), tries=6, rows=rows)
    assert result.rows == {8: SHIPPED, 1024: SHIPPED, 5000: SHIPPED}


def test_the_default_and_the_shipped_row_are_timed_however_short_the_time(
    measure, engine_ships_a_row
):
    timer = ReplayedTimer(lambda tokens, config: 1.0 if (config == SHIPPED) == (tokens == 8) else 2)
    result = measure(timer, tries=0.01)
    assert result.rows == {8: SHIPPED, 1024: plain_default(1024)}
    assert [outcome.tried_count for outcome in result.outcomes] == [2, 2]


def test_a_fast_configuration_with_wrong_output_is_never_written(measure):
    class Timer(ReplayedTimer):
        def time(self, tokens, config):
            """Every rival seems right and fast at first, and is wrong on its second run."""
            is_repeat = (tokens, config) in self.calls
            timing = super().time(tokens, config)
            if config == plain_default(tokens):
                return timing
            return Timing(failure="differs", is_wrong=True) if is_repeat else Timing(0.001)

    result = measure(Timer(simulated), tries=8)
    assert result.rows == {tokens: plain_default(tokens) for tokens in TOKEN_COUNTS}
    assert sum(trial.is_wrong for trial in result.trials) == 6


def test_one_lucky_timing_does_not_displace_the_shipped_row(measure, engine_ships_a_row):
    def time_of(tokens, config):
        is_first_timing = timer.calls.count((tokens, config)) == 1
        if config == SHIPPED:
            return 3.0 if is_first_timing else 1.0
        return 0.5 if is_first_timing else 2.0

    timer = ReplayedTimer(time_of)
    assert measure(timer, tries=10).rows == dict.fromkeys(TOKEN_COUNTS, SHIPPED)


def test_a_run_that_is_interrupted_resumes_and_repeats_nothing(measure):
    def time_of(tokens, config):
        if len(first.calls) == 15:
            raise KeyboardInterrupt
        return math.inf if config["num_stages"] == 5 else simulated(tokens, config)

    first, second = ReplayedTimer(time_of), ReplayedTimer(simulated)
    with pytest.raises(KeyboardInterrupt):
        measure(first, tries=100)
    result = measure(second, tries=6)
    finished = first.calls[:-1]
    assert result.resumed_count == len(finished)
    # Only a leader that was cut off in its repeats is timed again.
    assert all(call == first.calls[-1] for call in second.calls if call in finished)


def test_timings_of_another_version_or_layer_are_not_reused(measure):
    measure(ReplayedTimer(simulated), tries=1)
    upgraded = ReplayedTimer(simulated)
    upgraded.versions = lambda: {"gpu": "replayed times", "triton": "99"}
    assert measure(upgraded, tries=1).resumed_count == 0
    assert measure(ReplayedTimer(simulated), 1, LAYER._replace(top_k=2)).resumed_count == 0


def test_a_stored_log_opens_although_its_end_is_torn(measure, tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "timings")
    [path] = (tmp_path / "timings").iterdir()
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b'{"tokens": 8')
    for _ in range(2):
        result = measure(fast_if(lambda _: False), tries=1, token_counts=[8])
        assert result.rows == {8: SHIPPED}
        assert result.damaged_count == 1
        assert sum(trial.is_wrong for trial in result.trials) == 1


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [('timings": 1', 'timings": 2', "version 2"), ("4096", "2048", "line 1 does not describe")],
)
def test_a_log_that_is_not_of_this_setup_is_refused_and_kept(measure, tmp_path, old, new, cause):
    shutil.copytree(FIXTURE, tmp_path / "timings")
    [path] = (tmp_path / "timings").iterdir()
    path.write_text(text := path.read_text().replace(old, new))
    with pytest.raises(hc.InvalidInput, match=cause):
        measure(ReplayedTimer(simulated), tries=1)
    assert path.read_text() == text


def test_two_runs_cannot_measure_one_layer_at_once(measure, tmp_path):
    timer = ReplayedTimer(simulated)
    with (
        open_log(tmp_path, LAYER, timer.versions()),
        pytest.raises(hc.InvalidInput, match="another run"),
    ):
        measure(timer, tries=1)


def test_its_own_file_is_replaced_but_a_users_needs_force_and_is_timed(measure, tmp_path):
    path = tmp_path / "rows.json"
    path.write_text(rows_text(measure(ReplayedTimer(simulated), tries=6).rows))
    assert measure(ReplayedTimer(simulated), tries=1).resumed_count > 0

    path.write_text(json.dumps({"16": SHIPPED, "9999": None}))
    timer = ReplayedTimer(lambda _, config: 1e-6 if config == SHIPPED else 2.0)
    with pytest.raises(hc.InvalidInput, match="--force"):
        measure(timer, tries=1)
    assert timer.calls == []
    assert measure(timer, tries=0.01, force=True).rows == dict.fromkeys(TOKEN_COUNTS, SHIPPED)


def test_where_the_default_fails_the_shipped_row_stays_and_a_later_run_tries_again(
    measure, engine_ships_a_row
):
    result = measure(ReplayedTimer(lambda tokens, _: math.inf if tokens == 1024 else 1.0), tries=1)
    assert result.rows[1024] == SHIPPED
    assert result.unmeasured == {1024: "the default failed: it did not compile"}
    assert measure(ReplayedTimer(simulated), tries=1).unmeasured == {}


def test_a_configuration_that_met_a_full_gpu_is_tried_again_by_a_later_run(measure):
    class FullGpu(ReplayedTimer):
        def time(self, tokens, config):
            timing = super().time(tokens, config)
            return Timing(failure="full", is_temporary=True) if config == SHIPPED else timing

    options = {"rows": {8: SHIPPED}, "token_counts": ()}
    assert measure(FullGpu(simulated), tries=2, **options).rows == {8: plain_default(8)}
    timer = ReplayedTimer(lambda *_: 1e-6)
    assert measure(timer, tries=1, **options).rows == {8: SHIPPED}


def test_it_is_an_error_if_the_default_fails_everywhere(measure):
    with pytest.raises(hc.InvalidInput, match=r"nothing could be measured.*did not compile"):
        measure(ReplayedTimer(lambda *_: math.inf), tries=1)


def test_what_errata_forbid_is_not_written_and_only_the_default_of_those_is_run(
    measure, tmp_path, engine_ships_a_row
):
    timer = fast_if(lambda config: config["num_stages"] != 5)
    cache = cache_forbidding("num_stages={max=4}", tmp_path)
    result = measure(timer, tries=8, cache=cache, rows={8: SHIPPED})
    assert [row["num_stages"] > 4 for row in result.rows.values()] == [True, True]
    for tokens, config in timer.calls:
        assert config["num_stages"] > 4 or config == plain_default(tokens)


@pytest.mark.parametrize(
    ("gpu", "variant", "holds"),
    [
        (
            "H100",
            {"dtype": "fp8_w8a8", "block_n": 32, "block_k": 32},
            lambda config: config["BLOCK_SIZE_K"] == 32,
        ),
        ("H100", {"dtype": "int4_w4a16"}, lambda config: config["SPLIT_K"] == 1),
        ("MI300X", {}, lambda config: config["BLOCK_SIZE_N"] * config["BLOCK_SIZE_K"] < 2**15),
    ],
    ids=["small blocks", "int4", "AMD"],
)
def test_it_tries_only_what_the_engine_can_launch(measure, gpu, variant, holds):
    timer = fast_if(lambda _: False)
    layer = LAYER._replace(name=LAYER.name._replace(**variant))
    measure(timer, tries=4, layer=layer, gpu=gpu, token_counts=[8])
    tried = [config for _, config in timer.calls if config != plain_default(8)]
    assert len(tried) == 3
    assert all(map(holds, tried))


def test_it_stops_early_when_nothing_is_left_to_try(measure, tmp_path):
    cache = cache_forbidding("BLOCK_SIZE_M={min=1}", tmp_path)
    timer = ReplayedTimer(simulated)
    with pytest.raises(hc.InvalidInput, match="errata forbid every"):
        measure(timer, tries=1000, cache=cache)


def test_sizes_that_a_name_lacks_are_completed():
    int4 = layer_for(FileName("sglang", "any", 96, 1, dtype="int4_w4a16"), None, 2, None)
    assert (int4.width, int4.hidden, int4.total_experts) == (192, 4096, 2)
    assert int4.block_shape == [0, 64]
    with pytest.raises(hc.InvalidInput, match="only MoE layers"):
        layer_for(FileName("vllm", "any", 128, k=128), None, None, None)
