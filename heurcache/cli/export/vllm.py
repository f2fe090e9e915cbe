"""`heurcache export vllm`."""

from heurcache.cli.export._engine import command_for
from heurcache.families.serving.layer import VLLM

command = command_for(VLLM)
