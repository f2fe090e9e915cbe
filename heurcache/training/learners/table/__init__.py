"""Models of any kernel family, from a table of its timings or winners."""

from heurcache.training.learners.table.records import records_for as records_for
from heurcache.training.learners.table.train import train_table_model as train_table_model
