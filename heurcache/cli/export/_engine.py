"""The command behind `export vllm` and `export sglang`, which differ only in the engine."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from heurcache._runtime.text import brief
from heurcache.cli import _options
from heurcache.cli._output import say
from heurcache.cli.export._measure import MeasureOption, measure_and_report
from heurcache.errors import InvalidInput
from heurcache.export import engine_folder, engines, package_files
from heurcache.export.config_folder import complete_folder
from heurcache.export.engine_target import LayerOptions, Target, targets_for
from heurcache.families.serving import BLOCK_GEMM, FUSED_MOE
from heurcache.families.serving.layer import MAX_SIZE
from heurcache.formats.serving.files import Rows

_HELP = """Write the tuned MoE and block-FP8 GEMM configs that {title} looks for.

A shape that has been tuned gets its tuned rows, and any other gets predictions.

\b
Examples:
  heurcache export {engine} --log server.log -o tuned
  heurcache export {engine} --device "NVIDIA H200" --model config.json --tp 8 -o tuned
  heurcache export {engine} --device L40S --model config.json --dense -o tuned --install
  heurcache export {engine} --device MI300X --experts 128 --width 384 --dtype fp8_w8a8 -o tuned
"""


def _size_option(metavar: str, help: str) -> typer.models.OptionInfo:
    return typer.Option(metavar=metavar, help=help, min=1, max=MAX_SIZE)  # type: ignore[no-any-return]


def command_for(engine: str) -> Callable[..., None]:
    """Return the function that typer turns into the export command for this engine."""

    def command(
        output: Annotated[
            Path | None, typer.Option("-o", "--output", metavar="DIR", help="The folder.")
        ] = None,
        log: Annotated[
            list[Path] | None,
            typer.Option(metavar="FILE", help="Write each file that this server log misses."),
        ] = None,
        device: Annotated[
            str | None,
            typer.Option(metavar="NAME", help="As the GPU reports it, or a file spells it."),
        ] = None,
        model: Annotated[
            Path | None,
            typer.Option(metavar="FILE", help="A Hugging Face config.json, or its folder."),
        ] = None,
        dense: Annotated[
            bool, typer.Option("--dense", help="Write every block-FP8 GEMM of --model.")
        ] = False,
        tp: Annotated[int | None, _size_option("N", "The GPUs that --model is split over.")] = None,
        ep: Annotated[
            bool, typer.Option("--ep", help="Split the experts, not their width.")
        ] = False,
        experts: Annotated[int | None, _size_option("E", "The experts on one GPU.")] = None,
        width: Annotated[int | None, _size_option("N", "An expert's width on one GPU.")] = None,
        gemm: Annotated[
            list[str] | None,
            typer.Option(metavar="N,K", help="A dense layer's weight on one GPU. Repeatable."),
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
            typer.Option(metavar="A", help="What an unknown GPU is like: H100, sm87, sm90@114."),
        ] = None,
        install: Annotated[
            bool, typer.Option("--install", help="Put the dense configs into the engine's package.")
        ] = False,
        uninstall: Annotated[
            bool, typer.Option("--uninstall", help="Take out all that --install put there.")
        ] = False,
        package: Annotated[
            Path | None,
            typer.Option(metavar="DIR", help="The engine's package. Default: the installed one."),
        ] = None,
        measure: MeasureOption = None,
        force: Annotated[bool, typer.Option("--force", help="Replace an existing file.")] = False,
        models: _options.ModelsOption = None,
    ) -> None:
        options = LayerOptions(
            device=device,
            arch=arch,
            log=tuple(log or ()),
            model=model,
            dense=dense,
            tp=tp,
            ep=ep,
            experts=experts,
            width=width,
            gemm=tuple(_parse_two_sizes("--gemm", text, minimum=1) for text in gemm or ()),
            dtype=dtype,
            block_shape=(
                None if block_shape is None else _parse_two_sizes("--block-shape", block_shape, 0)
            ),
            per_channel=per_channel,
        )
        describes_layers = options != LayerOptions() or measure is not None
        if package is not None and not (install or uninstall):
            raise InvalidInput("--package is for --install and --uninstall")
        if uninstall:
            if describes_layers or install:
                raise InvalidInput("--uninstall takes out all the files: give it only --package")
            _say_all(package_files.uninstall(package_files.dense_folder(engine, package)))
            return
        if output is None:
            raise InvalidInput("give -o with the folder to write to")
        install_folder = package_files.dense_folder(engine, package) if install else None
        if install_folder is not None and not describes_layers:
            paths = package_files.dense_files_in(engine, output)
            _say_all(package_files.install(paths, install_folder))
            return
        _export(engine, options, output, install_folder, force, models, measure)

    command.__doc__ = _HELP.format(engine=engine, title=engines.TITLES[engine])
    return command


def _export(
    engine: str,
    options: LayerOptions,
    folder: Path,
    install_folder: Path | None,
    force: bool,
    models: list[Path] | None,
    minutes: float | None,
) -> None:
    """Write every file that can be written, and then fail if any could not."""
    targets, notes, failures = targets_for(engine, options)
    has_dense = any(target.name.solver == BLOCK_GEMM for target in targets)
    if install_folder is not None and targets and not has_dense:
        raise InvalidInput(
            "--install is for dense GEMMs' files. The engine reads MoE files from the folder that "
            f"{engines.VARIABLES[engine]} names."
        )
    measurable_count = sum(map(engine_folder.is_measurable, targets))
    if minutes is not None and targets and not measurable_count:
        raise InvalidInput("--measure times only MoE layers, not dense GEMMs or _down files")
    cache = _options.open_cache(models)

    def time_on_gpu(target: Target, rows: Rows, path: Path) -> Rows:
        return measure_and_report(
            target.name,
            target.gpu,
            cache,
            rows,
            minutes=(minutes or 0) / measurable_count,
            folder=folder,
            path=path,
            force=force,
            hidden=target.hidden,
            top_k=target.top_k,
            total_experts=target.total_experts,
        )

    measure = None if minutes is None else time_on_gpu
    written: list[Target] = []
    # A `_down` file may repeat the rows of the file without that ending, so it comes after it.
    for target in sorted(targets, key=lambda target: target.name.down):
        try:
            file = engine_folder.write_target(target, folder, cache, force=force, measure=measure)
        except InvalidInput as error:
            spelling = target.path_in(folder).name
            failures.append(str(error) if spelling in str(error) else f"{spelling}: {error}")
            continue
        written.append(target)
        _say_all([f"wrote {file.path}", *(f"  {note}" for note in file.notes)])

    if written:
        if any(target.name.solver == FUSED_MOE for target in written):
            notes += complete_folder(engine, folder, cache)
        _say_all(notes)
        if install_folder is not None:
            paths = [t.path_in(folder) for t in written if t.name.solver == BLOCK_GEMM]
            _say_all(package_files.install(paths, install_folder))
        is_installed = install_folder is not None
        _say_all(engine_folder.instructions(engine, written, folder, is_installed=is_installed))
    if len(failures) > 1:
        failures.insert(0, f"{len(failures)} files were not written:")
    if failures:
        raise InvalidInput("\n  ".join(failures))


def _say_all(lines: list[str]) -> None:
    for line in lines:
        say(line)


def _parse_two_sizes(flag: str, text: str, minimum: int) -> tuple[int, int]:
    """Read `128,128`, `128x128` or `[128, 128]`."""
    match = re.fullmatch(r"[\s\[(]*([0-9]{1,8})\s*[,x ]\s*([0-9]{1,8})[\s\])]*", text)
    if not match or min(int(match[1]), int(match[2])) < minimum:
        raise InvalidInput(f"{flag} takes two sizes such as 128,128, not {brief(text)}")
    return int(match[1]), int(match[2])
