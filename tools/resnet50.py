"""Run ResNet-50 through the dispatcher, check its logits against torch's, and print the profile.

Needs the extra `resnet`. Exits with 1 if a result is wrong. Examples:

  python tools/resnet50.py
  python tools/resnet50.py --batch 4 --attach --compile inductor
  python tools/resnet50.py --batch 16 --soak 3 --hang-after layer2.0.conv1:layer2.0.conv3
  python tools/resnet50.py --batch 20 --soak 50 --layers layer4.0.conv1:layer4.1.conv3
"""

import argparse
import json
import logging
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import nn

from heurcache import ConvProblem, HeurcacheError, InvalidInput
from heurcache._runtime.files import write_atomically
from heurcache.dispatch import Deadlines, Dispatcher, Kernel
from heurcache.dispatch.kernels import builtin_kernels
from tools.resnet50_networks import NAMES, Array, Network, Reference, trail

REPOSITORY = "timm/resnet50.a1_in1k"
TOLERANCE = 1e-3  # Of the reference's largest value. Winograd rounds the most.
NEVER = threading.Event()  # What a hung kernel waits for.


class FaultyDevice:
    """One kernel hangs for ever whenever a thread runs `sequence`, and never for a layer alone.

    It is the first kernel to meet the sequence. Until `reset`, every other run stalls, then fails.
    """

    def __init__(self, sequence: Sequence[str]) -> None:
        self._sequence = tuple(sequence)
        self._lock = threading.Lock()
        self._wedge: threading.Event | None = None
        self.culprit: str | None = None
        self.resets = self.cut_short = 0

    def wrap(self, kernel: Kernel) -> Kernel:
        return replace(kernel, run=partial(self._run, kernel))

    def reset(self) -> None:
        with self._lock:
            self.resets += 1
            if self._wedge is not None:
                self._wedge.set()
            self._wedge = None

    def _run(self, kernel: Kernel, problem: ConvProblem, x: Array, w: Array) -> Any:
        triggered = trail.get()[-len(self._sequence) :] == self._sequence
        with self._lock:
            wedge = self._wedge
            hangs = wedge is None and triggered and self.culprit in (None, kernel.name)
            if hangs:
                self.culprit, self._wedge = kernel.name, threading.Event()
            self.cut_short += wedge is not None
        if hangs:
            NEVER.wait()
        if wedge is not None:
            wedge.wait()
            raise RuntimeError("the device was reset")
        return kernel.run(problem, x, w)


def load_reference(options: argparse.Namespace) -> Reference:
    torch.manual_seed(options.seed)
    reference = Reference(shrink=8 if options.small else 1)
    if options.small:  # Fit the norms to the random weights, or the logits would ignore the input.
        for _ in range(30):
            reference(torch.randn(8, 3, 32, 32))
    else:
        from huggingface_hub import hf_hub_download
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        try:
            path = options.weights or hf_hub_download(REPOSITORY, "model.safetensors")
            reference.load_state_dict(load_file(path))
        except (OSError, RuntimeError, SafetensorError) as error:
            source = options.weights or REPOSITORY
            raise InvalidInput(f"{source}: no ResNet-50 weights: {str(error)[:300]}") from error
    return reference.eval()


def error_of(found: Array, expected: Array) -> float:
    """Return the largest difference as a share of the largest value; infinite if not a number."""
    share = float(np.abs(found - expected).max() / np.abs(expected).max())
    return share if share == share else float("inf")


def check_batch(
    options: argparse.Namespace, reference: Reference, net: Network, batch: int
) -> bool:
    size = 32 if options.small else 224
    x = np.random.default_rng(options.seed).standard_normal((batch, 3, size, size), np.float32)
    taken: dict[str, tuple[Array, Array]] = {}  # Each chosen layer's input and output.

    def take(name: str, _: nn.Module, inputs: Any, output: torch.Tensor) -> None:
        taken[name] = (inputs[0].numpy(), output.numpy())

    hooks = [
        reference.get_submodule(n).register_forward_hook(partial(take, n)) for n in options.layers
    ]
    expected = reference(torch.from_numpy(x)).numpy()
    for hook in hooks:
        hook.remove()

    def one_loop() -> float:
        if not taken:
            return error_of(net.logits(x), expected)
        return max(error_of(net.conv(name, a), b) for name, (a, b) in taken.items())

    worst = soak(one_loop, options.soak, options.threads) if options.soak else 0.0
    began = perf_counter()
    logits = net.logits(x)
    took, error = perf_counter() - began, error_of(logits, expected)
    agree = int((logits.argmax(1) == expected.argmax(1)).sum())
    right = max(worst, error) <= TOLERANCE
    print(
        f"batch {batch}: {'right' if right else 'WRONG'}; logits off by {error:.1e} of the "
        f"largest, top class equal for {agree} of {batch}, {took:.2f} s"
    )
    return right


def check_attached(
    options: argparse.Namespace, reference: Reference, dispatcher: Dispatcher, batch: int
) -> bool:
    """Compare the torch module with its layers attached against itself, eager and without them."""
    size = 32 if options.small else 224
    generator = torch.Generator().manual_seed(options.seed)
    x = torch.randn(batch, 3, size, size, generator=generator, requires_grad=True)
    labels = torch.randint(1000, [batch], generator=generator)

    def step(module: Callable[..., Any]) -> list[Array]:
        with torch.enable_grad():
            logits = module(x)
            loss = nn.functional.cross_entropy(logits, labels)
            gradients = torch.autograd.grad(loss, [x, *reference.parameters()])
        return [one.detach().numpy() for one in (logits, *gradients)]

    def calls() -> int:
        return sum(op["runs"] for op in json.loads(dispatcher.profile.json())["summary"])

    module: Callable[..., Any] = reference
    expected, allowed = step(reference), TOLERANCE
    if options.compile:
        # A compiler rounds otherwise, which flips a few ReLUs and so moves some gradients.
        module = torch.compile(reference, backend=options.compile, fullgraph=True)
        own = max(map(error_of, step(module), expected))
        allowed = max(TOLERANCE, 2 * own)
        print(f"batch {batch}: compiling alone moves torch's own gradients by at most {own:.1e}")
    before = calls()
    with dispatcher.attach(reference):
        logits, *gradients = map(error_of, step(module), expected)
    right = logits <= TOLERANCE and max(gradients) <= allowed and calls() - before == len(NAMES)
    print(
        f"batch {batch}: {'right' if right else 'WRONG'}; {calls() - before} layers dispatched, "
        f"logits off by {logits:.1e} of the largest, {len(gradients)} gradients by at most "
        f"{max(gradients):.1e}"
    )
    return right


def soak(one_loop: Callable[[], float], loops: int, threads: int) -> float:
    with ThreadPoolExecutor(threads, "soak") as pool:
        worst = max(pool.map(lambda _: one_loop(), range(loops * threads)))
    print(f"soak: {loops * threads} loops on {threads} threads, off by at most {worst:.1e}")
    return worst


def layer_names(text: str) -> list[str]:
    """Read a list of names and of ranges FIRST:LAST."""
    names: list[str] = []
    for part in text.split(","):
        first, _, last = part.strip().partition(":")
        last = last or first
        if not {first, last} <= set(NAMES) or NAMES.index(first) > NAMES.index(last):
            raise argparse.ArgumentTypeError(f"{part!r} is no layer or run of: {', '.join(NAMES)}")
        names += NAMES[NAMES.index(first) : NAMES.index(last) + 1]
    return names


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is below 1")
    return int(text)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--batch", type=count, nargs="+", default=[16, 20, 32], help="default: 16 20 32")
    add("--weights", type=Path, help=f"a safetensors file; default: download {REPOSITORY}")
    add("--small", action="store_true", help="an eighth as wide, 32x32 input, random weights")
    add("--attach", action="store_true", help="attach the torch module, and check gradients too")
    add("--compile", metavar="BACKEND", help="with --attach: under torch.compile, e.g. inductor")
    add("--soak", type=count, default=0, metavar="LOOPS", help="loop first, this often a thread")
    add("--threads", type=count, default=4, help="of the soak; default: 4")
    add("--layers", type=layer_names, default=[], metavar="FIRST:LAST", help="soak only these")
    add("--hang-after", type=layer_names, metavar="LAYERS", help="hang at this sequence's end")
    add("--deadline", type=float, default=5.0, help="a kernel's, with --hang-after; default: 5 s")
    add("--state-dir", type=Path, help="keep the quarantine here")
    add("--trace", type=Path, help="write a Chrome trace here")
    add("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    if options.layers and not options.soak:
        parser.error("--layers needs --soak")
    if options.compile and not options.attach:
        parser.error("--compile needs --attach")
    if options.attach and (options.soak or options.hang_after):
        parser.error("--soak and --hang-after run the numpy network, not --attach")
    return options


@torch.no_grad()
def run(options: argparse.Namespace) -> bool:
    device = FaultyDevice(options.hang_after) if options.hang_after else None
    if device is None:
        dispatcher = Dispatcher(state_dir=options.state_dir)
    else:
        dispatcher = Dispatcher(
            kernels=map(device.wrap, builtin_kernels()),
            deadlines=Deadlines(options.deadline, 10, 10 * options.deadline + 60),
            reset=device.reset,
            state_dir=options.state_dir,
        )
    reference = load_reference(options)
    check = partial(check_batch, options, reference, Network(reference, dispatcher))
    if options.attach:
        check = partial(check_attached, options, reference, dispatcher)
    verdicts = list(map(check, options.batch))
    print("", dispatcher.profile.summary(), "", dispatcher.profile.tree(), sep="\n")
    if options.trace:
        write_atomically(options.trace, dispatcher.profile.chrome_trace())
    if device is not None:
        print(
            f"\nhung: {device.culprit or 'nothing, since the sequence never ran'}; resets: "
            f"{device.resets}; runs stalled by it: {device.cut_short}; quarantined: "
            f"{', '.join(sorted(dispatcher.quarantined)) or 'nothing'}"
        )
        verdicts.append(device.culprit in dispatcher.quarantined)
    return all(verdicts)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return 0 if run(parse(arguments)) else 1
    except HeurcacheError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    logging.basicConfig(format="%(levelname)s: %(message)s")
    sys.exit(main())
