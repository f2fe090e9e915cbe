"""Build examples/rank.cpp, and compare its answers with Python's for each shipped model.

    micromamba create -p DIR -c conda-forge onnxruntime-cpp
    python tools/check/cpp.py DIR

The exit status is 0 if all answers agree, and 1 if they do not.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import heurcache as hc
from heurcache.cache.locate import available
from heurcache.errors import NothingToRank
from heurcache.export.onnx import standalone_graph
from heurcache.model.model import network_of
from heurcache.ranking.ranker import Ranker
from heurcache.ranking.ranking import rows_of
from heurcache.ranking.reasons import ReasonKind
from tools.resnet50_layers import layers

ROOT = Path(__file__).resolve().parents[2]
TOLERANCE = 1e-3


class Comparison(NamedTuple):
    """How many scores were compared, and the largest errors of a score and of a log time."""

    scores: int
    score_error: float
    log_time_error: float


def problems_for(model: hc.Model) -> list[Any]:
    """Return the model's own test problems, and for convolutions ResNet-50's layers too."""
    network = network_of(model)
    # The problems are repeated so that the example has work for all of its threads.
    problems = [check["problem"] for check in network.metadata.checks] * 16
    if network.family.name == "conv":
        problems += [layer.problem for batch in (1, 13, 110) for layer in layers(batch)]
    return problems


def build_example(onnxruntime_folder: Path, program: Path) -> None:
    headers = next(onnxruntime_folder.glob("include/**/onnxruntime_cxx_api.h")).parent
    libraries, source = onnxruntime_folder / "lib", ROOT / "examples" / "rank.cpp"
    compiling = ["-std=c++20", "-O2", "-Wall", "-pthread", f"-I{headers}", str(source)]
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lonnxruntime"]
    subprocess.run(["g++", *compiling, *linking, "-o", str(program)], check=True)


def run_example(program: Path, model: hc.Model, problems: list[Any]) -> list[Any]:
    """Return an array for each problem. Its first row has the scores, and a second the times."""
    network, graph = network_of(model), program.with_suffix(".onnx")
    graph.write_bytes(standalone_graph(model))
    rows = network.input.rows([network.accept(problem) for problem in problems])
    text = "".join(" ".join(map(repr, row)) + "\n" for row in rows.tolist())
    lines = subprocess.check_output([program, graph], input=text, text=True).splitlines()
    return [np.array(line.split(), float).reshape(-1, len(model.candidates)) for line in lines]


def compare(program: Path, model: hc.Model) -> Comparison:
    """Compare the example's answers with Python's.

    The exported graph leaves some things to its caller, so the comparison allows for them: moving a
    measured winner up, moving the last resort down, placing the solvers that the model has no score
    for, and the lower bound on a time.
    """
    network, ranker, problems = network_of(model), Ranker(model), problems_for(model)
    rules = network.input.family.rules
    score_errors, log_time_errors = [], [0.0]
    for problem, outputs in zip(problems, run_example(program, model, problems), strict=True):
        try:
            ranking = ranker.rank(problem)
        except NothingToRank:
            continue
        for place, (index, row) in enumerate(zip(ranking.order, rows_of(ranking), strict=True)):
            kernel = network.kernel(row.name)
            if row.reason_kind is ReasonKind.UNSCORED or (place == 0 and ranking.measured):
                continue
            if not rules.is_last_resort(kernel):
                score_errors.append(abs(outputs[0, index] - row.score))
            if place == 0 and row.time_ms:
                (min_ms,) = rules.min_times_ms(model.arch, [kernel], network.accept(problem))
                log_time_errors.append(abs(np.log(max(outputs[1, index], min_ms) / row.time_ms)))
    return Comparison(len(score_errors), max(score_errors, default=np.inf), max(log_time_errors))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "prefix", type=Path, metavar="DIR", help="the folder with onnxruntime's include and lib"
    )
    prefix = parser.parse_args().prefix.resolve()
    cache, status = hc.ModelCache([ROOT / "models"]), 0
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "rank")
        build_example(prefix, program)
        for arch, solver in available(cache.folders):
            model = cache.get_model(str(arch), solver)
            scores, score_error, log_time_error = compare(program, model)
            print(
                f"{model.path.name}: {scores:,} scores within {score_error:.1e}, "
                f"times within {log_time_error:.1e}"
            )
            if not max(score_error, log_time_error) <= TOLERANCE:  # A NaN fails too.
                status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
