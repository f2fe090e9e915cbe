"""Check `export vllm` and `export sglang` against the engines' own code. It needs no GPU.

    pip download --no-deps -d wheels vllm sglang
    python tools/check/engines.py wheels [--compiles N]

Each case is exported, and then loaded by the engine's loader, taken from its wheel. The N rows that
need most shared memory are compiled with Triton, as arguments of the engine's kernel: none may need
more than heurcache's rule says, or than the GPU has. Exit status: 0 all agree, 1 some do not.

`engine_models.py` checks the names that `--model` and `--dense` give.
"""

import argparse
import contextlib
import io
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import Mock, patch

from heurcache import cli
from heurcache.devices.shared_memory import tile_bytes
from heurcache.families.serving.launch import TILE
from heurcache.families.serving.layer import BITS, HALF, gpu_for
from tools.check.engine_wheels import Wheel, compiled_shared_bytes


class Case(NamedTuple):
    """`device` is as the driver reports it; `sizes` are (E, N), or a dense layer's (N, K)."""

    device: str
    sizes: tuple[int, int]
    dtype: str = HALF
    block: int = 0
    solver: str = "fused_moe"


CASES = (
    Case("NVIDIA A100-SXM4-80GB", (48, 2560)),
    Case("NVIDIA A100-SXM4-80GB", (12, 5120), "int8_w8a16"),
    Case("NVIDIA H100 80GB HBM3", (8, 3584)),
    Case("NVIDIA H200 NVL", (96, 1024), "fp8_w8a8"),
    Case("NVIDIA H200", (256, 256), "fp8_w8a8", 128),
    Case("NVIDIA H20-3e", (5120, 3072), "fp8_w8a8", 128, "block_gemm"),
    Case("NVIDIA L40S", (24, 1536), "fp8_w8a8", 128),
    Case("NVIDIA B200", (48, 2560)),
    Case("AMD Instinct MI300X", (48, 2560)),
    Case("AMD Instinct MI300X", (96, 1024), "fp8_w8a8", 128),
    Case("AMD Instinct MI325X", (5120, 3072), "fp8_w8a8", 128, "block_gemm"),
    Case("AMD Instinct MI355X", (48, 2560), "fp8_w8a8"),
)


def export(engine: str, case: Case, folder: Path) -> tuple[Path, str]:
    """Run the command, and return the one file that it wrote with what it said."""
    (a, b), is_moe = case.sizes, case.solver == "fused_moe"
    words = ["export", engine, "--device", case.device, "-o", str(folder), "--dtype", case.dtype]
    words += ["--experts", str(a), "--width", str(b)] if is_moe else ["--gemm", f"{a},{b}"]
    words += ["--block-shape", f"{case.block},{case.block}"]
    with contextlib.redirect_stdout(io.StringIO()) as said, contextlib.suppress(SystemExit):
        cli.main(words)
    [path] = re.findall("^wrote (.*)", said.getvalue(), re.MULTILINE)
    return Path(path), said.getvalue()


def loader(wheel: Wheel, case: Case) -> Callable[..., Any]:
    """Return the engine's function that finds and reads such a file."""
    import triton

    given: dict[str, Any] = {"logger": Mock(), "log_info_on_rank0": Mock(), "triton": triton}
    if wheel.engine == "sglang":
        given["get_device_name"], given["_is_cuda"] = lambda: case.device, "AMD" not in case.device
        given["torch"] = Mock(**{"_dynamo.is_compiling.return_value": False})
        given["get_exec"] = lambda: Mock(**{"deterministic.enable_deterministic_inference": False})
        moe = "srt/layers/moe/moe_runner/triton_utils/fused_moe_triton_config.py"
        dense = "kernels/ops/gemm/fp8_kernel.py"
    else:
        platforms = Mock(**{"current_platform.get_device_name.return_value": case.device})
        sys.modules["vllm.platforms"] = platforms
        name = "get_device_name_as_file_name"
        given[name] = wheel.functions("utils/platform_utils.py", name)[name]
        folder = os.environ.get("VLLM_TUNED_CONFIG_FOLDER")
        given["envs"] = Mock(VLLM_BATCH_INVARIANT=False, VLLM_TUNED_CONFIG_FOLDER=folder)
        moe = "model_executor/layers/fused_moe/fused_moe.py"
        dense = "model_executor/layers/quantization/utils/fp8_utils.py"
    is_moe = case.solver == "fused_moe"
    names = (
        ["get_moe_configs", "get_config_file_name"] if is_moe else ["get_w8a8_block_fp8_configs"]
    )
    found: Callable[..., Any] = wheel.functions(moe if is_moe else dense, *names, **given)[names[0]]
    return found


def loaded(wheel: Wheel, case: Case, path: Path, said: str) -> Any:
    """Do as the command's last lines say, and return what the engine then reads."""
    if case.solver != "fused_moe":
        (wheel.root.parent / said.split()[-1]).mkdir(parents=True, exist_ok=True)
        words = ["export", wheel.engine, "--install", "-o", str(path.parent)]
        with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(SystemExit):
            cli.main([*words, "--package", str(wheel.root)])
        return loader(wheel, case)(*case.sizes, case.block, case.block)
    [(variable, value)] = re.findall(r"^  export (\w+)=(.*)", said, re.MULTILINE)
    with patch.dict(os.environ, {variable: value}):
        dtype = None if case.dtype == HALF else case.dtype
        return loader(wheel, case)(*case.sizes, dtype, case.block, case.block)


def check(wheel: Wheel, case: Case, folder: Path, compiles: int) -> bool:
    path, said = export(wheel.engine, case, folder)
    rows = {int(m): row for m, row in json.loads(path.read_text()).items()}
    is_right = loaded(wheel, case, path, said) == rows
    print(f"{wheel.engine} {path.name}: {'loaded' if is_right else 'NOT LOADED AS WRITTEN'}")
    gpu = gpu_for(case.device)

    def by_rule(row: dict[str, int]) -> int:
        m, n, k = map(row.get, TILE)
        return int(tile_bytes(gpu.arch, (m, n, k), row["num_stages"], BITS[case.dtype]))

    distinct = {json.dumps(row | {"GROUP_SIZE_M": 0}): row for row in rows.values()}
    for row in sorted(distinct.values(), key=by_rule, reverse=True)[:compiles]:
        needs = compiled_shared_bytes(
            wheel.kernel(case.solver), gpu.arch, case.dtype, case.block, row
        )
        fits = needs <= by_rule(row) <= gpu.shared_bytes
        sizes = f"compiled {needs}, rule {by_rule(row)}, limit {gpu.shared_bytes}"
        print(f"  {gpu.arch} {list(row.values())}: {sizes}{'' if fits else '  WRONG'}", flush=True)
        is_right &= fits
    return bool(is_right)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("wheels", type=Path)
    parser.add_argument("--compiles", type=int, default=2, metavar="N")
    options = parser.parse_args()
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        for engine in ("vllm", "sglang"):
            if not (paths := sorted(options.wheels.glob(f"{engine}-*.whl"))):
                parser.error(f"{options.wheels} holds no wheel of {engine}")
            wheel = Wheel(paths[-1], Path(scratch, "site"))
            for number, case in enumerate(CASES):
                folder = Path(scratch, f"{engine}-{number}")
                results.append(check(wheel, case, folder, options.compiles))
    print(f"{sum(results)} of {len(results)} cases agree")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
