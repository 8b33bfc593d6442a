"""Lesion retention: how much annotated tumour each view contains, and the effect on predictions."""

import numpy as np
import pandas as pd

from bagshift.analyses.annotations import Annotations
from bagshift.analyses.base import Analysis, Tables
from bagshift.analyses.estimator import Estimator
from bagshift.core.errors import format_names
from bagshift.core.parameters import Parameter
from bagshift.inference.encoded_slide import EncodedSlide
from bagshift.inference.predictions import REFERENCE, UNCAPPED, Predictions
from bagshift.stats.estimates import Estimate
from bagshift.stats.ranks import compute_rank_correlation
from bagshift.stats.sample import Mask

ALL_STAGES = "all"


class Retention(Analysis):
    def on_slide(self, slide: EncodedSlide) -> Annotations | None:
        return Annotations.from_overlaps({slide.bag.id: slide.lesions}) if slide.lesions else None

    def keep(self, slide_results: list[Annotations | None], predictions: Predictions) -> Tables:
        if not (annotated := list(filter(None, slide_results))):
            return {}
        tables = {
            "lesion_files": pd.concat(annotations.files for annotations in annotated),
            "lesion_overlaps": pd.concat(annotations.overlaps for annotations in annotated),
        }
        return {
            name: table.drop_duplicates(ignore_index=True)
            for name, table in tables.items()
            if len(table)
        }

    def tables(self, predictions: Predictions, estimator: Estimator) -> Tables:
        """Return the retention statistics of each stage and selector."""
        if not (positives := find_annotated_positives(predictions)).any():
            return {}
        stages = {ALL_STAGES: positives}
        if estimator.settings.stage is not None:
            column = predictions.slides[estimator.settings.stage]
            for stage in sorted(set(column[positives])):
                stages[stage] = positives & (column == stage).to_numpy()
        rows = [
            {"stage": stage, "selector": name, "slides": estimator.count_slides(slide_mask)}
            | _compute_retention(predictions, name, slide_mask)
            for name in predictions.outputs
            for stage, stage_mask in stages.items()
            if name != UNCAPPED
            and (slide_mask := stage_mask & predictions.get_applicable_mask(name)).any()
        ]
        return {"retention": pd.DataFrame(rows)}

    def notes(self, predictions: Predictions, estimator: Estimator) -> list[str]:
        if (files := predictions.kept.get("lesion_files")) is None:
            return []
        ids, tumour_counts = predictions.slides["slide_id"], _count_tumour_patches(predictions)
        is_positive = ~np.isnan(tumour_counts)
        if estimator.labelled:
            is_positive = estimator.task.is_positive(estimator.targets)
        excluded_ids = {
            "positive without an annotation": ids[is_positive & np.isnan(tumour_counts)],
            "no reference patch touches the tumour": ids[is_positive & (tumour_counts == 0)],
            "annotated with tumour but labelled negative": ids[~is_positive & (tumour_counts > 0)],
        }
        notes = [
            (
                f"Excluded from retention only, as {reason}: {slide_ids.nunique()} "
                f"({format_names(slide_ids.unique(), 3)})."
            )
            for reason, slide_ids in excluded_ids.items()
            if len(slide_ids)
        ]
        if assumed_count := files["footprint_assumed"].sum():
            notes.append(
                f"{assumed_count} annotated slides store no patch size, so it was assumed to "
                f"equal the stride. Give {Parameter('footprint')} if patches overlap."
            )
        if any(counts := (files["repaired"].sum(), files["skipped"].sum())):
            notes.append("Invalid annotation polygons: {} repaired, {} skipped.".format(*counts))
        return notes


def find_annotated_positives(predictions: Predictions) -> Mask:
    """Return the (S,) mask of positive slides whose reference bag contains annotated tumour."""
    has_tumour, targets = _count_tumour_patches(predictions) > 0, predictions.targets
    return has_tumour & predictions.task.is_positive(targets) if len(targets) else has_tumour


def _count_tumour_patches(predictions: Predictions) -> np.ndarray:
    """Return the (S,) tumour patch counts of the reference bags. NaN without an annotation."""
    return predictions.get_view_statistic(REFERENCE, "tumour_patches")[0, 0]


def _compute_retention(
    predictions: Predictions, selector: str, slide_mask: Mask
) -> dict[str, float]:
    """Return how often and how much tumour is retained, and its rank correlation with the shift."""
    scores = predictions.get_scores(selector)
    restricted, reference = (
        scores.task.get_tracked_values(view_scores, predictions.targets)
        for view_scores in (scores, scores.reference)
    )
    shifts = (restricted - reference)[:, :, slide_mask]
    fractions = (
        predictions.get_view_statistic(selector, "tumour_patches")[..., slide_mask]
        / _count_tumour_patches(predictions)[slide_mask]
    )
    with np.errstate(invalid="ignore"):
        correlations = np.vstack(
            [
                compute_rank_correlation(
                    shift.reshape(1, -1), fraction.ravel(), np.ones((fraction.size, 1))
                )
                for shift, fraction in zip(shifts, fractions, strict=True)
            ]
        )
    correlation = Estimate(correlations, correlations[:, :0])
    return {
        "retention": (fractions > 0).mean(),
        "share_retained": fractions.mean(),
        "spearman": correlation.mean,
        "spearman_sd": correlation.sd,
    }
