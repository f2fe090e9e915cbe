"""`autotune` against real Triton in its interpreter, with times replayed from a simulated GPU."""

import math
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import heurcache as hc
from heurcache.formats.base import ReadOptions
from heurcache.formats.reading import read_datasets
from heurcache.formats.tables.table import read_mappings
from heurcache.triton import autotune, guided, history, record
from tests.triton.doubler import BLOCKS, FAILING, Doubler
from tools import simulate_table

HANG_S = 60
TILES = simulate_table.configs(200)


@pytest.fixture(autouse=True)
def modules(interpreter):
    global torch, triton, tl
    torch, triton = pytest.importorskip("torch"), pytest.importorskip("triton")
    tl = triton.language


def time_ms(size, tile):
    problem = {"m": size, "n": size, "k": size, "dtype": "float32"}
    return float(simulate_table.times_ms(problem, [[tile[n] for n in simulate_table.CONFIG]])[0])


class Replayed:
    """A kernel that notes its tile, and takes as long as a matmul of size N would with it."""

    def __init__(self, on_bench=lambda: None, **options):
        def config(tile):
            sizes = {name: tile[name] for name in ("block_m", "block_n", "block_k")}
            note = lambda arguments: setattr(self, "last", (arguments["N"], tile))  # noqa: E731
            return triton.Config(sizes, tile["num_warps"], tile["num_stages"], pre_hook=note)

        @autotune(list(map(config, TILES)), ["N"], do_bench=self.bench, **options)
        @triton.jit
        def tiled(out, N, block_m: tl.constexpr, block_n: tl.constexpr, block_k: tl.constexpr):
            tl.store(out, tl.load(out) + block_m)

        self.kernel, self.on_bench, self.timed = tiled, on_bench, []

    def bench(self, call, quantiles):
        self.on_bench()
        call()
        self.timed.append(time := time_ms(*self.last))
        if time == math.inf:
            raise triton.OutOfResources(2, 1, "shared memory")
        return time

    def __call__(self, size):
        """Launch it, and return the share of the best speed that the launch had."""
        self.kernel[(1,)](torch.zeros(1), size)
        return min(time_ms(size, tile) for tile in TILES) / time_ms(*self.last)


def test_it_times_the_budget_once_and_launches_the_fastest():
    tiled = Replayed()
    assert tiled(2048) > 0.95
    assert len(tiled.timed) == len(tiled.kernel.configs_timings) == 30
    assert time_ms(*tiled.last) == min(tiled.timed)
    tiled(2048)
    assert len(tiled.timed) == 30


def test_the_next_process_times_nothing_and_train_reads_its_table():
    first, second = Replayed(budget=12), Replayed(budget=12)
    assert first(512) == second(512)
    assert not second.timed and second.last == first.last
    options = ReadOptions("tiled", None, ["N", "dtype"], simulate_table.CONFIG, "time_ms")
    [dataset] = read_datasets([first.kernel.table], options)
    assert sorted(dataset.records[0][2]) == pytest.approx(sorted(first.timed))


def test_an_interrupted_search_goes_on_where_it_stopped():
    def interrupt():
        if len(first.timed) == 5:
            raise KeyboardInterrupt

    first, second = Replayed(interrupt, budget=8), Replayed(budget=8)
    with pytest.raises(KeyboardInterrupt) as kept:
        first(512)
    second(512)
    assert kept.traceback  # It is held, and must not hold the key's lock.
    assert (len(second.timed), len(second.kernel.configs_timings)) == (3, 8)
    assert time_ms(*second.last) == min(first.timed + second.timed)


def test_tuned_keys_guide_the_next(tmp_path):
    taught = Replayed()
    taught(2048)
    assert Replayed(budget=1)(2304) > 0.9 > Replayed(budget=1, folder=tmp_path / "new")(2304)


def test_the_model_guides_the_first_key_and_errata_hold(folder, tmp_path):
    cache = hc.ModelCache([folder])
    for size, best in ((14, 16), (800, 1024)):
        options = {"budget": 1, "cache": cache, "folder": tmp_path / str(size)}
        assert Doubler(autotune=autotune, **options)(size) == [best]
    errata = tmp_path / "errata.toml"
    errata.write_text('[[erratum]]\narch="cpu"\nkernel="double"\nconfig={BLOCK=64}\nreason="wrong"')
    timed = Doubler(autotune=autotune, cache=hc.ModelCache([folder], errata=errata))(60)
    assert sorted(timed) == [16, 256, 1024, FAILING]


def test_it_goes_past_the_budget_until_one_runs():
    class Failing(Doubler):
        def bench(self, call, quantiles):
            timing = super().bench(call, quantiles)
            return timing if len(self.timed) > 2 else [math.inf] * 3

    double = Failing(autotune=autotune, budget=1, prune_configs_by={"early_config_prune": small})
    assert len(timed := double(20)) == 3 and double.block == timed[-1]


def small(configs, *_, **__):
    return [one for one in configs if one.kwargs["BLOCK"] < FAILING]


def test_tritons_own_arguments_work(tmp_path):
    for option in ("restore_value", "reset_to_zero"):
        tiled, out = (
            Replayed(budget=3, folder=tmp_path / option, **{option: ["out"]}),
            torch.ones(1),
        )
        tiled.kernel[(1,)](out, N=64)
        assert out.item() == tiled.last[1]["block_m"] + (option == "restore_value")
    pruning = {"early_config_prune": small, "perf_model": lambda BLOCK, **_: BLOCK, "top_k": 2}
    assert sorted(Doubler(autotune=autotune, prune_configs_by=pruning)(20)) == [16, 64]
    assert Doubler(autotune=autotune, prune_configs_by={**pruning, "top_k": 1})(30) == []
    with pytest.raises(TypeError, match="bugdet"):
        autotune([], [], bugdet=3)
    with pytest.raises(hc.InvalidInput, match="budget"):
        autotune([], [], budget=0)


def test_a_launch_that_only_compiles_times_nothing():
    tiled = Replayed()
    tiled.kernel.run(torch.zeros(1), 64, grid=(1,), warmup=True)
    assert not tiled.timed and not tiled.kernel.cache


def test_each_mix_of_types_and_each_list_of_configurations_is_tuned_apart(tmp_path):
    double = Doubler(record(tmp_path / "t.csv"), autotune=autotune)
    assert len(double(20)) == len(double(20, out="int32")) == 5
    assert read_mappings(tmp_path / "t.csv") == read_mappings(double.kernel.table)
    assert not Doubler(autotune=autotune)(20, out="int32")
    assert len(Doubler(extra=[triton.Config({"BLOCK": 32})], autotune=autotune)(20)) == 6


def test_a_damaged_table_or_a_closed_folder_costs_a_warning(tmp_path, caplog):
    double = Doubler(autotune=autotune)
    double(20)
    double.kernel.table.write_bytes(b"\0damaged\n1,2\n")
    assert len(Doubler(autotune=autotune)(20)) == 5 and "tuning afresh" in caplog.text
    assert not Doubler(autotune=autotune)(20)
    double = Doubler(autotune=autotune, folder=double.kernel.table / "below a file")
    assert sorted(double(20)) == [*BLOCKS, FAILING] and not double(20)
    assert "will not outlast" in caplog.text


def test_threads_that_meet_a_key_together_tune_it_once(monkeypatch):
    timing, waiting, lock = threading.Event(), threading.Event(), threading.RLock()

    class Watched:
        def __enter__(self):
            if not lock.acquire(blocking=False):
                waiting.set()
                lock.acquire()

        def __exit__(self, *_):
            lock.release()

    def hold():
        timing.set()
        assert waiting.wait(HANG_S)

    monkeypatch.setattr(guided, "_tuning", Watched())
    tiled = Replayed(hold, budget=4)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(tiled, 256)
        assert timing.wait(HANG_S)
        assert pool.submit(tiled, 256).result(HANG_S) == first.result(HANG_S)
    assert len(tiled.timed) == 4


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_rank_waits_for_the_one_that_is_tuning_and_takes_its_result(monkeypatch):
    context = multiprocessing.get_context("fork")
    timing, waiting = context.Event(), context.Event()

    def hold():
        timing.set()
        assert waiting.wait(HANG_S)

    class Watched(history.FileLock):
        def __enter__(self):
            with pytest.raises(TimeoutError):
                self.acquire(blocking=False)
            waiting.set()
            return super().__enter__()

    rank = context.Process(target=Replayed(hold, budget=4), args=[256], daemon=True)
    rank.start()
    assert timing.wait(HANG_S)
    monkeypatch.setattr(history, "FileLock", Watched)
    tiled = Replayed(budget=4)
    tiled(256)
    rank.join(HANG_S)
    assert (rank.exitcode, tiled.timed, len(read_mappings(tiled.kernel.table))) == (0, [], 4)


def test_a_triton_that_lists_before_it_times_is_refused(monkeypatch):
    prune_configs = triton.runtime.Autotuner.prune_configs
    listing = lambda self, keywords: list(prune_configs(self, keywords))  # noqa: E731
    monkeypatch.setattr(triton.runtime.Autotuner, "prune_configs", listing)
    with pytest.raises(hc.HeurcacheError, match="lists its configurations"):
        Replayed()(64)


@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_torch_compile_leaves_the_search_alone():
    tiled = Replayed(budget=8, restore_value=["out"])

    @torch.compile(backend="eager")
    def model(x, size):
        out = x + 1
        tiled.kernel[(1,)](out, size)
        return out * 2

    for size in (64, 64, 128):
        assert model(torch.zeros(1), size).item() == 2 * (1 + tiled.last[1]["block_m"])
    assert len(tiled.timed) == 16
