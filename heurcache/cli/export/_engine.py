"""The command behind `export vllm` and `export sglang`, which differ only in the engine."""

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
from heurcache.export.engine_target import LayerOptions, target_for
from heurcache.export.serving import rows_for
from heurcache.families.serving.layer import MAX_SIZE
from heurcache.formats.serving.files import rows_text

_HELP = """Write the tuned MoE or block-FP8 GEMM config that {title} looks for.

A shape that the model learnt from gets its tuned rows, and any other gets predictions.

\b
Examples:
  heurcache export {engine} --device "NVIDIA H200" --model config.json --tp 8 -o tuned
  heurcache export {engine} --device MI300X --experts 128 --width 384 --dtype fp8_w8a8 -o tuned
  heurcache export {engine} --device "NVIDIA L40S" --gemm 7168,2048 -o tuned
"""


def _size_option(metavar: str, help: str) -> typer.models.OptionInfo:
    return typer.Option(metavar=metavar, help=help, min=1, max=MAX_SIZE)  # type: ignore[no-any-return]


def command_for(engine: str) -> Callable[..., None]:
    """Return the function that typer turns into the export command for this engine."""

    def command(
        device: Annotated[
            str, typer.Option(metavar="NAME", help="As the GPU reports it, or a file spells it.")
        ],
        output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="The folder.")],
        model: Annotated[
            Path | None, typer.Option(metavar="FILE", help="A Hugging Face config.json.")
        ] = None,
        tp: Annotated[int | None, _size_option("N", "The GPUs that --model is split over.")] = None,
        ep: Annotated[
            bool, typer.Option("--ep", help="Split the experts, not their width.")
        ] = False,
        experts: Annotated[int | None, _size_option("E", "The experts on one GPU.")] = None,
        width: Annotated[int | None, _size_option("N", "An expert's width on one GPU.")] = None,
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
        options = LayerOptions(
            device=device,
            arch=arch,
            model=model,
            tp=tp,
            ep=ep,
            experts=experts,
            width=width,
            gemm=_parse_two_sizes("--gemm", gemm, minimum=1),
            dtype=dtype,
            block_shape=_parse_two_sizes("--block-shape", block_shape, minimum=0),
            per_channel=per_channel,
        )
        name, gpu, notes = target_for(engine, options)
        path, instructions = engines.destination(name, output)
        if os.path.lexists(path) and not force:
            raise InvalidInput(f"{path} exists, and may hold tuned rows. --force replaces it.")
        export = rows_for(name, gpu, _options.open_cache(models))
        write_atomically(path, rows_text(export.rows), replace=force)
        say(f"wrote {path}")
        for note in (*notes, *export.notes, *engines.warnings_for(name, gpu)):
            say(f"  {note}")
        say(instructions)

    command.__doc__ = _HELP.format(engine=engine, title=engines.TITLES[engine])
    return command


def _parse_two_sizes(flag: str, text: str | None, minimum: int) -> tuple[int, int] | None:
    """Read `128,128`, `128x128` or `[128, 128]`."""
    if text is None:
        return None
    match = re.fullmatch(r"[\s\[(]*([0-9]{1,8})\s*[,x ]\s*([0-9]{1,8})[\s\])]*", text)
    if not match or min(int(match[1]), int(match[2])) < minimum:
        raise InvalidInput(f"{flag} takes two sizes such as 128,128, not {brief(text)}")
    return int(match[1]), int(match[2])
