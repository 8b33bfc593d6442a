"""The example slides of a report. Fixed rules select them, from the first seed and draw 0."""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bagshift.analyses.base import Analysis, Tables
from bagshift.analyses.retention import find_annotated_positives
from bagshift.data.stride_inference import infer_step
from bagshift.inference.encoded_slide import EncodedSlide
from bagshift.inference.predictions import REFERENCE, Predictions
from bagshift.selection.base import Selector
from bagshift.selection.composed import Mean
from bagshift.selection.spatial import Window
from bagshift.stats.sample import Floats, Mask, Scores

type ExampleSelection = dict[str, tuple[int, str]]
"""For each role, the slide's row index and a sentence that states the selection rule."""


@dataclass(frozen=True)
class CompressedSlide:
    """The data to plot one slide. Any slide may be selected, so it takes about 2 bytes per patch.

    Attributes:
        coords: (2, N) float64 corners, compressed with zlib.
        masks: (1 + selectors, N) packed bits: the tumour mask, then each selector's draw 0.
        side: The stored patch size or stride, if any.
        thumbnail: The slide's thumbnail, if the patches can be registered to it.
        extent: The slide's (width, height) in level-0 pixels.
    """

    coords: bytes
    masks: bytes
    side: float | None
    thumbnail: Path | None
    extent: tuple[int, int] | None

    def to_table(self, names: list[str]) -> pd.DataFrame:
        """Return `x`, `y` and one Boolean column for each mask, named by `names`."""
        x, y = np.frombuffer(zlib.decompress(self.coords)).reshape(2, -1)
        bits = np.unpackbits(np.frombuffer(self.masks, np.uint8), count=len(names) * len(x))
        masks = bits.reshape(len(names), -1).astype(bool)
        return pd.DataFrame({"x": x, "y": y} | dict(zip(names, masks, strict=True)))


@dataclass(frozen=True)
class Examples(Analysis):
    """Selects the example slides, and stores the patches that each of `selectors` drew."""

    selectors: tuple[Selector, ...] = ()

    @property
    def _plotted_selectors(self) -> list[Selector]:
        return [selector for selector in self.selectors if not isinstance(selector, Mean)]

    def on_slide(self, slide: EncodedSlide) -> CompressedSlide | None:
        bag = slide.bag
        if bag.coords is None or bag.parts is not None:
            return None
        masks = np.zeros((1 + len(self._plotted_selectors), len(bag)), dtype=bool)
        masks[0] = slide.lesions.overlap > 0 if slide.lesions else False
        for mask, selector in zip(masks[1:], self._plotted_selectors, strict=True):
            mask[slide.sampler.stored[slide.draw_first_view(selector, 0)]] = True
        is_registered = bag.thumbnail and bag.extent and bag.unit == "px"
        return CompressedSlide(
            zlib.compress(bag.coords.T.tobytes(), 1),
            np.packbits(masks).tobytes(),
            bag.stored_footprint or bag.stored_step,
            bag.thumbnail if is_registered else None,
            bag.extent,
        )

    def keep(self, slide_results: list[CompressedSlide | None], predictions: Predictions) -> Tables:
        """Return the examples, their patches with each selector's draw 0, and their thumbnails."""
        windows = (selector for selector in self.selectors if isinstance(selector, Window))
        rows: list[dict[str, Any]] = []
        patches, thumbnails = {}, {}
        for role, (index, rule) in select_examples(predictions, next(windows, None)).items():
            if (compressed := slide_results[index]) is None:
                continue
            slide_id = predictions.slides["slide_id"].iloc[index]
            patch_table = patches[slide_id] = compressed.to_table(
                ["tumour", *map(str, self._plotted_selectors)]
            )
            side = compressed.side or infer_step(patch_table[["x", "y"]].to_numpy()) or 1.0
            patch_table.insert(0, "slide_id", slide_id)
            rows.append({"role": role, "slide_id": slide_id, "rule": rule, "side": side})
            if compressed.thumbnail and compressed.extent:
                thumbnails[slide_id] = compressed.thumbnail.read_bytes()
                rows[-1]["width"], rows[-1]["height"] = compressed.extent
        if not rows:
            return {}
        return {
            "examples": pd.DataFrame(
                rows, columns=["role", "slide_id", "rule", "side", "width", "height"]
            ),
            "patches": pd.concat(patches.values(), ignore_index=True),
            "thumbnails": pd.DataFrame(thumbnails.items(), columns=["slide_id", "jpeg"]),
        }


def select_examples(predictions: Predictions, window: Window | None) -> ExampleSelection:
    """Select a slide for each of the roles footprint, affected, boundary and lesion."""
    sizes = predictions.slide_metadata["n_reference"].to_numpy()
    restricted = np.any(
        [predictions.get_restricted_mask(name) for name in predictions.views], axis=0
    )
    if window is not None and predictions.get_restricted_mask(str(window)).any():
        restricted = predictions.get_restricted_mask(str(window))
    median_index = _find_nearest_to_median(sizes, restricted if restricted.any() else sizes > 0)
    examples = {"footprint": (median_index, "The slide of median size.")}
    if window is None or not (len(predictions.targets) and predictions.task.classes):
        return examples
    window_scores, reference_scores = (
        predictions.get_scores(name) for name in (str(window), REFERENCE)
    )
    if predictions.task.ordered or predictions.task.has_positive_class:
        examples |= _select_graded_examples(predictions, window, window_scores, reference_scores)
    positives = find_annotated_positives(predictions)
    if positives.any() and str(window.control) in predictions.outputs:
        stages = predictions.slides.get(
            predictions.metadata.settings.stage, pd.Series([""] * len(sizes))
        )
        is_micrometastasis = positives & stages.str.contains("micro", case=False).to_numpy()
        control_scores, targets = predictions.get_scores(str(window.control)), predictions.targets
        gap = control_scores.get_probability(targets) - window_scores.get_probability(targets)
        candidates, description = positives, "annotated positive"
        if is_micrometastasis.any():
            candidates, description = is_micrometastasis, "micrometastatic"
        rule = f"The {description} slide closest to the median budget-minus-window probability gap."
        examples["lesion"] = _find_nearest_to_median(gap[0, 0], candidates), rule
    return examples


def _select_graded_examples(
    predictions: Predictions, window: Window, window_scores: Scores, reference_scores: Scores
) -> ExampleSelection:
    """Select a slide whose window decision is less severe, and one where it is unchanged."""
    direction = 1 if predictions.task.positive else -1
    shift = direction * (window_scores.value - reference_scores.value)[0, 0]
    decision_shift = direction * (window_scores.decisions - reference_scores.decisions)[0, 0]
    grade_count = len(predictions.task.classes)
    severity = np.arange(grade_count)[::direction][predictions.targets]
    is_large = predictions.slide_metadata["n_stored"].to_numpy() >= 2 * window.size
    restricted = predictions.get_restricted_mask(str(window))
    upper_mask = restricted & (severity >= grade_count // 2)
    upper_name = "upper-grade" if grade_count > 2 else "positive"
    top_name = "top-grade" if grade_count > 2 else "positive"
    candidate_masks = {
        f"{upper_name} slides of at least {2 * window.size} patches": upper_mask & is_large,
        f"{upper_name} slides": upper_mask,
        "all slides": restricted,
    }
    examples: ExampleSelection = {}
    for description, candidates in candidate_masks.items():
        if (is_downgraded := candidates & (decision_shift < 0)).any():
            rule = (
                f"Of {description} whose window prediction falls, the closest to their median "
                "shift."
            )
            examples.setdefault("affected", (_find_nearest_to_median(shift, is_downgraded), rule))
        is_unchanged = candidates & (decision_shift == 0) & (severity == severity.max())
        if is_unchanged.any():
            rule = (
                f"Of {description}, the {top_name} one with the same decision and the smallest "
                "shift."
            )
            examples.setdefault("boundary", (_find_masked_argmin(abs(shift), is_unchanged), rule))
    return examples


def _find_nearest_to_median(values: Floats, candidates: Mask) -> int:
    # Use the lower median. Otherwise rounding error would decide between the two middle slides.
    median = np.quantile(values[candidates], 0.5, method="lower")
    return _find_masked_argmin(np.abs(values - median), candidates)


def _find_masked_argmin(values: Floats, candidates: Mask) -> int:
    return int(np.where(candidates, values, np.inf).argmin())
