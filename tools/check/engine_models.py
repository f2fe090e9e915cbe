"""Check `--model` and `--dense` against every MoE architecture of vLLM and SGLang. It needs no GPU.

    pip download --no-deps -d wheels vllm sglang
    pip install transformers compressed-tensors pydantic msgspec cachetools cbor2 cloudpickle \\
        einops loguru pillow psutil pyzmq requests
    python -m tools.check.engine_models wheels WORK [--only REGEX]

Each engine's own code builds each architecture in block FP8 on PyTorch's meta device, as the first
of four H200s, with and without expert parallelism. The sizes of the layers that it builds must be
those in the names that heurcache gives. WORK keeps the builds, so a second run only compares.
An architecture that cannot be built is listed with the cause. Exit status: 0 all agree, 1 not.
"""

import argparse
import json
import multiprocessing
import re
import signal
import sys
import zipfile
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from heurcache.errors import InvalidInput
from heurcache.export.engine_target import LayerOptions, Targets, targets_for
from tools.check import engine_builds, engine_configs

TP = 4
MAX_BUILD_SECONDS = 300
_BLOCK_FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
# Families without experts, which are built for the sake of `--dense`.
_DENSE_ARCHITECTURES = (
    *("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"),
    "Qwen3_5ForConditionalGeneration",
)
_SPLITS = {"tp": False, "ep": True}
_MAX_CAUSE_CHARS = 200
_MAX_ATTEMPTS = 6


def in_child(function: Callable[..., None], *arguments: Any) -> None:
    """Call a function in a forked process, which keeps the imports made so far."""
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join()


def build_all(engine: str, site: Path, work: Path, only: str) -> None:
    sys.path.insert(0, str(site))
    engine_builds.import_engine(engine)
    for architecture in (*engine_configs.moe_architectures(engine), *_DENSE_ARCHITECTURES):
        if re.search(only, architecture) and not (work / architecture).exists():
            with suppress(Exception):  # Imported here, what models share is imported only once.
                engine_builds.model_class(engine, architecture)
            in_child(build_one, engine, architecture, work / architecture)


def build_one(engine: str, architecture: str, folder: Path) -> None:
    """Leave in `folder` a config, and for each split either its layers or the cause of failure."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        config = engine_configs.config_for(engine, architecture)
    except Exception as error:
        _record_failure(folder / "tp.json", error)
        return
    if "expert" not in json.dumps(config) and architecture not in _DENSE_ARCHITECTURES:
        return
    attempt: dict[str, Any] | None = config | {"quantization_config": _BLOCK_FP8}
    for _ in range(_MAX_ATTEMPTS):
        if attempt is None:
            break
        (folder / "config.json").write_text(json.dumps(attempt))
        built = _built(engine, architecture, folder, "tp")
        attempt = engine_configs.with_missing_key(attempt, built.get("failure", ""))
    if built.get("moe"):
        _built(engine, architecture, folder, "ep")


def _built(engine: str, architecture: str, folder: Path, split: str) -> Any:
    result = folder / f"{split}.json"
    _record_failure(result, TimeoutError("the build crashed or took too long"))
    in_child(_build_split, engine, architecture, folder, split)
    return json.loads(result.read_text())


def _build_split(engine: str, architecture: str, folder: Path, split: str) -> None:
    signal.alarm(MAX_BUILD_SECONDS)
    try:
        layers = engine_builds.build(engine, architecture, folder, TP, _SPLITS[split])
    except Exception as error:
        _record_failure(folder / f"{split}.json", error)
        return
    result: dict[str, Any] = {"moe": sorted(layers.moe), "dense": sorted(layers.dense)}
    if layers.failure is not None:
        result["failure"] = _cause(layers.failure)
    (folder / f"{split}.json").write_text(json.dumps(result))


def _record_failure(path: Path, error: Exception) -> None:
    path.write_text(json.dumps({"failure": _cause(error)}))


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:_MAX_CAUSE_CHARS]


def compare(engine: str, folder: Path) -> dict[str, tuple[str, str]]:
    """Return a verdict and its detail for each check of one architecture."""
    verdicts = {}
    for split, ep in _SPLITS.items():
        if not (path := folder / f"{split}.json").exists():
            continue
        built = json.loads(path.read_text())
        options = LayerOptions(engine_builds.DEVICE, model=folder, tp=TP, ep=ep)
        if "failure" in built and not built.get("moe"):
            verdicts[split] = ("not built", built["failure"])
            continue
        if built["moe"]:
            theirs = {(e, n, tuple(block), top_k, k) for e, n, block, top_k, k in built["moe"]}
            verdicts[split] = _verdict(engine, options, theirs, _moe_layers)
        if not ep and "failure" in built:
            verdicts["dense"] = ("not built", built["failure"])
        elif not ep and (built["moe"] or folder.name in _DENSE_ARCHITECTURES):
            shapes = set(map(tuple, built["dense"]))
            verdicts["dense"] = _verdict(engine, options._replace(dense=True), shapes, _shapes)
    return verdicts


def _verdict(
    engine: str, options: LayerOptions, theirs: set[Any], sizes_of: Callable[[Targets], set[Any]]
) -> tuple[str, str]:
    try:
        targets = targets_for(engine, options)
    except InvalidInput as error:
        return "refused", str(error).partition(": ")[2][:_MAX_CAUSE_CHARS]
    ours = sizes_of(targets)
    if ours == theirs:
        return "agrees", ""
    is_admitted = any("may have others" in note for note in targets.notes) and ours < theirs
    detail = f"only the engine has {sorted(theirs - ours)}, only we have {sorted(ours - theirs)}"
    return "incomplete, and says so" if is_admitted else "DIFFERS", detail


def _moe_layers(targets: Targets) -> set[Any]:
    return {
        (name.experts, name.n, (name.block_n, name.block_k), file.top_k, file.hidden)
        for file in targets.files
        for name in [file.name]
    }


def _shapes(targets: Targets) -> set[Any]:
    return {(file.name.n, file.name.k) for file in targets.files}


def report(engine: str, work: Path, only: str) -> bool:
    """Print each check that does not agree, and the counts. Return whether none differs."""
    counts: Counter[tuple[str, str]] = Counter()
    for folder in sorted(work.iterdir()):
        if re.search(only, folder.name):
            for check, (verdict, detail) in compare(engine, folder).items():
                counts[check, verdict] += 1
                if detail:
                    print(f"{engine} {folder.name} {check}: {verdict}: {detail}")
    for (check, verdict), count in sorted(counts.items()):
        print(f"{engine} {check}: {count} {verdict}")
    return bool(counts) and all(verdict != "DIFFERS" for _, verdict in counts)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("wheels", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", default="", metavar="REGEX", help="the architectures to check")
    options = parser.parse_args()
    all_agree = True
    for engine in ("vllm", "sglang"):
        if not (paths := sorted(options.wheels.glob(f"{engine}-*.whl"))):
            parser.error(f"{options.wheels} holds no wheel of {engine}")
        root = options.work.absolute() / "-".join(paths[-1].name.split("-")[:2])
        if not (root / "site").exists():
            with zipfile.ZipFile(paths[-1]) as wheel:
                members = [name for name in wheel.namelist() if not name.endswith((".so", "cubin"))]
                wheel.extractall(root / "site", members)
        (root / "models").mkdir(exist_ok=True)
        in_child(build_all, engine, root / "site", root / "models", options.only)
        all_agree &= report(engine, root / "models", options.only)
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
