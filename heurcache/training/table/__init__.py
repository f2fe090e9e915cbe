"""Models of any kernel family, from a table of its timings or winners."""

from heurcache.training.table.records import records_for as records_for
from heurcache.training.table.train import train_table_model as train_table_model
