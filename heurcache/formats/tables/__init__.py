"""Tables of timings, as CSV, TSV or JSON Lines."""
