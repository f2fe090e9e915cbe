# TEMPORARY: the old names.
from heurcache.training.learners.config.settings import ConfigSettings as Settings
from heurcache.training.learners.config.winner_table import WinnerTable as Contest
from heurcache.training.learners.config.winner_table import solver_requires

__all__ = ["Contest", "Settings", "solver_requires"]
