"""What picks would have cost: scores, baselines, changes and the report."""
