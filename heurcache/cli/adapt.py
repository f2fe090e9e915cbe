"""`heurcache adapt`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from heurcache._runtime.text import counted
from heurcache.cli import _miopen
from heurcache.cli._output import complain, report_datasets, say, showing_progress

if TYPE_CHECKING:
    from heurcache.evaluation.scoring import Figures
    from heurcache.miopen.adapt.one_model import ModelReport

_VERDICTS = {
    "new": "kept the new model",
    "incumbent": "kept the present model, which is no worse",
    "fixed order": "wrote no model, since a fixed order does better",
    "too few records": "too few to train on and to test",
}


def command(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE...]", help="More databases, such as other nodes' user ones."),
    ] = None,
    db: _miopen.DbOption = None,
    system_db: _miopen.SystemDbOption = None,
    arch: _miopen.ArchOption = None,
    name: _miopen.NameOption = None,
) -> None:
    """Learn models for your MIOpen and your GPU, from the databases that are on your disk.

    The models are kept in MIOpen's user folder, where `run` and `export miopen` find them. It takes
    up to a quarter of an hour, uses no GPU, and needs the train extra.

    \b
    Examples:
      heurcache adapt
      heurcache adapt node*/gfx942130.*.ufdb.txt
    """
    from heurcache.miopen.adapt.run import Listener, adapt
    from heurcache.miopen.installation import Installation

    installation = Installation.find(db, system_db or (), arch, name)
    if not installation.system_databases:
        complain(f"note: no system database of {installation.device.name} was found (--system-db)")
    listener = Listener(report_datasets, showing_progress, _say_model)
    folder = adapt(installation, files or (), listener)
    if folder is None:
        say(f"nothing new to learn for {installation.name}")
    elif any(folder.iterdir()):
        say(f"adapted to {installation.name}, in {folder.parent}")
    else:
        say(f"no model was written for {installation.name}")


def _say_model(report: "ModelReport") -> None:
    subject = f"configurations of {report.solver}" if report.solver else "solvers"
    say(f"{subject}, from {counted(report.records, 'record')}: {_VERDICTS[report.verdict]}")
    for scores in report.scores:
        figure = "the tuned one is first" if report.solver else "slowdown"
        rivals = {
            "new model": scores.new,
            "present model": scores.incumbent,
            "fixed order": scores.fixed_order,
            "nearest problem": scores.nearest,
        }
        listed = ", ".join(f"{name} {_figure(of)}" for name, of in rivals.items() if of is not None)
        say(f"  {counted(scores.new.records, 'record')} of held-out layers in {scores.data}")
        say(f"    {figure}: {listed}")


def _figure(figures: "Figures") -> str:
    if figures.slowdown is None:
        return f"{figures.top1:.0%} (in the first five {figures.top5:.0%})"
    return f"{figures.slowdown:.1%}"
