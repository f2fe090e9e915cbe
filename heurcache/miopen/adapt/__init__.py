"""`heurcache adapt`: models for one build of MIOpen on one device, from its own databases.

`run` holds the steps. `sources` gathers the measurements. `one_model` trains a model and scores it
against the model that it would replace, and `workers` does that on several cores.
`heurcache.miopen.adaptation` stores the winners.
"""
