"""`heurcache pack`."""

from pathlib import Path
from typing import Annotated

import typer

from heurcache._runtime.files import check_replaceable, write_atomically
from heurcache.cli._options import ForceOption
from heurcache.cli._output import complain, say
from heurcache.errors import InvalidInput
from heurcache.model import package as hcm
from heurcache.model.model import load_model
from heurcache.ranking.verification import verify


def command(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH...",
            help="Any file of a MIOpen set, two ONNX encoders and JSON metadata, or a folder.",
            show_default=False,
        ),
    ],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="DIR", help="A folder, or one file ending in .hcm."),
    ],
    arch: Annotated[
        str | None,
        typer.Option("--arch", metavar="A", help="The model's arch; gfx942@80 for one CU count."),
    ] = None,
    solver: Annotated[
        str | None,
        typer.Option("--solver", metavar="S", help="The solver whose configurations it ranks."),
    ] = None,
    force: ForceOption = False,
) -> None:
    """Turn MIOpen's model files, or your own ONNX encoders, into verified .hcm files.

    The same input gives the same bytes. Nothing is written unless every model passes its checks.

    \b
    Examples:
      heurcache pack /opt/rocm/share/miopen/db/gfx942.tn.model -o my-models
      heurcache pack input.onnx config.onnx metadata.json -o my-models
    """
    from heurcache.formats.miopen.packing import packages_from

    packages = packages_from(paths, arch, solver)
    to_file = output.suffix == hcm.SUFFIX and not output.is_dir()
    if to_file and len(packages) > 1:
        raise InvalidInput(
            f"the files hold {len(packages)} models, but {output} can hold only one. Give -o a "
            "folder, or choose one model with --arch and --solver."
        )
    verified = []
    for package in packages:
        metadata, data = package.metadata, hcm.pack(package)
        name = hcm.file_name(metadata.device, metadata.solver)
        model = load_model(output if to_file else output / name, data)
        if not force:
            check_replaceable(model.path, "a model file", hcm.looks_like_model)
        verified.append((name, data, model, verify(model)))
    for name, data, model, test_vectors in verified:
        write_atomically(model.path, data)
        say(f"{model.path}: {len(data):,} bytes, {test_vectors} test vectors, {model.digest[:12]}")
        if model.path.name != name:
            complain(f"note: a cache finds this model only under the name {name}")
