"""Run ResNet-50 through the dispatcher, check its logits against torch's, and print the profile.

It needs the extra `resnet`. The exit status is 1 if a result is wrong. Examples:

  python tools/resnet50.py
  python tools/resnet50.py --batch 4 --attach --compile inductor
  python tools/resnet50.py --batch 16 --soak 3 --hang-after layer2.0.conv1:layer2.0.conv3
  python tools/resnet50.py --batch 20 --soak 50 --layers layer4.0.conv1:layer4.1.conv3
"""

import argparse
import json
import logging
import math
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import nn

from heurcache import HeurcacheError, InvalidInput
from heurcache._runtime.files import write_atomically
from heurcache.dispatch import Deadlines, Dispatcher
from heurcache.dispatch.kernels import builtin_kernels
from tools.resnet50_faults import FaultyDevice
from tools.resnet50_networks import LAYER_NAMES, Array, Network, Reference

REPOSITORY = "timm/resnet50.a1_in1k"
# The error allowed, as a share of the reference's largest value. Winograd's kernels round the most.
TOLERANCE = 1e-3


def load_reference(options: argparse.Namespace) -> Reference:
    torch.manual_seed(options.seed)
    reference = Reference(shrink=8 if options.small else 1)
    if options.small:
        # Fit the batch norms to the random weights. Otherwise the logits would ignore the input.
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


def relative_error(found: Array, expected: Array) -> float:
    """Return the largest difference as a share of the largest value, or infinity for a NaN."""
    share = float(np.abs(found - expected).max() / np.abs(expected).max())
    return math.inf if math.isnan(share) else share


def check_numpy_network(
    options: argparse.Namespace, reference: Reference, network: Network, batch: int
) -> bool:
    """Compare the numpy network's logits with torch's, after a soak if the options ask for one."""
    size = 32 if options.small else 224
    x = np.random.default_rng(options.seed).standard_normal((batch, 3, size, size), np.float32)
    expected, layer_tensors = run_reference(reference, x, options.layers)

    def run_loop() -> float:
        if not layer_tensors:
            return relative_error(network.logits(x), expected)
        return max(
            relative_error(network.conv(name, layer_input), layer_output)
            for name, (layer_input, layer_output) in layer_tensors.items()
        )

    soak_error = soak(run_loop, options.soak, options.threads) if options.soak else 0.0
    started = perf_counter()
    logits = network.logits(x)
    seconds = perf_counter() - started
    error = relative_error(logits, expected)
    same_class = int((logits.argmax(1) == expected.argmax(1)).sum())
    is_right = max(soak_error, error) <= TOLERANCE
    print(
        f"batch {batch}: {'right' if is_right else 'WRONG'}; logits off by {error:.1e} of the "
        f"largest, top class equal for {same_class} of {batch}, {seconds:.2f} s"
    )
    return is_right


def run_reference(
    reference: Reference, x: Array, names: Sequence[str]
) -> tuple[Array, dict[str, tuple[Array, Array]]]:
    """Return torch's logits, and the input and output of each of the layers in `names`."""
    layer_tensors: dict[str, tuple[Array, Array]] = {}

    def keep(name: str, _: nn.Module, inputs: Any, output: torch.Tensor) -> None:
        layer_tensors[name] = (inputs[0].numpy(), output.numpy())

    hooks = [
        reference.get_submodule(name).register_forward_hook(partial(keep, name)) for name in names
    ]
    logits = reference(torch.from_numpy(x)).numpy()
    for hook in hooks:
        hook.remove()
    return logits, layer_tensors


def check_attached(
    options: argparse.Namespace, reference: Reference, dispatcher: Dispatcher, batch: int
) -> bool:
    """Check that attaching the dispatcher changes neither the module's logits nor its gradients."""
    size = 32 if options.small else 224
    generator = torch.Generator().manual_seed(options.seed)
    x = torch.randn(batch, 3, size, size, generator=generator, requires_grad=True)
    labels = torch.randint(1000, [batch], generator=generator)

    def logits_and_gradients(module: Callable[..., Any]) -> list[Array]:
        with torch.enable_grad():
            logits = module(x)
            loss = nn.functional.cross_entropy(logits, labels)
            gradients = torch.autograd.grad(loss, [x, *reference.parameters()])
        return [tensor.detach().numpy() for tensor in (logits, *gradients)]

    def dispatched_runs() -> int:
        return sum(entry["runs"] for entry in json.loads(dispatcher.profile.json())["summary"])

    module: Callable[..., Any] = reference
    expected, gradient_tolerance = logits_and_gradients(reference), TOLERANCE
    if options.compile:
        # Compiled code rounds differently, which flips a few ReLUs and so moves some gradients.
        module = torch.compile(reference, backend=options.compile, fullgraph=True)
        drift = max(map(relative_error, logits_and_gradients(module), expected))
        gradient_tolerance = max(TOLERANCE, 2 * drift)
        print(f"batch {batch}: compiling alone moves torch's own gradients by at most {drift:.1e}")
    runs_before = dispatched_runs()
    with dispatcher.attach(reference):
        logit_error, *gradient_errors = map(relative_error, logits_and_gradients(module), expected)
    runs = dispatched_runs() - runs_before
    is_right = (
        logit_error <= TOLERANCE
        and max(gradient_errors) <= gradient_tolerance
        and runs == len(LAYER_NAMES)
    )
    print(
        f"batch {batch}: {'right' if is_right else 'WRONG'}; {runs} layers dispatched, "
        f"logits off by {logit_error:.1e} of the largest, {len(gradient_errors)} gradients by at "
        f"most {max(gradient_errors):.1e}"
    )
    return is_right


def soak(run_loop: Callable[[], float], loops: int, threads: int) -> float:
    """Call `run_loop` `loops` times for each thread, and return the largest error that it gave."""
    with ThreadPoolExecutor(threads, "soak") as pool:
        error = max(pool.map(lambda _: run_loop(), range(loops * threads)))
    print(f"soak: {loops * threads} loops on {threads} threads, off by at most {error:.1e}")
    return error


def layer_names(text: str) -> list[str]:
    """Read layers' names and ranges such as FIRST:LAST, separated by commas."""
    names: list[str] = []
    for part in text.split(","):
        first, _, last = part.strip().partition(":")
        last = last or first
        in_range = []
        if first in LAYER_NAMES and last in LAYER_NAMES:
            in_range = LAYER_NAMES[LAYER_NAMES.index(first) : LAYER_NAMES.index(last) + 1]
        if not in_range:
            known = ", ".join(LAYER_NAMES)
            raise argparse.ArgumentTypeError(f"{part!r} is no layer or range of: {known}")
        names += in_range
    return names


def positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is below 1")
    return int(text)


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--batch", type=positive_int, nargs="+", default=[16, 20, 32], help="default: 16 20 32")
    add("--weights", type=Path, help=f"a safetensors file; default: download {REPOSITORY}")
    add("--small", action="store_true", help="an eighth as wide, 32x32 input, random weights")
    add("--attach", action="store_true", help="attach the torch module, and check gradients too")
    add("--compile", metavar="BACKEND", help="with --attach: under torch.compile, e.g. inductor")
    add(
        "--soak",
        type=positive_int,
        default=0,
        metavar="LOOPS",
        help="first run this many loops on each thread",
    )
    add("--threads", type=positive_int, default=4, help="the threads of the soak; default: 4")
    add(
        "--layers",
        type=layer_names,
        default=[],
        metavar="FIRST:LAST",
        help="soak only these layers",
    )
    add(
        "--hang-after",
        type=layer_names,
        metavar="LAYERS",
        help="make a kernel hang at the end of this sequence of layers",
    )
    add(
        "--deadline",
        type=float,
        default=5.0,
        help="the seconds that a kernel may take, with --hang-after; default: 5",
    )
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
    """Run the checks that the options ask for, and return whether all of them passed."""
    device = FaultyDevice(options.hang_after) if options.hang_after else None
    if device is None:
        dispatcher = Dispatcher(state_dir=options.state_dir)
    else:
        dispatcher = Dispatcher(
            kernels=map(device.wrap, builtin_kernels()),
            deadlines=Deadlines(
                kernel=options.deadline, cleanup=10, call=10 * options.deadline + 60
            ),
            reset=device.reset,
            state_dir=options.state_dir,
        )
    reference = load_reference(options)
    check = partial(check_numpy_network, options, reference, Network(reference, dispatcher))
    if options.attach:
        check = partial(check_attached, options, reference, dispatcher)
    verdicts = list(map(check, options.batch))
    print("", dispatcher.profile.summary(), "", dispatcher.profile.tree(), sep="\n")
    if options.trace:
        write_atomically(options.trace, dispatcher.profile.chrome_trace())
    if device is not None:
        print(
            f"\nhung: {device.culprit or 'nothing, since the sequence never ran'}; resets: "
            f"{device.resets}; runs stalled by it: {device.stalled_runs}; quarantined: "
            f"{', '.join(sorted(dispatcher.quarantined)) or 'nothing'}"
        )
        verdicts.append(device.culprit in dispatcher.quarantined)
    return all(verdicts)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return 0 if run(parse_options(arguments)) else 1
    except HeurcacheError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    logging.basicConfig(format="%(levelname)s: %(message)s")
    sys.exit(main())
