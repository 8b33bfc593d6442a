"""Reductions from per-view losses to the loss of one training step.

`losses` is (views, slides). Row 0 is the reference view, or for `deletion` the subsampled view,
and each further row is a restricted policy.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize

from bagshift.config.training import Objective

REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {"matched": torch.mean, "worst": torch.max}


def compute_policy_risk(objective: Objective, alpha: float, losses: Tensor) -> Tensor:
    """Return (R_ref + alpha × R) / (1 + alpha), where R is the policies' mean or maximum risk."""
    risks = losses.mean(dim=1)
    if not objective.uses_policies:
        return risks[0]
    return risks[0].lerp(REDUCTIONS[objective.base](risks[1:]), alpha / (1 + alpha))


def compute_regret_cvar(losses: Tensor, environments: Tensor, tail_fraction: float) -> Tensor:
    """Return the mean of the worst `tail_fraction` of the (environment, policy) regrets."""
    membership = (environments[:, None] == environments.unique()).to(losses.dtype)
    risks = (losses[:, :, None] * membership).sum(dim=1) / membership.sum(dim=0)
    regrets = (risks[1:] - risks[0].detach()).relu().flatten()
    return regrets.topk(math.ceil(round(tail_fraction * len(regrets), 9))).values.mean()


def compute_cox_loss(risks: Tensor, targets: Tensor) -> Tensor:
    """Return the (views, slides) terms of Cox's negative partial log-likelihood, with Breslow ties.

    Args:
        risks: (views, slides) log hazard ratios.
        targets: (slides, 2) times, and 1 for an event or 0 for a censored patient.
    """
    times, events = targets.unbind(dim=1)
    risk_sets = risks[:, None, :].masked_fill(times[None, :] < times[:, None], -torch.inf)
    return (risk_sets.logsumexp(dim=2) - risks) * events.to(risks.dtype)


def compute_contrastive_loss(
    queries: Tensor, reports: Tensor, report_ids: Tensor, temperature: float
) -> Tensor:
    """Return (views, slides) symmetric InfoNCE losses for `queries` (views, slides, dim).

    Reports with equal `report_ids` are all positives.
    """

    similarity = normalize(queries, dim=-1) @ normalize(reports, dim=-1).T / temperature
    positives = report_ids[:, None] == report_ids
    log_probabilities = similarity.log_softmax(dim=2) + similarity.log_softmax(dim=1).mT
    return -(log_probabilities.float() * positives).sum(dim=2) / (2 * positives.sum(dim=1))
