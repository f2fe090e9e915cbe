"""Single functions of vLLM and SGLang, run from their wheels. Neither package is imported."""

import ast
import runpy
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

KERNELS = {
    ("vllm", "fused_moe"): "model_executor/layers/fused_moe/fused_moe.py:fused_moe_kernel",
    ("vllm", "block_gemm"): (
        "model_executor/layers/quantization/utils/fp8_utils.py:_w8a8_triton_block_scaled_mm"
    ),
    ("sglang", "fused_moe"): "kernels/ops/moe/fused_moe_triton_kernels.py:fused_moe_kernel",
    ("sglang", "block_gemm"): "kernels/ops/gemm/fp8_kernel.py:_w8a8_block_fp8_matmul",
}

_HEADER = "from __future__ import annotations\nimport functools, json, os, re\n"
_TRITON = "import triton\nimport triton.language as tl\n"
# Weights are stored with K last, so these strides are 1. All other sizes are multiples of 16.
_UNIT_STRIDES = ("ak", "bk", "cn", "ask", "bsk", "As_k", "Bs_k")
_POINTEES = {"sorted_token_ids_ptr": "i32", "expert_ids_ptr": "i32", "C": "bf16", "c_ptr": "bf16"}
_POINTEES["num_tokens_post_padded_ptr"] = "i32"


class Wheel:
    """`folder` gets the extracted modules, laid out as in the package."""

    def __init__(self, path: Path, folder: Path) -> None:
        self.engine = path.name.partition("-")[0]
        self._archive, self.root = zipfile.ZipFile(path), folder / self.engine

    def functions(self, module: str, *names: str, **given: Any) -> dict[str, Any]:
        """Run these functions' definitions, with `given` in place of what they import."""
        return self._run(module, _HEADER, lambda node: node.name in names, given)

    def assigned(self, module: str, function: str | None, variable: str) -> list[ast.expr]:
        """Return what is assigned to a variable in a function, or with `None` in the module."""
        tree = ast.parse(self._archive.read(f"{self.engine}/{module}"))
        scopes = [node for node in tree.body if getattr(node, "name", None) == function]
        return [
            node.value
            for scope in scopes
            for node in ast.walk(scope)
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == variable
        ]

    def kernel(self, solver: str) -> Any:
        module, _, name = KERNELS[self.engine, solver].partition(":")
        found = self._run(module, _TRITON, lambda node: "triton.jit" in _decorators(node), {})
        return found[name]

    def _run(
        self,
        module: str,
        header: str,
        wanted: Callable[[ast.FunctionDef], bool],
        given: dict[str, Any],
    ) -> dict[str, Any]:
        tree = ast.parse(self._archive.read(f"{self.engine}/{module}"))
        nodes = [node for node in tree.body if isinstance(node, ast.FunctionDef) and wanted(node)]
        for node in nodes:  # No caching, and no tuning.
            node.decorator_list = [d for d in node.decorator_list if ast.unparse(d) == "triton.jit"]
        path = self.root / module
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(header + "\n".join(map(ast.unparse, nodes)) + "\n")
        return runpy.run_path(str(path), given)


def _decorators(node: ast.FunctionDef) -> list[str]:
    return list(map(ast.unparse, node.decorator_list))


def compiled_shared_bytes(
    kernel: Any, arch: str, dtype: str, block: int, config: Mapping[str, Any]
) -> int:
    """Compile an engine's kernel as it would launch it, with `config` as its arguments."""
    import triton
    from triton.backends.compiler import GPUTarget

    fp8 = "fp8e4b8" if arch == "gfx942" else "fp8e4nv"
    a, b = {"fp8_w8a8": (fp8, fp8), "int8_w8a8": ("i8", "i8"), "int8_w8a16": ("bf16", "i8")}.get(
        dtype, ("bf16", "bf16")
    )
    pointees = _POINTEES | {"a_ptr": a, "A": a, "b_ptr": b, "B": b, "As": "fp32", "Bs": "fp32"}
    swaps = arch == "sm90" and a == fp8 and config["BLOCK_SIZE_M"] < 64 <= config["BLOCK_SIZE_N"]
    fixed = {f"stride_{name}": 1 for name in _UNIT_STRIDES} | {"a_desc": None, "b_desc": None}
    fixed |= {"group_n": block, "group_k": block, "top_k": 8, "SPLIT_K": 1, "ROUTER_TOPK": 1}
    stated = fixed | {f"use_{dtype}": True, "SWAP_AB": swaps, "swap_ab": swaps, "even_Ks": True}
    stated = {**stated, "compute_type": triton.language.bfloat16, **config}
    signature, constants, hints = {}, {}, {}
    for place, param in enumerate(kernel.params):
        name = param.name
        if param.is_constexpr or (name in stated and not name.startswith("group_")):
            signature[name] = "constexpr"
            constants[name] = stated.get(name, param.default if param.has_default else False)
        else:
            is_pointer = name in pointees or name.endswith("_ptr")
            signature[name] = f"*{pointees.get(name, 'fp32')}" if is_pointer else "i32"
            hints[place,] = [["tt.divisibility", 16]]
    target = GPUTarget("hip", arch, 64) if arch[0] == "g" else GPUTarget("cuda", int(arch[2:]), 32)
    options = {name: value for name, value in config.items() if name not in signature}
    options.pop("USE_TMA", None)  # The engines take it out before they launch.
    unknown = options.keys() - vars(triton.compiler.make_backend(target).parse_options({})).keys()
    if unknown:
        raise ValueError(f"a launch on {arch} would not take {', '.join(unknown)}")
    source = triton.compiler.ASTSource(kernel, signature, constants, hints)
    return int(triton.compile(source, target, options).metadata.shared)
