"""The outputs of every round of a slide, from which limits are fitted and audited."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from bagshift.analyses.base import Analysis, Tables
from bagshift.analyses.estimator import Estimator
from bagshift.config.audit import AuditSettings
from bagshift.data.provenance import compute_content_hash
from bagshift.early_exit.input_range import compute_feature_scales
from bagshift.early_exit.priority import Priority
from bagshift.early_exit.reading import draw_fixed_views, draw_reading_orders
from bagshift.early_exit.rule import PriorityRecord, ReadingOrder
from bagshift.early_exit.sequential_test import compute_round_sizes
from bagshift.inference.encoded_slide import EncodedSlide
from bagshift.inference.predictions import Predictions
from bagshift.selection.base import Selector
from bagshift.selection.sampler import Sampler
from bagshift.selection.views import Rows, Views
from bagshift.stats.sample import Floats, Ints


def predict_rounds(
    slide: EncodedSlide, sampler: Sampler, orders: Sequence[Rows]
) -> tuple[Floats, Floats]:
    """Evaluate the first model after each round of each order, up to the whole slide.

    Returns:
        The outputs, (draws, rounds, K), and the scale of the features read, (draws, rounds).
    """
    *sizes, _ = compute_round_sizes(sampler.size)
    # A priority without ties gives every draw the same order.
    distinct = orders[:1] if all(np.array_equal(order, orders[0]) for order in orders) else orders
    views = [*(np.sort(order[:size]) for order in distinct for size in sizes), sampler.whole]
    early_rounds = np.arange(len(views) - 1).reshape(len(distinct), len(sizes))
    view_indices = np.pad(early_rounds, ((0, 0), (0, 1)), constant_values=len(views) - 1)
    view_indices = view_indices.repeat(len(orders) // len(distinct), axis=0)
    outputs = slide.predict_views(0, Views.from_rows(views))
    feature_scales = compute_feature_scales(slide.sampler.features, views)
    return outputs[view_indices], feature_scales[view_indices]


def get_patient_indices(estimator: Estimator) -> Ints:
    """Return each slide's patient. Patients who share a slide's features count as one."""
    units = estimator.build_units(estimator.all_slides)
    patients = np.empty(len(units.slides), np.int64)
    slide_counts = np.diff(units.starts, append=len(units.slides))
    patients[units.slides] = np.repeat(units.bootstrap.patients, slide_counts)
    return patients


class SlideTrials(NamedTuple):
    """What calibration measured on one slide."""

    outputs: Floats
    """(draws, rounds, K). A fixed view has one round."""
    feature_scales: Floats
    view_sizes: list[int]
    part_hashes: list[str]
    """The content hash of each slide of a patient's bag. The pass hashes a single slide itself."""
    baseline_outputs: Floats | None
    """With a priority, the `outputs` of the orders without it."""
    priority_records: list[PriorityRecord]


@dataclass(frozen=True)
class TrialCollector(Analysis):
    """Collects `SlideTrials`, on draws that no later prediction repeats."""

    view: Selector | None
    order: ReadingOrder
    priority: Priority | None
    settings: AuditSettings
    trials: list[SlideTrials] = field(default_factory=list)

    @property
    def thread_safe(self) -> bool:  # type: ignore[override]
        return all(part is None or part.thread_safe for part in (self.view, self.priority))

    def on_slide(self, slide: EncodedSlide) -> SlideTrials:
        sampler = Sampler(slide.bag, f"calibration {self.settings.seed}", self.settings.cap)
        draws, views = list(map(str, range(self.settings.draws))), []
        bag, baseline_outputs, records = slide.bag, None, list[PriorityRecord]()
        if self.view is None:
            orders = draw_reading_orders(sampler, draws, self.order)
            outputs, scales = predict_rounds(slide, sampler, orders)
            if self.priority is not None:
                baseline_outputs, (scores, records) = outputs, self.priority.score_bag(bag)
                priorities = sampler.take_reference_rows(scores)
                orders = draw_reading_orders(sampler, draws, self.order, priorities)
                outputs, scales = predict_rounds(slide, sampler, orders)
        else:
            views = draw_fixed_views(self.view, sampler, draws)
            outputs = slide.predict_views(0, Views.from_rows(views))[:, None]
            scales = compute_feature_scales(slide.sampler.features, views)
        part_hashes = [] if bag.parts is None else list(map(compute_content_hash, bag.slides))
        view_sizes = [*map(len, views)]
        return SlideTrials(outputs, scales, view_sizes, part_hashes, baseline_outputs, records)

    def keep(self, results: list[Any], predictions: Predictions) -> Tables:
        self.trials.extend(results)
        return {}
