"""Rebuild the shipped `cpu` model from the timings that `heurcache tune` measured.

Usage: python tools/cpu_model.py [TIMINGS] [-o DIR]
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from heurcache.devices.names import Arch
from heurcache.formats.timings import read_timings
from heurcache.ranking.verification import save
from heurcache.training.learners.base import TrainingJob
from heurcache.training.pipeline import train

TOOLS = Path(__file__).resolve().parent
# A shared machine's timings are noisy, and longer training learns the noise.
SETTINGS = {"steps": 300}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("timings", nargs="?", type=Path, default=TOOLS / "cpu-timings.jsonl.xz")
    parser.add_argument("-o", "--output", type=Path, default=TOOLS.parent / "models")
    options = parser.parse_args(arguments)
    timings = read_timings(options.timings)
    credit = (
        f"Measured with heurcache tune on {timings.device_name}. Some layers' shapes come "
        "from the workloads of ROCm/MIOpen, AMD-AGI/diffusion-models-inference and "
        "iree-org/iree-turbine"
    )
    package = train(TrainingJob(Arch("cpu"), credit=credit, settings=SETTINGS), [timings])
    print(save(package, options.output))
    for entry in package.metadata.held_out:
        print(entry["summary"])


if __name__ == "__main__":
    main()
