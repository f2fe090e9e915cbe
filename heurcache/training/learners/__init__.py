"""Ways to learn. To add one, subclass `base.Learner` in a folder of its own and list it here."""

from heurcache.training.learners.base import Learner
from heurcache.training.learners.config import ConfigLearner
from heurcache.training.learners.solver import SolverLearner
from heurcache.training.learners.table import TableLearner

# The first that takes a job gets it. The last takes any.
LEARNERS: tuple[type[Learner], ...] = (SolverLearner, ConfigLearner, TableLearner)
