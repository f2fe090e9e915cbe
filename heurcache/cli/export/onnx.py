"""`heurcache export onnx`."""

from pathlib import Path
from typing import Annotated

import typer

from heurcache._runtime.files import check_replaceable, write_atomically
from heurcache.cli import _options
from heurcache.cli._output import complain, say
from heurcache.errors import InvalidInput


def command(
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="FILE", help="The .onnx file to write.")
    ],
    arch: _options.ArchOption = None,
    solver: _options.SolverOption = None,
    models: _options.ModelsOption = None,
    force: _options.ForceOption = False,
) -> None:
    """Write a model as one ONNX graph: a problem's fields in, each candidate's score and time out.

    \b
    Example:
      heurcache export onnx --arch MI300X -o gfx942.onnx
    """
    from heurcache.export.onnx import is_standalone_graph, standalone_graph

    if _options.is_model_file(output.name):
        raise InvalidInput(f"-o: {output} is named like a model file. End the name in .onnx.")
    if not force:
        check_replaceable(output, "an ONNX export", is_standalone_graph)
    cache = _options.open_cache(models)
    model = cache.get_model(_options.choose_arch(arch, cache), solver)
    write_atomically(output, standalone_graph(model))
    say(f"wrote {output}: {len(model.input_params)} fields, {len(model.candidates)} candidates")
    complain(
        "note: the graph scores every candidate. Which of them can run, errata and measured "
        "winners are left to the caller."
    )
