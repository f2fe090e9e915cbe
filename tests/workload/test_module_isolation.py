"""`Workload.from_module` must leave the program that it traces exactly as it was."""

import contextlib
import functools
import multiprocessing
import os
import random
import signal
import subprocess
import threading

import pytest

from heurcache import InvalidInput
from heurcache._runtime import forked_call
from heurcache.workload import Workload

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from tests.cache.helpers import needs_fork  # noqa: E402
from tests.workload.networks import UNet, unet_counts  # noqa: E402

pytestmark = needs_fork

X = torch.ones(2, 3, 12, 12)


@pytest.mark.parametrize("fails", [False, True])
def test_no_fake_stays_in_a_cache_on_a_class_or_in_the_module(fails):
    @functools.lru_cache
    def cached_table(size):
        return torch.ones(size)

    class Net(nn.Conv2d):
        class_table = None

        def forward(self, x):
            if Net.class_table is None:
                Net.class_table = torch.ones(12)
            self.last_input = x
            y = super().forward(x)
            y += cached_table(12)
            y += Net.class_table
            return y.sum().item() if fails else y

    net = Net(3, 4, 1)
    with pytest.raises(InvalidInput) if fails else contextlib.nullcontext():
        Workload.from_module(net, X)
    assert Net.class_table is None and not hasattr(net, "last_input")
    assert cached_table.cache_info().currsize == 0
    if not fails:
        torch.testing.assert_close(net(X), nn.Conv2d.forward(net, X) + 2)


class Trainer:
    def __init__(self):
        torch.manual_seed(0)
        self.net, self.steps = UNet(), 0
        self.optimiser = torch.optim.Adam(self.net.parameters(), lr=0.1)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimiser, 1)

    def step(self, x):
        self.optimiser.zero_grad()
        loss = self.net(x + torch.rand(12)).square().mean()
        loss.backward()
        self.optimiser.step()
        self.scheduler.step()
        self.steps += 1
        return loss


def test_training_goes_on_as_if_its_step_had_never_been_traced():
    def train(trace):
        trainer = Trainer()
        for _ in range(2):  # The optimiser has no state at first, and then has real state.
            if trace:
                found = Workload.from_module(trainer.step, X, training=True)
                assert found.counts == unet_counts(training=True)
            trainer.step(X)
        return trainer.net.state_dict(), trainer.scheduler.get_last_lr(), trainer.steps

    torch.testing.assert_close(train(trace=True), train(trace=False), rtol=0, atol=0)


def test_open_files_pipes_and_shared_memory_are_left_alone(tmp_path):
    conv, counter = nn.Conv2d(3, 4, 1), multiprocessing.Value("i", 7)
    receiver, sender = multiprocessing.Pipe()
    (tmp_path / "sizes").write_bytes(b"123")
    with open(tmp_path / "sizes", "rb", buffering=0) as sizes, open(tmp_path / "log", "w") as log:
        sizes.read(1)
        log.write("before\n")

        def step(x):
            counter.value += 1
            sender.send("a message")
            print("traced", file=log, flush=True)
            return conv(x.repeat(int(sizes.read(1)) * counter.value, 1, 1, 1))

        (problem,) = Workload.from_module(step, X).counts
        assert problem.input_shape[0] == 2 * 2 * 8
        assert (sizes.read(), counter.value, receiver.poll()) == (b"23", 7, False)
    assert (tmp_path / "log").read_text() == "before\n"


@pytest.mark.parametrize(
    "change",
    [
        lambda path: torch.save({"weights": X}, path),
        lambda path: path.write_text("new"),
        os.remove,
        lambda path: subprocess.run(["rm", path]),
    ],
    ids=["torch.save", "write", "remove", "a program"],
)
def test_a_step_that_would_change_a_file_is_refused(tmp_path, change):
    (path := tmp_path / "checkpoint.pt").write_text("old")
    with pytest.raises(InvalidInput, match=r"it tries to .*tracing must change nothing"):
        Workload.from_module(change, path)
    assert path.read_text() == "old"


def test_the_trace_sees_the_programs_random_numbers_and_does_not_use_them_up():
    conv, state = nn.Conv2d(3, 4, 1), random.getstate()
    found = Workload.from_module(lambda: conv(torch.empty(random.randint(1, 10**6), 3, 1, 1)))
    assert random.getstate() == state
    assert [problem.input_shape[0] for problem in found.counts] == [random.randint(1, 10**6)]


def test_waiting_for_a_thread_that_the_fork_lacks_is_an_error(monkeypatch):
    monkeypatch.setattr(forked_call, "MAX_IDLE_S", 0.2)
    with pytest.raises(InvalidInput, match="seems to wait for another thread"):
        Workload.from_module(threading.Event().wait)


def test_a_module_that_ends_its_process_is_an_error_and_runs_no_signal_handler(capfd):
    previous = signal.signal(signal.SIGUSR1, lambda *_: print("handled", flush=True))
    try:
        with pytest.raises(InvalidInput, match=f"died of signal {signal.SIGUSR1:d}"):
            Workload.from_module(signal.raise_signal, signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert capfd.readouterr().out == ""


def test_where_no_fork_can_trace_a_copy_is_traced_in_a_new_interpreter(monkeypatch):
    monkeypatch.delattr(os, "fork")
    trainer = Trainer()
    trainer.step(X)

    def step(x):
        return Trainer.step(trainer, x)

    with torch.autocast("cpu", torch.float16):
        found = Workload.from_module(step, X, training=True)
    assert found.counts == unet_counts(training=True, dtype="fp16")
    assert "a copy was traced" in found.notes[0] and trainer.steps == 1

    trainer.lock = threading.Lock()
    with pytest.raises(InvalidInput, match=r"cannot fork.*cannot be copied"):
        Workload.from_module(step, X, training=True)
