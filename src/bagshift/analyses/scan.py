"""The worst and best window of each slide, with certificates where the model supports them."""

from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from bagshift.analyses.base import Analysis, Tables
from bagshift.analyses.estimator import Estimator
from bagshift.analyses.response import estimate_response
from bagshift.analyses.windows import Scan, scan_slide
from bagshift.config.audit import ScanSettings
from bagshift.core.errors import InputError
from bagshift.data.bag import Bag
from bagshift.inference.encoded_slide import EncodedSlide
from bagshift.inference.predictions import REFERENCE, Predictions
from bagshift.stats.sample import Floats

NO_CERTIFICATE_MESSAGE = (
    "Certificates exist only for models with one attention weight per patch and a linear head, "
    "such as attention MIL and CLAM-SB."
)

type SlideScanResult = tuple[list[dict[str, Any]], Floats, pd.DataFrame]
"""A row per model, the (2, models, K) worst and best outputs, and the deployed model's map."""


@dataclass(frozen=True)
class WorstCases(Analysis):
    """Scans every slide, and scores the cohort under each slide's worst and best window."""

    settings: ScanSettings

    def check(self, estimator: Estimator) -> None:
        if not estimator.task.is_scannable:
            raise InputError(
                f"A scan needs a scalar prediction, which the {estimator.task.kind} task lacks."
            )

    def on_slide(self, slide: EncodedSlide) -> SlideScanResult:
        scans = scan_slide(slide, self.settings)
        rows = [self._build_row(slide, index, scan) for index, scan in enumerate(scans)]
        extremes = np.stack([scan.outputs[scan.extremes] for scan in scans], axis=1)
        return rows, extremes, build_blind_spot_table(scans[slide.deployed], slide.bag)

    def keep(self, slide_results: list[SlideScanResult], predictions: Predictions) -> Tables:
        rows, extremes, maps = zip(*slide_results, strict=True)
        table = pd.DataFrame([row for slide_rows in rows for row in slide_rows])
        table.insert(0, "model", predictions.get_model_field("name").T.ravel())
        if "deletions_to_flip" in table:
            table["deletions_to_flip"] = table["deletions_to_flip"].astype("Int64")
        names = [f"{extreme} window({self.settings.size})" for extreme in ("worst", "best")]
        outputs = dict(zip(names, np.stack(extremes, axis=2)[:, :, None], strict=True))
        views = dict.fromkeys(names, predictions.views[REFERENCE])
        is_first_occurrence = ~predictions.slides["slide_id"].duplicated()
        return {
            "scan": table,
            "scan_predictions": replace(predictions, outputs=outputs, views=views).to_table(),
            "blind_spots": pd.concat(compress(maps, is_first_occurrence), ignore_index=True),
        }

    def tables(self, predictions: Predictions, estimator: Estimator) -> Tables:
        scan, tables = predictions.kept["scan"], {}
        if "scan_predictions" in predictions.kept:
            extremes = predictions.with_table(predictions.kept["scan_predictions"])
            bounds = replace(
                predictions,
                outputs={REFERENCE: predictions.outputs[REFERENCE]} | extremes.outputs,
                views={REFERENCE: predictions.views[REFERENCE]} | extremes.views,
            ).with_metadata(pairs=[(name, REFERENCE) for name in extremes.outputs])
            response = estimate_response(
                estimator, bounds, estimator.single_draw_metrics, estimator.all_slides
            )
            exact = bool(scan["exact"].all())
            tables = {
                name: table.assign(exact=exact)
                for name, table in response.to_tables("scan_").items()
            }
        if "min_margin" in scan and scan["min_margin"].notna().all():
            tables["certified"] = compute_certified_accuracy(scan, len(predictions.model_names))
        return tables

    def notes(self, predictions: Predictions, estimator: Estimator) -> list[str]:
        has_certificates = {"min_margin", "min_value"} & {*predictions.kept["scan"]}
        return [] if has_certificates else [NO_CERTIFICATE_MESSAGE]

    def _build_row(self, slide: EncodedSlide, model_index: int, scan: Scan) -> dict[str, Any]:
        """Return one row of the `scan` table."""
        (worst, best), has_decision = scan.extremes, scan.target is not None
        row = {"slide_id": scan.slide_id, "anchors": len(scan.anchors), "exact": scan.exact}
        if has_decision:
            row |= {"predicted": int(scan.task.decide(scan.whole)), "target": scan.target}
        row |= {
            "flip_probability": scan.flip_probability,
            "worst_margin": scan.margins[worst],
            "best_margin": scan.margins[best],
            "worst_anchor": scan.worst_anchor,
            "worst_x": scan.coords[worst, 0],
            "worst_y": scan.coords[worst, 1],
            "retention": scan.retention,
        }
        if scan.outputs.shape[1] == 1:
            row |= {
                "value": scan.whole[0],
                "lowest": scan.outputs.min(),
                "highest": scan.outputs.max(),
            }
        from bagshift.analyses.certificates import can_certify, certify_slide

        if can_certify(slide.fold.models[model_index], scan.task):
            certificate = vars(certify_slide(slide, model_index, self.settings.size, scan.target))
            names = ["min_margin", "deletions_to_flip"] if has_decision else []
            names += [] if certificate["min_value"] is None else ["min_value", "max_value"]
            row |= {name: certificate[name] for name in names}
        return row


def compute_certified_accuracy(scan: pd.DataFrame, model_count: int) -> pd.DataFrame:
    """Return the certified accuracy: the worst case for each number of deleted patches.

    Without labels, the reference decision is the target.
    """
    deletions = scan["deletions_to_flip"].astype(float).fillna(np.inf)
    deletions_to_error = deletions.where(scan["predicted"] == scan["target"], 0)
    finite_counts = deletions_to_error[np.isfinite(deletions_to_error)]
    deletion_counts = np.unique([0, *finite_counts]).astype(np.int64)
    accuracies = pd.DataFrame(
        1 - np.searchsorted(np.sort(counts), deletion_counts, side="right") / len(counts)
        for _, counts in deletions_to_error.groupby(np.arange(len(scan)) % model_count)
    )
    return pd.DataFrame(
        {"patches_lost": deletion_counts, "accuracy": accuracies.mean(), "sd": accuracies.std()}
    )


def build_blind_spot_table(scan: Scan, bag: Bag) -> pd.DataFrame:
    """Return one row per anchor, with coordinates in level-0 pixels if `unit` is "px".

    A sampled scan also gets a row for each other patch of the worst window, with a NaN margin.
    """
    assert bag.coords is not None
    try:
        (coords, side), unit = bag.pixel_geometry(), "px"
    except InputError:
        coords, side, unit = bag.coords, bag.footprint or 1.0, "unplaced"
    rows = np.union1d(scan.anchors, scan.worst_rows)
    corners = coords[rows]
    return pd.DataFrame(
        {
            "slide_id": scan.slide_id,
            "row": rows,
            "x": corners[:, 0],
            "y": corners[:, 1],
            "bounds_x": bag.bounds_origin[0],
            "bounds_y": bag.bounds_origin[1],
            "side": side,
            "unit": unit,
            "margin": pd.Series(scan.margins, scan.anchors).reindex(rows).to_numpy(),
            "flipped": np.isin(rows, scan.anchors[scan.flipped]),
            "in_worst": np.isin(rows, scan.worst_rows),
        }
    )
