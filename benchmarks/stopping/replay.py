"""One pass over a cohort, from which any number of rules are calibrated and tested."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

import bagshift
from bagshift.early_exit.conformal import compute_limits, compute_slide_weights, compute_view_limits
from bagshift.early_exit.input_range import InputRange
from bagshift.early_exit.reading import draw_fixed_views, draw_reading_orders
from bagshift.early_exit.sequential_test import (
    compute_evidence,
    compute_margins,
    compute_round_sizes,
    find_stopping_rounds,
    is_decided,
)
from bagshift.early_exit.trials import predict_rounds
from bagshift.inference.encoded_slide import EncodedSlide
from bagshift.inference.fold_factory import make_fold
from bagshift.selection.views import Views

type Results = Iterator[tuple[str, str]]

CALIBRATION_DRAW_COUNT, DRAW_COUNT = 10, 40
"""Each calibration samples 10 of a slide's 40 draws, and test slides use the other 30."""
SPLIT_COUNT, CALIBRATION_FRACTION = 200, 0.75


@dataclass
class Replay:
    """Each slide's scores in every round, so that many rules can be tried after one pass."""

    patients: np.ndarray
    patch_counts: np.ndarray
    scores: list[np.ndarray]
    """For each slide, (draws, rounds, decisions)."""
    feature_scales: list[np.ndarray]
    """For each slide, (draws, rounds)."""
    view_scores: np.ndarray | None

    @classmethod
    def from_cohort(
        cls,
        model: object,
        cohort: bagshift.Cohort,
        view: str | None = None,
        priority: Callable[[bagshift.Bag], np.ndarray] | None = None,
    ) -> Replay:
        fold, draws = make_fold(model, cohort), list(map(str, range(DRAW_COUNT)))
        patch_counts, rounds, view_scores = [], [], []
        for bag in cohort:
            slide = EncodedSlide.from_bag(fold, bag)
            if priority is None:
                orders = draw_reading_orders(slide.sampler, draws, "even")
            else:  # A score without ties gives every draw the same order.
                orders = (
                    draw_reading_orders(slide.sampler, ["0"], "even", priority(bag)) * DRAW_COUNT
                )
            patch_counts.append(len(bag))
            rounds.append(predict_rounds(slide, slide.sampler, orders))
            if view is not None:
                views = draw_fixed_views(bagshift.selector(view), slide.sampler, draws)
                view_scores.append(slide.predict_views(0, Views.from_rows(views)))
        scores, feature_scales = map(list, zip(*rounds, strict=True))
        return cls(
            pd.factorize(cohort.table["patient_id"])[0],
            np.array(patch_counts),
            scores,
            feature_scales,
            np.stack(view_scores) if view_scores else None,
        )

    def __post_init__(self) -> None:
        self.decisions = np.array([scores[0, -1].argmax() for scores in self.scores])
        self.evidence = list(map(compute_evidence, self.scores, self.patch_counts, strict=True))
        self.max_evidence = np.stack([evidence.max(axis=1) for evidence in self.evidence])
        self.rng = np.random.default_rng(0)

    def split_draws(self) -> list[np.ndarray]:
        return np.split(self.rng.permutation(DRAW_COUNT), [CALIBRATION_DRAW_COUNT])

    def iter_calibration_masks(self) -> Iterator[np.ndarray]:
        """Yield `SPLIT_COUNT` masks, each of the slides of a random subset of the patients."""
        rng, patient_count = np.random.default_rng(0), self.patients.max() + 1
        for _ in range(SPLIT_COUNT):
            ranks = rng.permutation(patient_count)
            yield (ranks < CALIBRATION_FRACTION * patient_count)[self.patients]

    def compute_input_range(self, mask: np.ndarray, draws: np.ndarray) -> InputRange:
        counts = self.patch_counts[mask]
        scales = np.concatenate([self.feature_scales[i][draws].ravel() for i in mask.nonzero()[0]])
        return InputRange(
            patch_count=(counts.min(), counts.max()), feature_scale=(scales.min(), scales.max())
        )

    def fit_limits(self, mask: np.ndarray, risk: float, draws: np.ndarray | slice) -> np.ndarray:
        evidence = self.max_evidence[mask][:, draws]
        return compute_limits(evidence, self.decisions[mask], self.patients[mask], risk)

    def evaluate_rule(self, mask: np.ndarray, risk: float) -> np.ndarray:
        """Calibrate on `mask`. Return each other slide's mean patches read and disagreement."""
        calibration_draws, test_draws = self.split_draws()
        limits = self.fit_limits(mask, risk, calibration_draws)
        input_range, results = self.compute_input_range(mask, calibration_draws), []
        for index in np.flatnonzero(~mask):
            patch_count = self.patch_counts[index]
            leaders = self.scores[index][test_draws].argmax(axis=-1)
            rounds = find_stopping_rounds(self.evidence[index][test_draws], leaders, limits)
            for position, scale in enumerate(self.feature_scales[index][test_draws, rounds]):
                if input_range.describe_patch_count(
                    patch_count
                ) or input_range.describe_feature_scale(scale):
                    rounds[position] = -1
            differs = leaders[np.arange(len(test_draws)), rounds] != self.decisions[index]
            results.append((compute_round_sizes(patch_count)[rounds].mean(), differs.mean()))
        return np.array(results).T

    def average_by_decision(self, disagreement: np.ndarray, mask: np.ndarray) -> list[float]:
        """Return the mean for each whole-slide decision, with each patient counted once."""
        groups = (self.decisions[mask] == decision for decision in np.unique(self.decisions))
        return [
            np.average(disagreement[g], weights=compute_slide_weights(self.patients[mask][g]))
            for g in groups
        ]

    def cross_validate(self, risk: float) -> np.ndarray:
        """Return `evaluate_rule` for all slides, with each tenth calibrated on the rest."""
        folds = np.random.default_rng(0).permutation(self.patients.max() + 1)[self.patients] % 10
        results = np.empty((2, len(folds)))
        for fold in range(10):
            results[:, folds == fold] = self.evaluate_rule(folds != fold, risk)
        return results

    def describe_cross_validation(self, risk: float) -> str:
        read_counts, disagreement = self.cross_validate(risk)
        rates = ", ".join(
            f"{r:.1%}" for r in self.average_by_decision(disagreement, read_counts > 0)
        )
        return f"saves {self.patch_counts.sum() / read_counts.sum():.1f}×; differs in {rates}"

    def describe_random_splits(self, risk: float) -> str:
        rates, savings = [], []
        for mask in self.iter_calibration_masks():
            read_counts, disagreement = self.evaluate_rule(mask, risk)
            rates.append(self.average_by_decision(disagreement, ~mask))
            savings.append(self.patch_counts[~mask].sum() / read_counts.sum())
        means, errors = np.mean(rates, axis=0), np.std(rates, axis=0) / np.sqrt(SPLIT_COUNT)
        verdict = "within" if (means <= risk).all() else "ABOVE"
        return (
            f"{', '.join(f'{mean:.2%}' for mean in means)} (± {errors.max():.2%}), {verdict} the "
            f"risk; median saving {np.median(savings):.1f}×"
        )

    def describe_fixed_view(self, risk: float) -> str:
        assert self.view_scores is not None
        rates = []
        for mask in self.iter_calibration_masks():
            calibration_draws, test_draws = self.split_draws()
            calibration_scores = self.view_scores[mask][:, calibration_draws]
            limits, _ = compute_view_limits(
                calibration_scores, self.decisions[mask], self.patients[mask], risk
            )
            scores = self.view_scores[~mask][:, test_draws, None]
            leaders = scores.argmax(axis=-1)
            is_answered = is_decided(compute_margins(scores), leaders, limits)[..., 0]
            is_error = is_answered & (leaders[..., 0] != self.decisions[~mask, None])
            weights = compute_slide_weights(self.patients[~mask])
            rates.append([np.average(m.mean(axis=1), 0, weights) for m in (is_answered, is_error)])
        answer_rate, error_rate = np.mean(rates, axis=0)
        errors = (
            f", and {error_rate / answer_rate:.1%} of the answers differ" if answer_rate else ""
        )
        return f"answers {answer_rate:.0%} of views{errors}"
