"""From a model and a problem to a `Ranking`. Start reading at `Ranker.rank`, in `ranker.py`.

ranker.py             the steps of one ranking, and of a batch
memo.py               rankings that were computed before
candidates.py         the model's own candidates, or a caller's, encoded for the model
eligibility.py        which candidates a problem's ranking shows, and which it marks down
eligibility_cache.py  reuse of one eligibility for all problems of the same kind
reasons.py            why a candidate is marked down
scoring.py            running the model for a list of candidates
order.py              the one definition of the final order
first_pick.py         shortcuts to the first place of that order
ranking.py            the result, whose details come from times.py and slowdown.py
explanation.py        the result as text
verification.py       the test vectors that a model's file carries
"""
