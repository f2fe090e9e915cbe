"""Starting the hook in one process of a job."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from heurcache.errors import HeurcacheError
from heurcache.miopen.hook import Hook
from heurcache.miopen.run.tally import TallyWriter


def start(settings: Mapping[str, Any]) -> None:
    """Enable the hook with the settings that `launch` has put in the environment."""
    tally = TallyWriter(Path(settings["tally"]))
    try:
        Hook(
            settings["db"],
            settings["system_db"],
            settings["arch"],
            rehearse=settings["rehearse"],
            observer=tally,
        )
    except HeurcacheError as error:
        tally.on_warning(f"MIOpen runs Find as usual, because {error}")
