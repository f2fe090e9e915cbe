"""Tests of what `autotune` keeps on disk. A second kernel object stands for a later process."""

import math
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from heurcache.formats.base import ReadOptions
from heurcache.formats.reading import read_datasets
from heurcache.formats.tables.table import read_mappings
from heurcache.triton import autotune, history, record
from heurcache.triton.fingerprint import fingerprint
from tests.triton.kernels import Doubler, Matmul, Stub, tl, torch, triton
from tools import simulate_table

ALL_BLOCKS = [1, 2, 3, 4]
STORED = Path(__file__).parents[1] / "fixtures/triton-history-1"
STORED_PARAMETERS = ["BLOCK", "num_warps", "num_ctas", "num_stages"]
FULL_DISK = triton.runtime.errors.PTXASError("ptxas fatal: No space left on device")
NO_REGISTERS = triton.runtime.errors.PTXASError("ptxas fatal: Insufficient registers (32)")
TOO_LARGE = triton.OutOfResources(2, 1, "shared memory")


def failing(blocks, error):
    """Return a timer that fails on these blocks, by raising `error` or else by returning inf."""

    def timer(block):
        if block in blocks and error is not None:
            raise error
        return math.inf if block in blocks else block

    return timer


def test_the_next_process_times_nothing_and_train_reads_the_table():
    first, second = Matmul(budget=12), Matmul(budget=12)
    assert first(512) == second(512)
    assert not second.times_ms and second.tile == first.tile
    options = ReadOptions("tiled", None, ["N", "dtype"], simulate_table.CONFIG, "time_ms")
    [dataset] = read_datasets([first.kernel.table], options)
    assert sorted(dataset.records[0][2]) == pytest.approx(sorted(first.times_ms))


def test_an_interrupted_search_goes_on_where_it_stopped(caplog):
    def interrupt():
        if len(first.times_ms) == 5:
            raise KeyboardInterrupt

    caplog.set_level("INFO", "heurcache.triton")
    first, second = Matmul(interrupt, budget=8), Matmul(budget=8)
    with pytest.raises(KeyboardInterrupt) as interruption:
        first(512)
    second(512)
    # The traceback still holds the first search's frames, which must not hold the key's lock.
    assert interruption.traceback and "no longer waiting" not in caplog.text
    assert (len(second.times_ms), len(second.kernel.configs_timings)) == (3, 8)
    assert second.launched_time_ms == min(first.times_ms + second.times_ms)


def test_each_mix_of_types_is_tuned_apart_and_recorded_alike(tmp_path):
    double = Doubler(record(tmp_path / "t.csv"), autotune=autotune)
    assert len(double(20)) == len(double(20, out="int32")) == 5
    assert read_mappings(tmp_path / "t.csv") == read_mappings(double.kernel.table)
    assert not Doubler(autotune=autotune)(20, out="int32")


def test_keys_that_a_table_would_confuse_are_tuned_apart():
    keys = ["none", "NA", "None", None, "", "half", "fp16", "1", 1, "01", " a", "a", '"1"', "a\nb"]
    keys += ["=a", "'=a", "true", "1,5", 1.5, (1, 2)]
    first, second = Stub(), Stub()
    assert [key for key in keys if first(key) != ALL_BLOCKS] == []
    assert [key for key in keys if second(key)] == []


def test_configurations_that_a_table_would_confuse_are_each_timed():
    times_ms = {"none": 3, "NA": 1, "half": 2, "fp16": 4}
    first, second = (Stub(times_ms, timer=times_ms.get) for _ in range(2))
    assert first() == sorted(times_ms)
    assert (second(), second.block) == ([], "NA")


def test_a_change_to_the_source_or_the_configurations_starts_a_new_history():
    Stub()()
    assert Stub(source="v2")() == ALL_BLOCKS
    assert Stub([1, 2, 3])() == [1, 2, 3]
    assert Stub()() == []


def test_a_change_to_an_interpreted_kernel_starts_a_new_history():
    def before(key, other, BLOCK: tl.constexpr):
        pass

    def after(key, other, BLOCK: tl.constexpr):
        return

    tables = set()
    for function in (before, after):
        function.__name__ = "kernel"
        tuned = autotune(Stub().kernel.configs, ["key"], do_bench=lambda *_, **__: 1)
        kernel = tuned(triton.jit(function))
        kernel.fn.run = lambda *_, **__: None
        kernel[(1,)](8, 0)
        tables.add(kernel.table)
    assert len(tables) == 2


@pytest.mark.parametrize("target", ["triton.__version__", "environment", "device"])
def test_another_compiler_or_device_starts_a_new_history(monkeypatch, target):
    def use_device(name):
        interface = SimpleNamespace(get_device_name=lambda: name)
        driver = SimpleNamespace(get_device_interface=lambda: interface)
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)

    monkeypatch.delenv("TRITON_INTERPRET")
    use_device("NVIDIA H100 PCIe")
    Stub(arch="sm90")()
    assert Stub(arch="sm90")() == []
    if target == "device":
        use_device("NVIDIA H100 NVL")
    elif target == "environment":
        monkeypatch.setenv("DISABLE_LLVM_OPT", "1")
    else:
        monkeypatch.setattr(target, "99.0")
    assert Stub(arch="sm90")() == ALL_BLOCKS


@pytest.mark.parametrize("is_above", [False, True])
def test_a_change_to_the_heuristics_starts_a_new_history(is_above):
    def launch(multiple):
        wrap = triton.heuristics({"EVEN": lambda arguments: arguments["key"] % multiple == 0})
        stub = Stub(wrap=None if is_above else wrap)
        if is_above:
            stub.kernel = wrap(stub.kernel)
        return stub()

    assert Stub()() == launch(2) == launch(4) == ALL_BLOCKS
    assert Stub()() == launch(2) == launch(4) == []


@pytest.mark.parametrize(
    "template",
    [
        "f = lambda a: a['n'] % {}",
        "LIMIT = {}\nf = lambda a: a['n'] % LIMIT",
        "def helper(n): return triton.cdiv(n, {})\nf = lambda a: helper(a['n'])",
        "class Settings: LIMIT = {}\nf = lambda a: Settings.LIMIT",
        "f = partial(lambda limit, a: a['n'] in limit, frozenset(['a', {}]))",
        "class F:\n def __call__(self, a): return self.limit\nf = F()\nf.limit = {}",
    ],
)
def test_a_fingerprint_changes_only_with_what_the_function_depends_on(template):
    def fingerprint_with(number, prefix=""):
        namespace = {"__name__": "kernels", "triton": triton, "partial": partial}
        exec(prefix + template.format(number), namespace)
        return fingerprint(namespace["f"])

    assert fingerprint_with(2) == fingerprint_with(2, "UNUSED = 1\n") != fingerprint_with(4)


@pytest.mark.parametrize("error", [FULL_DISK, TOO_LARGE, None])
def test_a_run_in_which_everything_fails_is_not_kept(error):
    stub = Stub(timer=failing(ALL_BLOCKS, error))
    assert (stub(), stub.block) == (ALL_BLOCKS, 4)
    assert not stub.kernel.table.exists()
    stub.timer = float
    assert (stub(), stub.block) == (ALL_BLOCKS, 1)


def test_a_key_that_always_fails_is_retried_ever_more_rarely():
    stub = Stub(timer=failing(ALL_BLOCKS, None))
    assert [launch for launch in range(1, 10) if stub()] == [1, 2, 4, 8]


@pytest.mark.parametrize(
    ("error", "failed", "retried"),
    [
        (FULL_DISK, [1], [1]),
        (None, [1, 2, 3], [1, 2, 3]),
        (None, [1], []),
        (TOO_LARGE, [1, 2, 3], []),
        (NO_REGISTERS, [1, 2, 3], []),
    ],
)
def test_the_next_process_retries_only_the_failures_that_may_be_the_machines(
    error, failed, retried
):
    Stub(timer=failing(failed, error))()
    assert Stub()() == retried
    assert Stub()() == []


@pytest.mark.parametrize("wrap", [None, triton.heuristics({"EVEN": lambda _: True})])
def test_a_history_from_the_first_release_is_used(monkeypatch, tmp_path, wrap):
    """In that file, key 8 was tuned, and every compilation failed for key 16."""
    monkeypatch.setattr(triton, "__version__", "3.9.0")
    stub = Stub(folder=shutil.copytree(STORED, tmp_path / "stored"), wrap=wrap)
    if list(stub.kernel.configs[0].all_kwargs()) != STORED_PARAMETERS:
        pytest.skip("this Triton's configurations have other options than the stored ones")
    assert (stub(8), stub.block) == ([], 2)
    assert (stub("none"), stub("NA")) == ([], ALL_BLOCKS)
    assert (stub(16), stub.block) == (ALL_BLOCKS, 1)


def test_a_new_key_reads_only_the_rows_that_are_new(monkeypatch):
    stub, other_process = Stub(), Stub()
    for key in range(1, 11):
        stub(key)
    other_process(11)
    read_new_rows, row_counts = history.HistoryReader.read_new_rows, []

    def count_rows(reader):
        is_replaced, rows = read_new_rows(reader)
        row_counts.append(len(rows))
        return is_replaced, rows

    monkeypatch.setattr(history.HistoryReader, "read_new_rows", count_rows)
    assert (stub(11), stub(12)) == ([], ALL_BLOCKS)
    assert sum(row_counts) == 8


def test_a_file_that_is_deleted_or_replaced_is_forgotten():
    stub = Stub()
    stub(1)
    stub.kernel.table.unlink()
    Stub()(2)
    stub.kernel.cache.clear()
    assert (stub(2), stub(1)) == ([], ALL_BLOCKS)


def test_a_file_as_an_editor_saves_it_is_read_and_a_bad_row_costs_only_that_row(caplog):
    stub = Stub()
    stub()
    header, lost, *rows, torn = stub.kernel.table.read_text().splitlines()
    lines = [header, "", lost[:9], *rows, torn[:-1]]
    stub.kernel.table.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert Stub()() == sorted([stub.timed[0], stub.timed[-1]])
    assert "wrong number of cells" in caplog.text


def test_a_damaged_file_is_moved_aside(caplog):
    stub = Stub()
    stub()
    for _ in range(2):
        stub.kernel.table.write_bytes(b"\0damaged\n1,2\n")
        assert (Stub()(), Stub()()) == (ALL_BLOCKS, [])
    assert "tuning afresh" in caplog.text
    assert len(list(stub.kernel.table.parent.glob("*.damaged"))) == 2


def test_a_folder_that_cannot_be_written_costs_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    stub = Stub(folder=tmp_path / "file/folder")
    assert (stub(torch.float16), stub(torch.float16)) == (ALL_BLOCKS, [])
    assert "will not outlast" in caplog.text
