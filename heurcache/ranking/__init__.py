"""From a model and a problem to a `Ranking`. Start reading at `ranker.py`."""
