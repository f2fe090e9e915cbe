"""The loss that the solver network is trained with. Importing this module imports torch.

The network has two or three output heads, each with one value for every solver: an offset, a log
time and, with the setting `offer_apart`, a bonus. A solver's score is its offset less a multiple of
its log time. The bonus is added to the score when the caller gives no candidates.

Two sets of solvers appear here. The *listed* solvers are those that a record has a time for. The
*offered* solvers are all those that the model would rank for the record's problem.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from heurcache.training.learners.solver.settings import SolverSettings

# The multiple of the log time in a score. Tying the two together lets each inform the other.
TIME_IN_SCORE = 6.0
# Adding this to a logit takes its solver out of a softmax.
MASKED_LOGIT = -1e4

# A solver's target probability is proportional to (best time / its time) to this power.
_SHARPNESS = 12
_REGRET_WEIGHT = 3.0
# Regret is capped here, and a failed run costs this much.
_MAX_REGRET = 2.0
# These two floors keep the arithmetic clear of subnormal numbers, which are slow.
_MIN_LOG_PROBABILITY = -60.0
_MIN_PROBABILITY = 1e-9
_MIN_TIME_MS = 1e-30  # It keeps the logarithm finite.


class Targets(NamedTuple):
    """What the loss needs to know of the records' times.

    Each tensor has the shape (records, listed solvers). Past a record's last solver, `padding` is
    `MASKED_LOGIT` and all the others are zero.
    """

    padding: Tensor
    # The distribution over the listed solvers that the scores should predict.
    probability: Tensor
    # log(time / best time), capped.
    regret: Tensor
    # Best time / time, less the regret.
    reward: Tensor
    # 1 if the record lists other solvers too. A solver that was timed alone has beaten nothing.
    has_rivals: Tensor
    log_time: Tensor
    # How much each time's error counts. Half of the weight follows `probability`, and half is
    # spread evenly over the solvers that ran.
    time_weight: Tensor


def targets_of(times_ms: Tensor) -> Targets:
    """Return the targets for `Examples.times_ms`, in which NaN is padding and inf a failed run."""
    listed, ran = ~times_ms.isnan(), times_ms.isfinite()
    log_time = torch.where(ran, times_ms.clamp(min=_MIN_TIME_MS).log(), torch.inf)
    regret = log_time - log_time.amin(1, keepdim=True)
    probability = (-_SHARPNESS * regret).softmax(1)
    capped_regret = torch.where(listed, regret.clamp(max=_MAX_REGRET), 0)
    return Targets(
        padding=torch.where(listed, 0.0, MASKED_LOGIT),
        probability=torch.where(probability > _MIN_PROBABILITY, probability, 0),
        regret=capped_regret,
        reward=(-regret).exp() - capped_regret,
        has_rivals=(listed & (listed.sum(1, keepdim=True) > 1)).float(),
        log_time=torch.where(ran, log_time, 0),
        time_weight=(probability + ran / ran.sum(1, keepdim=True)) / 2,
    )


def batch_loss(
    outputs: Tensor, listed: Tensor, offer_mask: Tensor, targets: Targets, settings: SolverSettings
) -> Tensor:
    """Return the mean loss of a batch.

    `outputs` holds the heads side by side. `listed` holds the indexes of each record's listed
    solvers. `offer_mask` is 0 for each offered solver, and `MASKED_LOGIT` for each other one.
    """
    heads = torch.split(outputs, offer_mask.shape[1], dim=1)
    offsets, log_times = heads[:2]
    scores = offsets - TIME_IN_SCORE * log_times

    # The log-probability of picking each listed solver from among the listed ones.
    listed_scores = scores.gather(1, listed) + targets.padding
    among_listed = listed_scores.log_softmax(1).clamp(min=_MIN_LOG_PROBABILITY)

    if settings.offer_apart:
        offered_scores = scores + (offer_mask + heads[2])
        reward = targets.reward + targets.regret
    else:
        offered_scores = scores + offer_mask
        # One score serves both kinds of ranking here, so a safe but slow pick must not pay.
        reward = targets.reward
    # The log-probability of picking it from among all the offered solvers. A find-db lists only
    # the best few, so the solvers that it leaves out have to lose as well.
    among_offered = offered_scores.log_softmax(1).gather(1, listed)

    time_errors = (log_times.gather(1, listed) - targets.log_time).abs()
    expected_regret = _REGRET_WEIGHT * targets.regret * among_listed.exp()
    log_likelihood = targets.probability * (
        settings.listed_weight * among_listed + settings.offered_weight * among_offered
    )
    expected_reward = (
        settings.speed_weight * reward * among_offered.clamp(min=_MIN_LOG_PROBABILITY).exp()
    )
    ranking_loss = (expected_regret - log_likelihood - expected_reward) * targets.has_rivals
    losses = ranking_loss + settings.time_weight * targets.time_weight * time_errors
    return losses.sum() / len(losses)
