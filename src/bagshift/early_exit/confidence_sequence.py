"""Anytime-valid inference on a rate, by betting (Waudby-Smith and Ramdas, 2024).

A constant bet against a rate p multiplies wealth by 1 + c (1 − p) / p at an event and by 1 − c
otherwise. While the true rate is at most p, that is a nonnegative supermartingale, and so is its
mean over several c. By Ville's inequality, it ever reaches 1 / α with probability at most α.
"""

import numpy as np
import scipy
from numpy.typing import ArrayLike

from bagshift.stats.sample import Floats, Ints

BETTING_FRACTIONS = np.geomspace(0.95, 0.005, 12)
"""The values of c. The best for a true rate q is (q − p) / (1 − p)."""
BISECTION_STEPS = 30


def compute_log_wealth(event_counts: ArrayLike, trial_counts: ArrayLike, rate: ArrayLike) -> Floats:
    """Return the log e-value against the hypothesis that the true rate is at most `rate`."""
    events, trials, rate = (np.asarray(a)[..., None] for a in (event_counts, trial_counts, rate))
    gains, losses = np.log1p(BETTING_FRACTIONS * (1 / rate - 1)), np.log1p(-BETTING_FRACTIONS)
    log_wealth = events * gains + (trials - events) * losses
    return np.asarray(scipy.special.logsumexp(log_wealth, axis=-1) - np.log(len(BETTING_FRACTIONS)))


def compute_lower_bounds(event_counts: Ints, trial_counts: Ints, level: Floats | float) -> Floats:
    """Return lower bounds that all hold together with a probability of at least 1 − `level`."""
    low, high = np.zeros(len(event_counts)), np.ones(len(event_counts))
    for _ in range(BISECTION_STEPS):
        middle = (low + high) / 2
        is_rejected = compute_log_wealth(event_counts, trial_counts, middle) >= -np.log(level)
        low, high = np.where(is_rejected, middle, low), np.where(is_rejected, high, middle)
    return low


def compute_upper_bounds(event_counts: Ints, trial_counts: Ints, level: Floats | float) -> Floats:
    """Return the upper bounds that correspond to `compute_lower_bounds`."""
    return 1 - compute_lower_bounds(trial_counts - event_counts, trial_counts, level)
