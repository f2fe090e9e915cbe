"""`heurcache export sglang`."""

from heurcache.cli.export._engine import command_for
from heurcache.families.serving.layer import SGLANG

command = command_for(SGLANG)
