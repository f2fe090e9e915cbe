"""Build examples/rank.cpp, and compare its answers with Python's for each shipped model.

    micromamba create -p DIR -c conda-forge onnxruntime-cpp
    python tools/check/cpp.py DIR

Exit status: 0 if all agree, 1 if not.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import heurcache as hc
from heurcache.cache.locate import available
from heurcache.errors import NothingToRank
from heurcache.export.onnx import standalone_graph
from heurcache.model.model import network_of
from heurcache.ranking.ranker import Ranker
from tools.resnet50_layers import layers

ROOT = Path(__file__).resolve().parents[2]
TOLERANCE = 1e-3


def problems_for(model: hc.Model) -> list[Any]:
    """Return the model's own test problems, and for convolutions ResNet-50's layers too."""
    network = network_of(model)
    problems = [check["problem"] for check in network.metadata.checks] * 16
    if network.family.name == "conv":
        problems += [layer.problem for batch in (1, 13, 110) for layer in layers(batch)]
    return problems


def largest_errors(program: Path, model: hc.Model) -> tuple[int, float, float]:
    """Return the count of scores compared, and the largest errors of a score and of a log time."""
    network, problems = network_of(model), problems_for(model)
    graph = program.with_suffix(".onnx")
    graph.write_bytes(standalone_graph(model))
    rows = network.input.rows([network.accept(problem) for problem in problems])
    text = "".join(" ".join(map(repr, row)) + "\n" for row in rows.tolist())
    lines = subprocess.check_output([program, graph], input=text, text=True).splitlines()
    ranker, scores, times = Ranker(model), [], [0.0]
    for problem, line in zip(problems, lines, strict=True):
        try:
            ranking = ranker.rank(problem)
        except NothingToRank:
            continue
        values = np.array(line.split(), float).reshape(-1, len(model.candidates))
        family, kernels = network.input.family, list(map(network.kernel, ranking.names))
        # Measured winners, the last resort and peak rates are the caller's part.
        kept = [not family.rules.is_last_resort(kernel) for kernel in kernels]
        kept[0] &= not ranking.measured
        scores += list(abs(values[0, ranking.order] - ranking.scores)[kept])
        if not ranking.measured and ranking.times_ms and (first := ranking.times_ms[0]):
            [least] = family.rules.min_times_ms(model.arch, kernels[:1], network.accept(problem))
            times.append(abs(np.log(max(values[1, ranking.order[0]], least) / first)))
    return len(scores), max(scores, default=np.inf), max(times)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "prefix", type=Path, metavar="DIR", help="holds onnxruntime's include and lib"
    )
    prefix = parser.parse_args().prefix.resolve()
    headers = next(prefix.glob("include/**/onnxruntime_cxx_api.h")).parent
    cache, agree = hc.ModelCache([ROOT / "models"]), True
    with tempfile.TemporaryDirectory() as folder:
        program, library = Path(folder, "rank"), prefix / "lib"
        build = [
            "g++",
            "-std=c++20",
            "-O2",
            "-Wall",
            "-pthread",
            str(ROOT / "examples" / "rank.cpp"),
        ]
        build += [f"-I{headers}", f"-L{library}", f"-Wl,-rpath,{library}", "-lonnxruntime"]
        subprocess.run([*build, "-o", str(program)], check=True)
        for arch, solver in available(cache.folders):
            model = cache.get_model(str(arch), solver)
            count, score, time = largest_errors(program, model)
            agree &= max(score, time) <= TOLERANCE
            print(
                f"{model.path.name}: {count:,} scores within {score:.1e}, times within {time:.1e}"
            )
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
