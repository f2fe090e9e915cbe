"""Tests with a real Dask cluster on loopback, whose workers are separate processes."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from heurcache._runtime.process import Setup, TaskFailed
from heurcache.errors import InvalidInput
from heurcache.formats.timings import read_timings
from heurcache.tuning.pools import open_pool, run_tasks
from tests.toy import HANG_S

distributed = pytest.importorskip("distributed")

WORKER = """
import asyncio, sys
from distributed import Worker

async def serve():
    options = dict(host="127.0.0.1", dashboard=False, dashboard_address="127.0.0.1:0")
    async with Worker(sys.argv[1], nthreads=2, local_directory=sys.argv[2], **options) as worker:
        await worker.finished()

asyncio.run(serve())
"""


@pytest.fixture
def cluster(tmp_path, until):
    """A scheduler. `cluster.add(*devices)` starts workers, which `cluster.started` lists by pid."""
    options = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    cluster = distributed.LocalCluster(
        n_workers=0,
        host="127.0.0.1",
        protocol="tcp",
        dashboard_address=None,
        scheduler_kwargs=options,
    )
    cluster.started = {}

    def add(*devices):
        for device in devices:
            worker = subprocess.Popen(
                [sys.executable, "-c", WORKER, cluster.scheduler_address, tmp_path],
                cwd=Path(__file__).parents[2],
                env=os.environ | {"HEURCACHE_DEVICE": device},
            )
            cluster.started[worker.pid] = worker
        until(lambda: len(cluster.scheduler.workers) == len(cluster.started))

    cluster.add = add
    with cluster:
        yield cluster
        for worker in cluster.started.values():
            worker.kill()
            worker.wait()


def test_a_killed_worker_loses_and_repeats_no_result(
    marker, cluster, cli, workload, until, tmp_path
):
    path, keys = workload(12)
    table = tmp_path / "timings.jsonl"
    cluster.add("box A", "box B")
    command = ["tune", path, "-o", table, "--kernels", "tests.tuning.toys:STALLING"]
    command += ["--scheduler", cluster.scheduler_address]

    def kill_the_stalled_worker():
        until(marker.exists)
        cluster.started[int(marker.read_text().split()[0])].kill()

    with ThreadPoolExecutor(1) as pool:
        killing = pool.submit(kill_the_stalled_worker)
        status, _, err = cli(*command)
        killing.result(HANG_S)
    assert status == 0 and "unlike devices" in err
    rows = [json.loads(line) for line in table.read_text().splitlines()]
    assert sorted((row["problem"], row["kernel"], row["status"]) for row in rows) == sorted(
        (key, kernel, "ok") for key in keys for kernel in ("right", "stalls_once")
    )
    # No problem is split between the two devices.
    devices = {row["device"] for row in rows}
    records = [record for device in devices for record in read_timings(table, device).records]
    assert devices <= {"box A", "box B"} and len(records) == len(keys)

    items = [("a", 1), ["b"], "c"]
    results = run_tasks(repr, items, scheduler=cluster.scheduler_address)
    assert sorted(done.value for done in results) == sorted(map(repr, items))


def test_dasks_own_settings_do_not_reach_the_timing_process(cluster, monkeypatch):
    def seen(scheduler):
        results = run_tasks(os.getenv, list(dasks), scheduler=scheduler)
        return {done.item: done.value for done in results if done.value}

    dasks = pytest.importorskip("dask").config.get("distributed.nanny.pre-spawn-environ")
    for name, value in dasks.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("MKL_NUM_THREADS", "3")
    # The worker starts as under a Dask nanny, on a machine that sets one variable itself.
    cluster.add("box")
    assert seen(cluster.scheduler_address) == seen(None) == {"MKL_NUM_THREADS": "3"}
    for name in dasks:
        monkeypatch.delenv(name)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert seen(cluster.scheduler_address) == {"MKL_NUM_THREADS": "3", "OMP_NUM_THREADS": "1"}


def test_a_cluster_without_workers_ends_the_run(cluster, monkeypatch):
    monkeypatch.setattr("heurcache.tuning.pools._NO_WORKER_S", 0.0)
    monkeypatch.setattr("heurcache.tuning.pools._POLL_S", 0.05)
    with pytest.raises(TaskFailed, match="had no worker"):
        list(run_tasks(abs, [1], scheduler=cluster.scheduler_address))


def test_losing_the_scheduler_ends_the_run(cluster, monkeypatch):
    monkeypatch.setattr("heurcache.tuning.pools._POLL_S", 0.05)
    monkeypatch.setattr("heurcache.tuning.pools._CONNECT_S", 2.0)
    with closing(open_pool(cluster.scheduler_address, Setup())) as pool:
        cluster.close()
        with pytest.raises(TaskFailed, match="lost the Dask scheduler"):
            list(pool.run(abs, [[1]]))


def test_an_address_where_nothing_listens(monkeypatch):
    monkeypatch.setattr("heurcache.tuning.pools._CONNECT_S", 0.2)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        with pytest.raises(InvalidInput, match="no Dask scheduler answers"):
            list(run_tasks(abs, [1], scheduler=f"tcp://127.0.0.1:{ours.getsockname()[1]}"))
