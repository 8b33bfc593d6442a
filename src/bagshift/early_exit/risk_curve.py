"""An audited rule's saving and disagreement rate at other risks, replayed from its rounds."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from bagshift.analyses.estimator import Estimator
from bagshift.config.audit import AuditSettings
from bagshift.early_exit.conformal import compute_slide_weights
from bagshift.early_exit.rule import Rule
from bagshift.early_exit.sequential_test import (
    compute_evidence,
    compute_round_sizes,
    find_stopping_rounds,
)
from bagshift.early_exit.trials import get_patient_indices
from bagshift.inference.predictions import Predictions
from bagshift.stats.sample import Floats, Ints, Mask


class RuleTrace(NamedTuple):
    """What one rule did on one slide."""

    scores: Floats | None
    """(draws, rounds, decisions). None for a fixed view."""
    is_in_range: Mask | None
    """(draws, rounds), whether the rule's `input_range` allows stopping there."""
    answered_fraction: float


def trace_risks(
    rule: Rule, traces: list[Any], predictions: Predictions
) -> Iterator[dict[str, Any]]:
    """Yield, at each risk, the rule's result and that of the best fixed even budget."""
    patients = get_patient_indices(Estimator.from_predictions(predictions, AuditSettings()))
    patch_counts = predictions.slide_metadata["n_reference"].to_numpy()
    sizes = compute_round_sizes(patch_counts.max())
    read_counts = np.minimum(sizes, patch_counts[:, None])
    leaders = [trace.scores.argmax(axis=-1) for trace in traces]
    evidence = list(map(compute_evidence, (t.scores for t in traces), patch_counts, strict=True))
    decisions = np.array([by_round[0, -1] for by_round in leaders])
    is_flipped = np.stack(
        [
            np.pad(by_round != by_round[0, -1], ((0, 0), (0, len(sizes) - by_round.shape[1])))
            for by_round in leaders
        ]
    )

    def compute_highest_rate(rounds: Ints) -> float:
        """Return the highest flip rate of any decision, if reading stops in (S, draws) `rounds`."""
        rates = np.take_along_axis(is_flipped, rounds[..., None], axis=-1).mean(axis=(1, 2))
        masks = (decisions == decision for decision in np.unique(decisions))
        return max(np.average(rates[m], weights=compute_slide_weights(patients[m])) for m in masks)

    def find_rounds(index: int, limits: Floats) -> Ints:
        rounds = find_stopping_rounds(evidence[index], leaders[index], limits)
        is_in_range = traces[index].is_in_range
        return np.where(
            is_in_range[np.arange(len(rounds)), rounds], rounds, is_in_range.shape[1] - 1
        )

    fixed_rates = np.array(
        [compute_highest_rate(np.full(is_flipped.shape[:2], index)) for index in range(len(sizes))]
    )
    for risk in sorted({rule.risk, *rule.other_risks}):
        limits = rule.limits_at(risk)
        rounds = np.stack([find_rounds(index, limits) for index in range(len(traces))])
        read_count = np.take_along_axis(read_counts, rounds, axis=1).mean(axis=1).sum()
        fixed_round = np.argmax(fixed_rates <= risk)
        yield {
            "risk": risk,
            "saving": patch_counts.sum() / read_count,
            "highest_rate": compute_highest_rate(rounds),
            "fixed_budget": sizes[fixed_round],
            "fixed_saving": patch_counts.sum() / read_counts[:, fixed_round].sum(),
        }
