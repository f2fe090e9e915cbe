"""The learners, one for each kind of model.

To add one, subclass `base.Learner` in a folder of its own, and list it in `LEARNERS`.
"""

from heurcache.training.learners.base import Learner
from heurcache.training.learners.config import ConfigLearner
from heurcache.training.learners.solver import SolverLearner
from heurcache.training.learners.table import TableLearner

# A job goes to the first learner whose `takes` accepts it. The last one accepts every job.
LEARNERS: tuple[type[Learner], ...] = (SolverLearner, ConfigLearner, TableLearner)
