"""Judging a model's picks against measured records.

`judging` works out what each pick would have cost, and `scoring` sums those outcomes up as figures.
`nearest` and `fixed_order` are the baselines that a model should beat. `comparison` and `changes`
are what `heurcache eval` and `heurcache diff` show, and `report` and `page` draw the HTML report.
"""
