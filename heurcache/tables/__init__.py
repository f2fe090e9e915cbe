"""Tables of timings, as CSV, TSV or JSON Lines."""

from heurcache.tables.table import read_mappings as read_mappings
