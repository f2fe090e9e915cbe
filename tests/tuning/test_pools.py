import os
import sys
import time
from contextlib import closing
from functools import partial

import pytest

from heurcache._runtime.process import Setup, TaskFailed
from heurcache.errors import InvalidInput
from heurcache.tuning.pools import open_pool, run_tasks


def test_each_item_comes_back_once_with_its_value_or_error():
    results = list(run_tasks(int, ["1", "x", "3", "1"], workers=2))
    assert sorted((done.item, done.value) for done in results if not done.error) == [
        ("1", 1),
        ("1", 1),
        ("3", 3),
    ]
    (failed,) = (done for done in results if done.error)
    assert failed.item == "x" and str(failed.error).startswith("ValueError: invalid literal")


def test_a_process_is_replaced_only_when_it_hangs_or_dies():
    with closing(open_pool(None, Setup(os.getpid, timeout=0.1))) as pool:
        (first,) = pool.survey()
        (hung,) = pool.run(time.sleep, [[999]])
        assert (hung.machine, hung.error.kind) == (first, "timeout")
    with closing(open_pool(None, Setup(os.getpid))) as pool:
        (raised,) = pool.run(sys.exit, [[3]])
        (died,) = pool.run(os._exit, [[3]])
        (fine,) = pool.run(abs, [[-3]])
    assert (raised.error.kind, died.error.kind, fine.value) == ("error", "crash", 3)
    assert raised.machine == died.machine != fine.machine
    for pid in (first, fine.machine):
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_a_failure_to_prepare_ends_the_run():
    pool = open_pool(None, Setup(partial(int, "x")), workers=2)
    with closing(pool), pytest.raises(TaskFailed, match="could not start: ValueError"):
        list(pool.run(abs, [[1]]))


def test_a_scheduler_without_dask_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(InvalidInput, match=r"pip install .*\[dask\]"):
        open_pool("", Setup())
