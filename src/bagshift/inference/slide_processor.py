"""Inference on one batch of slides: encode once for each model, then pool every view."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
import torch

from bagshift.config.audit import AuditSettings
from bagshift.core.errors import InputError
from bagshift.data.bag import Bag
from bagshift.data.feature_spec import FeatureSpec
from bagshift.data.provenance import compute_content_hash
from bagshift.inference.encoded_slide import EncodedSlide
from bagshift.inference.folds import Fold
from bagshift.inference.leakage import (
    SlideHashes,
    check_feature_leakage,
    find_leaked_split,
    hash_slides,
)
from bagshift.inference.lesion_overlap import LesionReader
from bagshift.inference.predictions import VIEW_STATISTICS, Predictions
from bagshift.selection.base import Selector
from bagshift.selection.sampler import Sampler
from bagshift.selection.views import Rows, Views
from bagshift.stats.sample import Floats, Mask
from bagshift.tasks.base import Task


class SlideHook(Protocol):
    """The part of an `Analysis` that runs during inference."""

    @property
    def thread_safe(self) -> bool: ...

    def on_slide(self, slide: EncodedSlide) -> Any: ...

    def keep(self, results: list[Any], predictions: Predictions, /) -> dict[str, pd.DataFrame]: ...


class SlideResult(NamedTuple):
    """What is retained of one slide. A draw of a selector that does not apply is NaN.

    Attributes:
        metadata: its row of `Predictions.slide_metadata`.
        feature_spec: the kind of its features.
        outputs: (models, draws of all selectors, K).
        views: (models, draws of all selectors, `VIEW_STATISTICS`).
        is_leaked: for each model, whether its provenance holds these features.
        execution: for each model, how its views were computed.
        hook_results: what each hook's `on_slide` returned.
    """

    metadata: dict[str, Any]
    feature_spec: FeatureSpec
    outputs: Floats
    views: Floats
    is_leaked: list[bool]
    execution: list[dict[str, str]]
    hook_results: list[Any]


@dataclass(frozen=True)
class SlideProcessor:
    """The callable that threads and workers apply to each batch of bags."""

    draw_counts: Mapping[Selector, int]
    settings: AuditSettings
    hooks: Sequence[SlideHook]
    read_lesions: LesionReader | None

    def __call__(
        self, fold: Fold, bags: Sequence[Bag], python_lock: AbstractContextManager[object]
    ) -> list[SlideResult]:
        """Process `bags`. Several bags are small ones, which share one encoding and one pooling."""
        hashes = [hash_slides(bag) for bag in bags]
        is_leaked = [
            [
                check_feature_leakage(model, bag.id, slide_hashes, self.settings.allow_seen)
                for model in fold.models
            ]
            for bag, slide_hashes in zip(bags, hashes, strict=True)
        ]
        slides, offsets = self._encode(fold, bags)
        # Drawing views is mostly Python on small slides, unless a selector evaluates the model.
        is_python_bound = len(bags) > 1 and slides[0].samplers[0] is slides[0].sampler
        with python_lock if is_python_bound else nullcontext():
            view_batches = list(map(self._draw_views, slides, offsets, strict=True))
        outputs: list[list[Floats]] = [[] for _ in slides]
        for model_index, model in enumerate(fold.models):
            batches = [by_model[model_index] for by_model in view_batches]
            with torch.inference_mode():
                views = Views.from_rows([rows for batch in batches for rows in batch.views])
                raw_outputs = model.pool(slides[0].states[model_index], views).cpu()
                chunks = raw_outputs.split([len(batch.views) for batch in batches])
                for index, (slide, batch) in enumerate(zip(slides, batches, strict=True)):
                    by_view = slide.convert_outputs(model_index, chunks[index])
                    outputs[index].append(batch.average_by_draw(by_view, fold.task))
        hook_results = [[hook.on_slide(slide) for hook in self.hooks] for slide in slides]
        for model in fold.models:
            model.confirm_sharing()
        execution = [model.execution() for model in fold.models]
        return [
            SlideResult(
                _describe_slide(slide, hashes[index]),
                FeatureSpec.from_bag(slide.bag),
                np.stack(outputs[index]),
                np.stack([batch.statistics for batch in view_batches[index]]),
                is_leaked[index],
                execution,
                hook_results[index],
            )
            for index, slide in enumerate(slides)
        ]

    def _encode(self, fold: Fold, bags: Sequence[Bag]) -> tuple[list[EncodedSlide], list[int]]:
        """Return the slides, and each one's offset in the states.

        With `cap_check`, the rows beyond the cap are encoded too.
        """
        settings, selectors = self.settings, list(self.draw_counts)
        samplers = [Sampler(bag, settings.seed, settings.cap) for bag in bags]
        if settings.scan or any(selector.needs_coords for selector in selectors):
            for sampler in samplers:
                _check_distinct_coords(sampler)
        encodes_all = [settings.cap_check or s.size == len(s.bag) for s in samplers]
        with torch.inference_mode():
            if len(bags) == 1:
                rows = None if encodes_all[0] else samplers[0].stored
                states = [model.encode_bag(bags[0], rows) for model in fold.models]
            else:
                blocks = [
                    (sampler.bag if all_rows else sampler).features
                    for sampler, all_rows in zip(samplers, encodes_all, strict=True)
                ]
                features = torch.from_numpy(np.concatenate(blocks))
                states = [model.encode(features) for model in fold.models]
        slides, offsets = [], [0]
        for sampler, all_rows in zip(samplers, encodes_all, strict=True):
            bag, index = sampler.bag, fold.slide_indices[sampler.bag.id]
            state_rows = offsets[-1] + (sampler.stored if all_rows else sampler.whole)
            target = fold.targets[index : index + 1]
            lesions = self.read_lesions and self.read_lesions(bag)
            slides.append(
                EncodedSlide(fold, sampler, states, state_rows, target, selectors, lesions)
            )
            offsets.append(offsets[-1] + (len(bag) if all_rows else sampler.size))
        return slides, offsets[:-1]

    def _draw_views(self, slide: EncodedSlide, offset: int) -> list[ViewBatch]:
        """Return each model's views. They are drawn once, unless they depend on the model."""
        uncapped_rows = offset + np.arange(len(slide.bag)) if self.settings.cap_check else None
        distinct_samplers = {id(sampler): sampler for sampler in slide.samplers}
        batches = {
            key: ViewBatch.from_draws(slide, sampler, self.draw_counts, uncapped_rows)
            for key, sampler in distinct_samplers.items()
        }
        return [batches[id(sampler)] for sampler in slide.samplers]


@dataclass(frozen=True, eq=False)
class ViewBatch:
    """All draws of one slide. A draw averages one or more views, and a view is pooled only once.

    Attributes:
        views: the distinct views, as rows of the states.
        view_indices: the views of each draw, concatenated.
        draw_offsets: where each applicable draw starts in `view_indices`.
        is_applicable: for each draw, whether its selector applies to the slide.
        statistics: (draws, `VIEW_STATISTICS`).
    """

    views: list[Rows]
    view_indices: Rows
    draw_offsets: Rows
    is_applicable: Mask
    statistics: Floats

    @classmethod
    def from_draws(
        cls,
        slide: EncodedSlide,
        sampler: Sampler,
        draw_counts: Mapping[Selector, int],
        uncapped_rows: Rows | None,
    ) -> ViewBatch:
        draws: list[list[Rows]] = []
        for selector, count in draw_counts.items():
            names = list(map(str, range(count)))
            draws += (
                selector.draw_view_groups(sampler, names)
                if selector.applies(sampler)
                else [[]] * count
            )
        statistics = _compute_view_statistics(draws, sampler, slide.tumour_mask)
        views = {id(rows): rows for draw in draws for rows in draw}
        if slide.state_rows[-1] >= sampler.size:
            views = {key: slide.state_rows[rows] for key, rows in views.items()}
        if uncapped_rows is not None:
            draws.append([sampler.whole if len(uncapped_rows) == sampler.size else uncapped_rows])
            views.setdefault(id(draws[-1][0]), uncapped_rows)
            statistics = np.vstack([statistics, (len(uncapped_rows), 1, np.nan)])
        indices = {key: index for index, key in enumerate(views)}
        view_counts = np.array([len(draw) for draw in draws])
        return cls(
            list(views.values()),
            np.array([indices[id(rows)] for draw in draws for rows in draw]),
            (view_counts.cumsum() - view_counts)[view_counts > 0],
            view_counts > 0,
            statistics,
        )

    def average_by_draw(self, outputs: Floats, task: Task) -> Floats:
        """Convert (views, K) outputs to (draws, K)."""
        by_draw = np.full((len(self.is_applicable), outputs.shape[1]), np.nan, outputs.dtype)
        by_draw[self.is_applicable] = task.average_outputs(
            outputs[self.view_indices], self.draw_offsets
        )
        return by_draw


def _compute_view_statistics(
    draws: Sequence[Sequence[Rows]], sampler: Sampler, tumour_mask: Mask | None
) -> Floats:
    def measure_draw(views: Sequence[Rows]) -> tuple[float, ...]:
        if not views:
            return (np.nan,) * len(VIEW_STATISTICS)
        rows = sampler.union(views)
        tumour_count = np.nan if tumour_mask is None else int(np.count_nonzero(tumour_mask[rows]))
        return sum(map(len, views)) / len(views), len(rows) / sampler.size, tumour_count

    return np.array([measure_draw(views) for views in draws])


def _check_distinct_coords(sampler: Sampler) -> None:
    if sampler.size > 1 and (sampler.coords == sampler.coords[0]).all():
        raise InputError(
            f"All patches of slide {sampler.bag.id!r} have the same coordinates, so a window would "
            "be its first rows. Extract it again, or select only with keep() and budget()."
        )


def _describe_slide(slide: EncodedSlide, slide_hashes: list[SlideHashes]) -> dict[str, Any]:
    bag = slide.bag
    return {
        "n_stored": len(bag),
        "n_reference": slide.sampler.size,
        "step_inferred": slide.samplers[0].used_step and bag.step_inferred,
        "simulated": bag.simulated,
        "fingerprint": bag.fingerprint,
        "likeness": slide_hashes[0][0] if bag.parts is None else compute_content_hash(bag),
        "geometry": repr((bag.stored_step, bag.stored_footprint, bag.mpp, bag.bounds_origin)),
        "copy_of_split": find_leaked_split(slide.fold.development, slide_hashes),
    }
