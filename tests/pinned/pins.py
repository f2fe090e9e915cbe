"""Helpers that compare the present behaviour with the expected output stored in `golden/`.

These tests use only public names and the command, so that they outlive any refactoring. After a
change that is meant to alter an answer, run the failing test with `REPIN=1` and read the diff.
"""

import json
import lzma
import os
import random
import re
from pathlib import Path

import numpy as np
import pytest

from heurcache import ConvProblem
from heurcache.dispatch import Kernel

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
GOLDEN = Path(__file__).with_name("golden")
SHIPPED = sorted((ROOT / "models").glob("*.hcm"))
CK = "ConvHipImplicitGemmGroupFwdXdlops"
DIRECTIONS = ("forward", "backward_data", "backward_weights")
POINTWISE = [Kernel("pointwise", lambda _, x, w: np.einsum("nchw,kc->nkhw", x, w[:, :, 0, 0]))]

_DECIMAL = re.compile(r"(?<![\w.])-?\d+\.(\d+)(?![\d.])")


def golden(name, found):
    """Return what is pinned under `name`. With `REPIN=1`, pin `found` first."""
    path = GOLDEN / name
    open_file = lzma.open if path.suffix == ".xz" else open
    if os.environ.get("REPIN") == "1":
        with open_file(path, "wt", encoding="utf-8") as file:
            file.write(found if path.suffix == ".txt" else json.dumps(found, indent=1) + "\n")
    with open_file(path, "rt", encoding="utf-8") as file:
        return file.read() if path.suffix == ".txt" else json.load(file)


def assert_holds(found, pinned, where="$"):
    """Assert that the JSON document `found` contains everything that `pinned` does.

    A document may gain fields, and its numbers may differ by a processor's rounding.
    """
    if isinstance(pinned, dict):
        assert not pinned.keys() - found.keys(), where
        for key, value in pinned.items():
            assert_holds(found[key], value, f"{where}.{key}")
    elif isinstance(pinned, list):
        assert len(found) == len(pinned), where
        for index, value in enumerate(pinned):
            assert_holds(found[index], value, f"{where}[{index}]")
    elif isinstance(pinned, float):
        assert found == pytest.approx(pinned, rel=1e-3, abs=1e-4), where
    else:
        assert found == pinned, where


def assert_same_text(found, pinned):
    """Assert that two texts are equal, except that a decimal's last digit may differ by one."""
    assert _DECIMAL.sub("#", found) == _DECIMAL.sub("#", pinned)
    for new, old in zip(_DECIMAL.finditer(found), _DECIMAL.finditer(pinned), strict=True):
        assert float(new[0]) == pytest.approx(float(old[0]), rel=1e-4, abs=1.1 / 10 ** len(old[1]))


def convolutions(count):
    """Return seeded problems of every direction, type and layout, a quarter of them 3-D."""
    source = random.Random(0)

    def pick(*options):
        return options[
            int(source.random() * len(options))
        ]  # Unlike choice(), the same in every Python.

    problems = []
    for index in range(count):
        dims, window = pick(2, 2, 2, 3), pick(1, 1, 3, 3, 3, 5, 7)
        inputs, outputs = pick(3, 32, 64, 96, 256, 1024), pick(16, 64, 128, 320, 512)
        groups = pick(1, 1, 1, 1, 16) if inputs > 3 else 1
        size = pick(7, 14, 28, 56, 112) if dims == 2 else pick(8, 16, 32)
        problems.append(
            ConvProblem(
                (pick(1, 2, 16, 64, 256), inputs, *[size] * dims),
                (outputs, inputs // groups, *[window] * dims),
                stride=pick(1, 1, 2),
                padding=window // 2,
                groups=groups,
                dtype=pick("fp32", "fp16", "bf16"),
                layout=pick("NCHW", "NHWC") if dims == 2 else pick("NCDHW", "NDHWC"),
                direction=DIRECTIONS[index % 3],
            )
        )
    return problems
