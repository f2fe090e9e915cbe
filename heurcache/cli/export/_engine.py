"""What `export vllm` and `export sglang` share, which is all but the engine's name."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from heurcache._runtime.files import write_atomically
from heurcache._runtime.text import brief
from heurcache.cli import _options
from heurcache.cli._output import say
from heurcache.errors import InvalidInput
from heurcache.export import engines
from heurcache.export.model_config import ModelConfig, Quantisation
from heurcache.export.serving import rows_for
from heurcache.families.serving.layer import MAX_SIZE, SGLANG, dtype_named
from heurcache.formats.serving.files import Name, rows_text

_HELP = """Write the tuned MoE or block-FP8 GEMM config that {title} looks for.

A shape that the model learnt from gets its tuned rows, and any other gets predictions.

\b
Examples:
  heurcache export {engine} --device "NVIDIA H200" --model config.json --tp 8 -o tuned
  heurcache export {engine} --device MI300X --experts 128 --width 384 --dtype fp8_w8a8 -o tuned
  heurcache export {engine} --device "NVIDIA L40S" --gemm 7168,2048 -o tuned
"""
_DENSE = Quantisation("fp8_w8a8", (128, 128))


def _size(metavar: str, help: str) -> typer.models.OptionInfo:
    return typer.Option(metavar=metavar, help=help, min=1, max=MAX_SIZE)  # type: ignore[no-any-return]


def command_for(engine: str) -> Callable[..., None]:
    def command(
        device: Annotated[
            str, typer.Option(metavar="NAME", help="As the GPU reports it, or a file spells it.")
        ],
        output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="The folder.")],
        model: Annotated[
            Path | None, typer.Option(metavar="FILE", help="A Hugging Face config.json.")
        ] = None,
        tp: Annotated[int | None, _size("N", "The GPUs that --model is split over.")] = None,
        ep: Annotated[
            bool, typer.Option("--ep", help="Split the experts, not their width.")
        ] = False,
        experts: Annotated[int | None, _size("E", "The experts on one GPU.")] = None,
        width: Annotated[int | None, _size("N", "An expert's width on one GPU.")] = None,
        gemm: Annotated[
            str | None, typer.Option(metavar="N,K", help="A dense layer's weight on one GPU.")
        ] = None,
        dtype: Annotated[
            str | None, typer.Option(metavar="T", help="Such as fp8_w8a8. Default: 16-bit floats.")
        ] = None,
        block_shape: Annotated[
            str | None, typer.Option(metavar="BN,BK", help="The block that shares one scale.")
        ] = None,
        per_channel: Annotated[
            bool, typer.Option("--per-channel", help="Weights have a scale for each channel.")
        ] = False,
        arch: Annotated[
            str | None,
            typer.Option(metavar="A", help="What an unknown --device is like: H100, sm90@114."),
        ] = None,
        force: Annotated[bool, typer.Option("--force", help="Replace an existing file.")] = False,
        models: _options.ModelsOption = None,
    ) -> None:
        ways = [model, experts or width, gemm]
        if sum(way is not None for way in ways) != 1 or (experts is None) != (width is None):
            raise InvalidInput("give --model config.json, or --experts E --width N, or --gemm N,K")
        if model is None and (tp or ep):
            raise InvalidInput("--tp and --ep split a --model; other sizes are those on one GPU")
        gpu, k = engines.find_gpu(device, arch), None
        notes: list[str] = []
        stated = _DENSE if gemm else Quantisation()
        if model is not None:
            config = ModelConfig(model / "config.json" if model.is_dir() else model)
            experts, width, notes = config.experts(engine, gpu, tp or 1, ep)
            stated = _restated(config, dtype)
        if gemm is not None:
            width, k = _pair("--gemm", gemm, 1)
        block = stated.block if block_shape is None else _pair("--block-shape", block_shape, 0)
        name = Name(
            engine,
            engines.device_in_names(engine, device, gemm is None, arch is not None),
            width or 0,
            experts,
            k,
            stated.dtype if dtype is None else dtype_named(dtype),
            *(block if all(block) else (0, 0)),
            per_channel=engine == SGLANG and gemm is None and (per_channel or stated.per_channel),
        )
        if model is not None and engine == SGLANG and name.dtype == "int4_w4a16":
            name = name._replace(n=name.n // 2)  # It counts bytes, of two weights each.
        engines.check_read(name)
        path, usage = engines.place(name, output)
        if os.path.lexists(path) and not force:
            raise InvalidInput(f"{path} exists, and may hold tuned rows. --force replaces it.")
        export = rows_for(name, gpu, _options.open_cache(models))
        write_atomically(path, rows_text(export.rows), replace=force)
        say(f"wrote {path}")
        for note in (*notes, *export.notes, *engines.doubts(name, gpu)):
            say(f"  {note}")
        say(usage)

    command.__doc__ = _HELP.format(engine=engine, title=engines.TITLES[engine])
    return command


def _restated(config: ModelConfig, dtype: str | None) -> Quantisation:
    """With another --dtype than the model's own, nothing of its quantisation holds."""
    try:
        stated = config.quantisation()
    except InvalidInput:
        if dtype is None:
            raise
        return Quantisation()
    return stated if dtype is None or dtype_named(dtype) == stated.dtype else Quantisation()


def _pair(flag: str, text: str, least: int) -> tuple[int, int]:
    match = re.fullmatch(r"[\s\[(]*([0-9]{1,8})\s*[,x ]\s*([0-9]{1,8})[\s\])]*", text)
    if not match or min(map(int, match.groups())) < least:
        raise InvalidInput(f"{flag} takes two sizes such as 128,128, not {brief(text)}")
    return int(match[1]), int(match[2])
