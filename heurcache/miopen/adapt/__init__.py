"""`heurcache adapt`: models for one build of MIOpen on one device, from its own databases.

`sources` gathers the measurements. `run` trains a model for each thing that they measure,
`heurcache.evaluation.contest` scores it against the model that it would replace, and
`heurcache.miopen.adaptation` stores the winners.
"""
