"""The pytest plugin with which `triton_tests.py` runs Triton's tests.

It supplies the fixtures that those tests expect, swaps the autotuner, and notes each outcome.
"""

import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest
import torch

import heurcache.triton

HAS_GPU = torch.cuda.is_available()
_results: dict[str, dict[str, Any]] = {}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--autotuner", choices=["triton", "heurcache"])
    parser.addoption("--results", type=Path)


def pytest_configure() -> None:
    if HAS_GPU:
        return
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported.
    import triton.testing

    triton.testing.do_bench = _time_on_cpu
    triton.runtime.driver.set_active(SimpleNamespace(get_benchmarker=lambda: _time_on_cpu))


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    result = _result_of(report.nodeid)
    if not report.passed:
        result.update(outcome=report.outcome, details=report.longreprtext)


def pytest_sessionfinish(session: pytest.Session) -> None:
    session.config.getoption("results").write_text(json.dumps(_results))


@pytest.fixture(autouse=True)
def _swap_autotuner(
    request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch, tmp_path: Path
) -> None:
    def autotune(*positional: Any, **keywords: Any) -> Any:
        _result_of(request.node.nodeid)["decorated"] = True
        # Each test gets an empty history, as Triton's tests expect every kernel to be new.
        return heurcache.triton.autotune(*positional, **{**keywords, "folder": tmp_path})

    if request.config.getoption("autotuner") == "heurcache":
        monkeypatch.setattr("triton.autotune", autotune)


@pytest.fixture
def device() -> str:
    return "cuda" if HAS_GPU else "cpu"


@pytest.fixture
def fresh_knobs() -> Iterator[Any]:
    from triton import knobs

    with knobs.autotuning.scope():
        yield knobs


@pytest.fixture
def fresh_triton_cache(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> str:
    monkeypatch.setenv("TRITON_CACHE_DIR", folder := str(tmp_path / "triton"))
    return folder


def _result_of(node_id: str) -> dict[str, Any]:
    name = node_id.partition("::")[2]
    return _results.setdefault(name, {"outcome": "passed", "decorated": False})


def _time_on_cpu(
    call: Callable[[], object], *_: Any, quantiles: Sequence[float] | None = None, **__: Any
) -> float | list[float]:
    start = time.perf_counter()
    call()
    time_ms = 1000 * (time.perf_counter() - start)
    return [time_ms] * len(quantiles) if quantiles else time_ms
